"""CPU time per reading with no broker, for the library, the engine, `replay` and their peers.

Each `measure_*` function returns CPU seconds per reading.
"""

import gc
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import orjson
from river import stats

from driftband.conformal import Calibrator, Calibrators
from driftband.streams.offline import replay

from .common import decode_payloads, measure_cpu_seconds, print_table
from .contenders import create_river_pipelines
from .load_generator import SERIES_COUNT, LoadGenerator

WINDOW = 200
READING_COUNT = 300_000


def measure_batch_calls(method, step_count=20):
    calibrators = Calibrators(method, window=WINDOW)
    slots = np.arange(SERIES_COUNT)
    rng = np.random.default_rng(0)
    calibrators.calibrate_many(slots.repeat(WINDOW), 0.0, rng.normal(size=SERIES_COUNT * WINDOW))
    batches = rng.normal(size=(step_count, SERIES_COUNT))

    def process_batches():
        for values in batches:
            calibrators.calibrate_many(slots, 0.0, values)

    return measure_cpu_seconds(process_batches) / batches.size


def measure_single_calls(method):
    calibrator = Calibrator(method)
    values = np.random.default_rng(0).normal(size=3000).tolist()

    def process_values():
        for value in values:
            calibrator.learn_one(calibrator.predict_one(0.0), value)

    process_values()  # Loads the kernels and fills the score buffer.
    return measure_cpu_seconds(process_values) / len(values)


def measure_jackknife(step_count=20):
    """Time the two rolling quantiles of river's `RegressionJackknife`, without its regressor."""
    rng = np.random.default_rng(0)
    quantile_pairs = []
    for history in rng.normal(size=(SERIES_COUNT, WINDOW)).tolist():
        quantile_pairs.append([stats.RollingQuantile(level, WINDOW) for level in (0.05, 0.95)])
        for quantile in quantile_pairs[-1]:
            for residual in history:
                quantile.update(residual)
    batches = rng.normal(size=(step_count, SERIES_COUNT)).tolist()

    def process_batches():
        for batch in batches:
            for (low, high), residual in zip(quantile_pairs, batch, strict=True):
                low.get()
                high.get()
                low.update(residual)
                high.update(residual)

    return measure_cpu_seconds(process_batches) / (step_count * SERIES_COUNT)


def measure_mapie(step_count=500):
    """Time MAPIE in its best case: one series that stays in the CPU cache, and a constant model."""
    from mapie.regression import TimeSeriesRegressor
    from sklearn.dummy import DummyRegressor

    warnings.filterwarnings("ignore", module="mapie")
    features = np.zeros((1, 1))
    residuals = np.random.default_rng(0).normal(size=WINDOW + step_count)
    regressor = TimeSeriesRegressor(DummyRegressor().fit(features, [0]), "enbpi", cv="prefit")
    regressor.fit(features.repeat(WINDOW, 0), residuals[:WINDOW])

    def process_values():
        for residual in residuals[WINDOW:, None]:
            regressor.predict(features, confidence_level=0.9)
            regressor.update(features, residual)

    return measure_cpu_seconds(process_values) / step_count


def replay_with_river(pipelines, input_path, output_path):
    """The baseline for `replay`: a loop over JSON Lines, with a `RiverPipeline` per series."""
    with input_path.open("rb") as lines, output_path.open("wb") as output_file:
        for line in lines:
            row = orjson.loads(line)
            scored = pipelines[row["series"]].learn_value(row["value"])
            row["forecast"], row["lower"], row["upper"], row["covered"] = scored
            output_file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))


def measure_replay(load, engine, settings, directory):
    """Time `replay` with `engine`, and then the river loop on the same file."""
    pipelines = create_river_pipelines(load)
    gc.freeze()  # Otherwise each collection traverses river's objects.
    paths = directory / "in.jsonl", directory / "out.jsonl"

    def replay_readings(reading_count):
        paths[0].write_bytes(b"\n".join(load.generate_payloads(reading_count)) + b"\n")
        return measure_cpu_seconds(replay.replay_file, *paths, settings) / reading_count

    with mock.patch.object(replay, "Engine", return_value=engine):
        replay_readings(SERIES_COUNT)  # Loads the kernels.
        replay_s = replay_readings(READING_COUNT)
    return replay_s, measure_cpu_seconds(replay_with_river, pipelines, *paths) / READING_COUNT


def measure_engine(load, engine):
    step_count = READING_COUNT // SERIES_COUNT
    batches = [decode_payloads(load.generate_payloads(SERIES_COUNT)) for _ in range(step_count)]

    def process_batches():
        for batch in batches:
            engine.process_records(*batch)

    return measure_cpu_seconds(process_batches) / READING_COUNT


def main():
    load = LoadGenerator()
    settings = replay.ReplaySettings.from_flat()
    engine = load.create_engine(settings.engine)
    with tempfile.TemporaryDirectory() as directory:
        replay_s, river_s = measure_replay(load, engine, settings, Path(directory))
    engine_s = measure_engine(load, engine)
    batch_s = measure_batch_calls("enbpi")
    jackknife_s = measure_jackknife()
    single_s = measure_single_calls("enbpi")
    comparisons = [
        ("Library, `enbpi`, in batches", batch_s, "river's jackknife", jackknife_s),
        ("Library, `enbpi`, in batches", batch_s, "MAPIE EnbPI", measure_mapie()),
        ("Library, `enbpi`, one value per call", single_s, "river's jackknife", jackknife_s),
        ("Engine: forecaster, `auto`, ranks, alerts", engine_s, "river loop", river_s),
        ("`replay`, JSON Lines in and out", replay_s, "river loop", river_s),
    ]
    print_table(
        f"CPU time per reading, {SERIES_COUNT:,} series with full buffers",
        ["Path", "µs", "Readings/s", "Peer", "Peer's µs", "Speedup"],
        [
            [path, cpu_s * 1e6, f"{1 / cpu_s:,.0f}", peer, peer_s * 1e6, peer_s / cpu_s]
            for path, cpu_s, peer, peer_s in comparisons
        ],
    )
    print(f"\nEngine state: {engine.get_state_size_bytes() // SERIES_COUNT:,} bytes per series.")
