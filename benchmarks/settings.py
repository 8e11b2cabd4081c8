"""CPU time of every method, forecaster and horizon, through the library, `replay` and `compare`.

The series are random walks that were not used in tuning. Each run starts with no state, so the
shape with many short series mostly measures the creation of a series. Each `measure_*` function
returns CPU µs per reading.
"""

import logging
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from driftband.conformal import Calibrators
from driftband.conformal.presets import METHODS
from driftband.streams.offline.compare import CompareSettings, compare_methods
from driftband.streams.offline.replay import ReplaySettings, replay_file

from .common import measure_cpu_seconds, print_table
from .contenders import RiverPipeline
from .files import PEAK_MEMORY_SCRIPT, generate_random_walks, measure_script
from .pdtrans import write_untrained_model
from .speed import measure_single_calls, replay_with_river
from .training import train_model

SHAPES = ((1, 100_000), (100, 2_000), (100_000, 10))
"""Pairs of the number of series and the number of steps."""
SHAPE_NAMES = [f"{series_count:,} series of {step_count:,}" for series_count, step_count in SHAPES]
COMPARED_METHODS = ("auto", "split", "enbpi", "nexcp", "aci", "pid")


def measure_batch_call(method, series_count, step_count):
    slots = np.tile(np.arange(series_count), step_count)
    values = np.random.default_rng(0).normal(size=len(slots))
    cpu_s = measure_cpu_seconds(lambda: Calibrators(method).calibrate_many(slots, 0.0, values))
    return cpu_s / len(slots) * 1e6


def compare_library_methods():
    rows = [
        [
            f"`{method}`",
            1e6 * measure_single_calls(method),
            *(measure_batch_call(method, *shape) for shape in SHAPES),
        ]
        for method in METHODS
    ]
    print_table("The library: CPU µs per reading", ["Method", "One at a time", *SHAPE_NAMES], rows)


def generate_cases(directory):
    """Yield pairs of settings and a divisor for the input size, so that each takes seconds."""
    yield from (({"method": method}, 1) for method in METHODS)
    hopcpt_path, _ = train_model("hopcpt", generate_random_walks(2, 400), directory)
    yield {"method": "hopcpt", "model": hopcpt_path}, 10
    yield {"alpha": (0.1, 0.01)}, 1
    yield {"forecaster": "last"}, 1
    yield {"forecaster": "river:time_series.SNARIMAX(3, 1, 0)"}, 10
    yield {"forecaster": f"pdtrans:{write_untrained_model(directory, horizon=1)}"}, 10
    yield {"horizon": 24}, 10
    yield {"horizon": 24, "joint": "copula"}, 10


def write_input(directory, shape, divisor=1):
    """Write random walks, with the larger of `shape` divided. Return the path and the row count."""
    table = generate_random_walks(*(n // divisor if n == max(shape) else n for n in shape))
    path = directory / "in.jsonl"
    table.write_ndjson(path)
    return path, len(table)


def measure_replay(directory, shape, settings_values, divisor=1):
    path, row_count = write_input(directory, shape, divisor)
    settings = ReplaySettings.from_flat(**settings_values)
    return (
        measure_cpu_seconds(replay_file, path, directory / "out.jsonl", settings) / row_count * 1e6
    )


def measure_river_loop(directory, shape):
    path, row_count = write_input(directory, shape)
    pipelines = defaultdict(RiverPipeline)
    cpu_s = measure_cpu_seconds(replay_with_river, pipelines, path, directory / "out.jsonl")
    return cpu_s / row_count * 1e6


def measure_compare(directory, shape):
    path, row_count = write_input(directory, shape, divisor=10)
    settings = CompareSettings(methods=COMPARED_METHODS)
    return measure_cpu_seconds(compare_methods, path, settings, lambda _: None) / row_count * 1e6


def compare_replay_settings(directory):
    rows = [["Peer: the river loop", *(measure_river_loop(directory, shape) for shape in SHAPES)]]
    for values, divisor in generate_cases(directory):
        measure_replay(directory, (2, 300), values)  # Loads the kernels.
        flags = " ".join(f"--{name} {value}" for name, value in values.items() if name != "model")
        name = f"`{flags.partition(':')[0]}`" + (", a tenth of the input" if divisor > 1 else "")
        rows.append([name, *(measure_replay(directory, s, values, divisor) for s in SHAPES)])
    measure_compare(directory, (2, 3000))  # Loads the kernels.
    times_us = [measure_compare(directory, shape) for shape in SHAPES[:2]]
    rows.append(["`compare` of six methods, a tenth of the input", *times_us, ""])
    title = "`replay`, JSON Lines in and out: CPU µs per reading"
    print_table(title, ["Settings", *SHAPE_NAMES], rows)


def compare_cold_and_warm_start(directory):
    path, _ = write_input(directory, (2, 100))
    os.environ["NUMBA_CACHE_DIR"] = str(directory / "kernels")
    cold_s, _ = measure_script(PEAK_MEMORY_SCRIPT, "replay", path)
    warm_s, _ = measure_script(PEAK_MEMORY_SCRIPT, "replay", path)
    print(f"\nA small `replay` takes {cold_s:.0f} s when it compiles, and {warm_s:.1f} s after.")


def main():
    logging.getLogger("driftband").setLevel(logging.WARNING)
    compare_library_methods()
    with tempfile.TemporaryDirectory() as directory:
        compare_replay_settings(Path(directory))
        compare_cold_and_warm_start(Path(directory))
