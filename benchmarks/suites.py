"""The suites of the speed benchmark, by the name that selects each in `speed.py`.

A suite is a generator of `(title, results)`, with `results` from `compare_functions`.
"""

import command_suites
import layer_suites
import model_suites
import training_suites
from workloads import LayerSize


def benchmark_held_out_sizes():
    """Runs other suites on sizes that were excluded from all tuning."""
    yield from training_suites.benchmark_fit(
        batch_size=32, step_count=100, round_count=5
    )
    yield from training_suites.benchmark_fit(
        batch_size=1024, step_count=10, round_count=5
    )
    yield from layer_suites.benchmark_single_layer_models(
        [
            (512, LayerSize((300,), units=500, pieces=3)),
            (48, LayerSize((32, 32, 3), units=48, pieces=3, kernel_size=5)),
        ]
    )
    yield from model_suites.benchmark_exports(
        [LayerSize((300,), units=100, pieces=3)], include_mlp=False
    )
    yield from layer_suites.benchmark_regular_sets(
        [
            (16, LayerSize((50, 128), units=40, pieces=24)),
            (500, LayerSize((100,), units=20, pieces=300)),
        ]
    )
    yield from layer_suites.benchmark_irregular_sets(
        row_counts=(700,), units=1000, pieces=3
    )


SUITES = {
    "factory": training_suites.benchmark_factory,
    "fit": training_suites.benchmark_fit,
    "gains": training_suites.benchmark_ablation,
    "frameworks": training_suites.benchmark_frameworks,
    "in_a_model": layer_suites.benchmark_single_layer_models,
    "exported": model_suites.benchmark_exports,
    "regular_sets": layer_suites.benchmark_regular_sets,
    "irregular_sets": layer_suites.benchmark_irregular_sets,
    "activations": layer_suites.benchmark_activations,
    "distortion": layer_suites.benchmark_distortion,
    "converted": model_suites.benchmark_conversion,
    "usage": model_suites.benchmark_piece_usage,
    "life_cycle": layer_suites.benchmark_lifecycle,
    "start_up": command_suites.benchmark_startup,
    "csv_files": command_suites.benchmark_csv_files,
    "held_out": benchmark_held_out_sizes,
}
