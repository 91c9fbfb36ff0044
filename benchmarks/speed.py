"""Times this package against baselines: python benchmarks/speed.py [SUITE ...]

Each line gives the time of the first implementation, the speedup of each other one over
it, and the largest relative interquartile range of a speedup ("spread"). --json also
records each implementation's compile time and peak memory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BACKENDS = ("tensorflow", "jax", "torch")


def format_results(results):
    (reference_name, reference_result), *other_results = results.items()
    output_fields = [f"{reference_name} {reference_result['ms']:.3g} ms"]
    output_fields += [f"{name} {result['ratio']:.2f}" for name, result in other_results]
    max_relative_iqr = max(result["spread"] for result in results.values())
    output_fields.append(f"spread {max_relative_iqr:.0%}")
    return " | ".join(output_fields)


def run_suites(suite_names, output_path):
    """Runs suites on this process's backend, prints each result, and writes JSON."""
    # These modules import Keras, which only a worker process needs.
    from backends import BACKEND
    from suites import SUITES

    results_by_title = {}
    for suite_name in suite_names or SUITES:
        for title, results in SUITES[suite_name]():
            results_by_title[title] = results
            print(f"{BACKEND}: {title}: {format_results(results)}", flush=True)
    output_path.write_text(json.dumps(results_by_title))


def run_worker(backend, suite_names):
    """Runs suites in a new process, because Keras selects its backend at import."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "results.json")
        subprocess.run(
            [sys.executable, __file__, *suite_names, "--worker", output_path],
            env={**os.environ, "KERAS_BACKEND": backend},
            check=True,
        )
        return json.loads(output_path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help="names from suites.py; default: all")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--json", type=Path, help="write all results to this file")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_suites(arguments.suites, output_path=arguments.worker)
        return

    results_by_backend = {
        backend: run_worker(backend, arguments.suites) for backend in arguments.backends
    }
    if arguments.json:
        arguments.json.write_text(json.dumps(results_by_backend, indent=1))


if __name__ == "__main__":
    main()
