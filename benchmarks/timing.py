"""Interleaved timing and peak-memory measurement."""

import ctypes
import gc
import random
import re
import time
from pathlib import Path

import numpy as np

# The target duration of one sample, which sets the call count of a fast function.
TARGET_SAMPLE_SECONDS = 0.03


def time_interleaved(functions, round_count):
    """Times functions in a new random order each round, so drift affects all equally.

    Args:
        functions: Maps a name to a function without arguments. One call of each
            precedes the rounds and sets the number of calls in a sample.
        round_count: The number of samples of each function.

    Returns:
        For each name, the seconds per call in each round.
    """
    call_counts = {
        name: max(1, int(TARGET_SAMPLE_SECONDS / _measure_call_seconds(function)))
        for name, function in functions.items()
    }
    seconds_by_name = {name: [] for name in functions}
    for _ in range(round_count):
        for name in random.sample(list(functions), len(functions)):
            seconds_by_name[name].append(
                _measure_call_seconds(functions[name], call_counts[name])
            )
    return seconds_by_name


def compare_functions(functions, round_count=15, steps_per_call=1):
    """Measures the time and memory of functions. The first one is the reference.

    Args:
        functions: Maps a name to a function without arguments.
        round_count: The number of samples of each function.
        steps_per_call: The number of steps, such as batches, that one call runs.

    Returns:
        For each name, a dictionary with these keys:
        - `ms`: the median time of one step.
        - `ratio`: the median over the rounds of the speedup over the reference.
        - `spread`: the interquartile range of that speedup, relative to `ratio`.
        - `compile_s`: the extra seconds of the first call, which traces and compiles.
        - `peak_mb`: the increase of the peak resident memory during one call.
    """
    first_call_seconds = {
        name: _measure_call_seconds(function) for name, function in functions.items()
    }
    peak_megabytes = {
        name: _measure_peak_megabytes(function) for name, function in functions.items()
    }
    seconds_by_name = time_interleaved(functions, round_count)
    reference_seconds = next(iter(seconds_by_name.values()))
    results_by_name = {}
    for name, seconds in seconds_by_name.items():
        speedups = np.divide(reference_seconds, seconds)
        lower_quartile, median_speedup, upper_quartile = np.quantile(
            speedups, [0.25, 0.5, 0.75]
        )
        results_by_name[name] = {
            "ms": 1000 * np.median(seconds) / steps_per_call,
            "ratio": median_speedup,
            "spread": (upper_quartile - lower_quartile) / median_speedup,
            "compile_s": max(0, first_call_seconds[name] - np.median(seconds)),
            "peak_mb": peak_megabytes[name],
        }
    return results_by_name


def _measure_call_seconds(function, call_count=1):
    """Returns the mean seconds per call over `call_count` calls."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start_time) / call_count


def _measure_peak_megabytes(function):
    """Returns how much one call raises the resident memory. Needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    # Writing 5 resets the peak resident set size to the current one.
    Path("/proc/self/clear_refs").write_text("5")
    initial_megabytes = _read_peak_megabytes()
    function()
    return _read_peak_megabytes() - initial_megabytes


def _read_peak_megabytes():
    process_status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", process_status)[1]) / 1024
