import keras
import numpy as np
import pytest
from helpers import assert_close, load_mnist_subset, to_numpy

import keras_maxout as km

FAST_OPTIONS = {"epochs": 4, "learning_rate": 0.05, "verbose": False}


def build_model(data, **options):
    scaling_layer = km.RobustScaling()
    scaling_layer.adapt(data.x_train)
    inference_options = {
        "input_dropout": 0,
        "hidden_dropout": 0,
        "max_norm": None,
        "seed": 0,
    }
    return km.maxout_mlp(
        (3,), (6, 5), 3, preprocessing=scaling_layer, **inference_options | options
    )


@pytest.mark.slow
def test_fine_tune_adds_and_folds_batch_norm_without_changing_outputs(blobs):
    model, trained_outputs = build_model(blobs), []
    initial_values = to_numpy(model(blobs.x_test))

    class OutputChecker(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            assert_close(self.model(blobs.x_test), initial_values)

        def on_train_end(self, logs):
            assert len(self.model.weights) > len(model.weights)
            trained_outputs.append(to_numpy(self.model(blobs.x_test)))

    km.recipes.fine_tune(model, blobs, callbacks=[OutputChecker()], **FAST_OPTIONS)
    assert_close(model(blobs.x_test), trained_outputs[0])
    assert blobs.count_errors(model) == 0


@pytest.mark.slow
def test_fine_tune_keeps_frozen_weights_and_constraints(blobs):
    model = build_model(blobs, max_norm=0.7)
    frozen_layer = model.get_layer("maxout_2")
    frozen_layer.trainable = False
    initial_values = to_numpy(frozen_layer.kernel).copy()
    history = km.recipes.fine_tune(model, blobs, epochs=2, verbose=False)
    assert history["loss"][1] < history["loss"][0]
    assert_close(frozen_layer.kernel, initial_values, 0)
    kernel = to_numpy(model.get_layer("maxout_1").kernel)
    assert np.linalg.norm(kernel, axis=0).max() == pytest.approx(0.7)


@pytest.mark.slow
def test_fine_tune_replaces_labels_by_teacher_outputs(blobs):
    model, teacher = build_model(blobs), build_model(blobs)
    teacher.layers[-1].set_weights([np.zeros((5, 3)), np.log([0.1, 0.7, 0.2])])
    km.recipes.fine_tune(model, blobs, teacher=teacher, **FAST_OPTIONS)
    assert_close(to_numpy(model(blobs.x_train)).mean(axis=0), [0.1, 0.7, 0.2], 0.05)


@pytest.mark.slow
@pytest.mark.single_backend
def test_fine_tune_keeps_receptive_fields_of_image_model():
    dataset = load_mnist_subset(5000)
    model = km.maxout_mlp(preset="mnist", hidden_units=(8,))
    model.adapt(dataset.x_train, dataset.y_train)
    model = km.export.build_inference_model(model)
    initial_kernel = to_numpy(model.get_layer("maxout_1").kernel).copy()
    callback = keras.callbacks.Callback()
    km.recipes.fine_tune(
        model, dataset, epochs=1, learning_rate=0, callbacks=[callback], verbose=0
    )
    assert callback.model.optimizer.kernel_index == 0
    assert_close(model.get_layer("maxout_1").kernel, initial_kernel)
