"""Trains one model in several processes, with TensorFlow's multi-worker strategy.

`python two_workers.py 2` starts two workers on this machine. On a cluster, set
TF_CONFIG on each machine instead, and run the script there with no argument.
"""

import json
import os
import socket
import subprocess
import sys

BATCH_SIZE = 100
STEP_COUNT = 10


def run_worker() -> None:
    import keras
    import tensorflow as tf

    import keras_maxout as km

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = km.maxout_mlp(
            hidden_units=(32, 16),
            index_sets=[None, km.IndexSets.sliding(16, 4, 2)],
            input_dropout=0,
            hidden_dropout=0,
            max_norm=0.9,
            seed=0,
        )
        optimizer = keras.optimizers.SGD(0.1)
        optimizer.build(model.trainable_variables)

    # Keras's `fit` does not run under this strategy, even for a built-in Dense layer.
    def run_train_step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(
                y, model(x, training=True)
            )
            loss = tf.reduce_sum(losses) / BATCH_SIZE
        optimizer.apply(tape.gradient(loss, model.trainable_variables))

    dataset = km.load_data("mnist-sample")
    batches = tf.data.Dataset.from_tensor_slices(
        (dataset.x_train / 255, dataset.y_train)
    )
    batches = batches.batch(BATCH_SIZE).take(STEP_COUNT)
    run_distributed_step = tf.function(
        lambda batch: strategy.run(run_train_step, batch)
    )
    for batch in strategy.experimental_distribute_dataset(batches):
        run_distributed_step(batch)
    if strategy.cluster_resolver.task_id == 0:
        model.save("model.keras")


def launch_workers(worker_count: int) -> None:
    # Binding to port 0 makes the operating system select a free port.
    server_sockets = [
        socket.create_server(("127.0.0.1", 0)) for _ in range(worker_count)
    ]
    worker_addresses = [
        f"127.0.0.1:{server_socket.getsockname()[1]}"
        for server_socket in server_sockets
    ]
    for server_socket in server_sockets:
        server_socket.close()
    worker_processes = []
    for worker_index in range(worker_count):
        task = {"type": "worker", "index": worker_index}
        tf_config = json.dumps({"cluster": {"worker": worker_addresses}, "task": task})
        environment = {**os.environ, "TF_CONFIG": tf_config}
        worker_processes.append(
            subprocess.Popen([sys.executable, __file__], env=environment)
        )
    exit_codes = [worker_process.wait() for worker_process in worker_processes]
    sys.exit(1 if any(exit_codes) else 0)


if "TF_CONFIG" in os.environ:
    run_worker()
else:
    launch_workers(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
