"""PDTrans: its inference rate and, with `python -m benchmarks.pdtrans`, its accuracy.

The accuracy run trains on all but the last week of `electricity_321`, which takes minutes, and
forecasts each day of that week from the midnight before. Its flags go to `driftband train`.
"""

import sys
import tempfile
from pathlib import Path
from statistics import NormalDist
from unittest import mock

import numpy as np
import polars as pl

from driftband.models.forecaster import Readings
from driftband.models.pdtrans import forecaster as forecaster_module
from driftband.models.pdtrans.forecaster import PDTransForecaster
from driftband.models.pdtrans.network import PDTransNetwork, PDTransShape, serialize_network
from driftband.models.pdtrans.windows import MIN_CONTEXT_LENGTH

from .common import get_reference_path, measure_cpu_seconds, print_table
from .data_sets import load_data_set, run_engine
from .horizons import HORIZON, reshape_to_paths
from .training import train_model

HOUR_NS = 3600 * 10**9
WEEK_HOURS = 168
SYNTHETIC_HOURS = np.arange(1200)
SERIES_COUNT = 1024
QUANTILE_LEVELS = (0.5, 0.9, 0.05, 0.95)
"""The two levels of the rho risks, and the bounds of the 90% band."""


def write_untrained_model(directory, horizon):
    """Write a model of the default size with initial weights, and return its path."""
    path = directory / "untrained.safetensors"
    network = PDTransNetwork(PDTransShape(size="small", horizon=horizon, period=24))
    path.write_bytes(serialize_network(network))
    return path


def build_readings(slots, time_ns, values):
    count = len(values)
    return Readings(
        slot=np.full(count, slots, np.int32),
        time=np.full(count, time_ns, np.int64),
        cadence=np.full(count, HOUR_NS),
        value=values,
        features=np.empty((count, 0)),
    )


def measure_rate(model_path, series_per_call):
    """Return readings per CPU second."""
    forecaster = PDTransForecaster(model_path, HORIZON)
    slots = np.arange(SERIES_COUNT)
    values = np.random.default_rng(0).normal(size=(MIN_CONTEXT_LENGTH + 2, SERIES_COUNT))
    for step, row in enumerate(values[:MIN_CONTEXT_LENGTH]):
        forecaster.forecast_many(build_readings(slots, step * HOUR_NS, row), HORIZON)
    batches = [
        build_readings(batch_slots, step * HOUR_NS, values[step, batch_slots])
        for step in range(MIN_CONTEXT_LENGTH, len(values))
        for batch_slots in slots.reshape(-1, series_per_call)
    ]
    cpu_s = sum(measure_cpu_seconds(forecaster.forecast_many, batch, HORIZON) for batch in batches)
    return values[MIN_CONTEXT_LENGTH:].size / cpu_s


def main():
    with tempfile.TemporaryDirectory() as directory:
        model_path = write_untrained_model(Path(directory), HORIZON)
        batched_rate = measure_rate(model_path, SERIES_COUNT)
        padded_rate = measure_rate(model_path, 1)
        with mock.patch.object(forecaster_module, "INFERENCE_BATCH_SIZE", 1):
            unpadded_rate = measure_rate(model_path, 1)
    rates = {
        f"{SERIES_COUNT:,} series per call": batched_rate,
        "One series per call, with no padding": unpadded_rate,
        "One series per call, as in the service": padded_rate,
    }
    print_table(
        "Inference with the default size, 24 steps, on one thread",
        ["Calls", "Readings/s", "Speedup from batching"],
        [[name, f"{rate:,.0f}", batched_rate / rate] for name, rate in rates.items()],
    )


def forecast_last_week(series, model_path):
    """Return, by forecaster name, the quantiles[level, hour] at `QUANTILE_LEVELS`."""
    values = series.value
    origins = np.arange(len(values) - WEEK_HOURS - 1, len(values) - 1, HORIZON)
    quantiles = {}
    for name, lag in (("Day ago", 24), ("Week ago", WEEK_HOURS)):
        lagged = values[-WEEK_HOURS - lag : -lag]
        errors = (values[lag:] - values[:-lag])[:-WEEK_HOURS]
        quantiles[name] = [lagged] * len(QUANTILE_LEVELS)
        offsets = (0, *np.quantile(errors, QUANTILE_LEVELS[1:]))
        quantiles[f"{name}, with error quantiles"] = [lagged + offset for offset in offsets]

    context = series.get_tail(WEEK_HOURS + MIN_CONTEXT_LENGTH)
    readings = build_readings(0, context.time, context.value)
    forecasts = PDTransForecaster(model_path, HORIZON).forecast_many(readings, HORIZON)
    mean, sd = (column[origins - len(values)].ravel() for column in forecasts[:2])
    is_constant = np.isnan(mean)  # PDTrans gives no forecast from a constant context.
    mean = np.where(is_constant, values[origins].repeat(HORIZON), mean)
    sd = np.where(is_constant, 0, sd)
    quantiles["PDTrans, its own Gaussian"] = [
        mean + NormalDist().inv_cdf(level) * sd for level in QUANTILE_LEVELS
    ]

    for name, forecaster in (("PDTrans", f"pdtrans:{model_path}"), ("Built-in", "builtin")):
        table = run_engine(series, horizon=HORIZON, alpha=(0.1, 0.2), forecaster=forecaster)
        forecast, lower, upper = (
            reshape_to_paths(table, column, origins).reshape(WEEK_HOURS, 2).T
            for column in ("forecast", "lower", "upper")
        )
        quantiles[f"{name}, conformalized"] = [forecast[0], upper[1], lower[0], upper[0]]
    return quantiles


def compute_rho_risk(values, quantiles, rho):
    """Return twice the pinball loss at level `rho`, divided by the sum of `values`."""
    errors = values - quantiles
    return 2 * np.maximum(rho * errors, (rho - 1) * errors).sum() / values.sum()


def measure_accuracy(model_path):
    data_set = load_data_set("electricity_321", max_series=321)
    series_quantiles = [forecast_last_week(series, model_path) for series in data_set]
    values = np.concatenate([series.value[-WEEK_HOURS:] for series in data_set])
    rows = []
    for name in series_quantiles[0]:
        median, high, lower, upper = np.hstack([quantiles[name] for quantiles in series_quantiles])
        risks = compute_rho_risk(values, median, 0.5), compute_rho_risk(values, high, 0.9)
        coverage = ((lower <= values) & (values <= upper)).mean()
        width = (upper - lower).mean()
        band_cells = (f"{coverage:.1%}", f"{width:.0f}") if width else ("", "")
        rows.append([name, *(f"{risk:.4f}" for risk in risks), *band_cells])
    header = ["Forecast", "rho-0.5 risk", "rho-0.9 risk", "Coverage of the 90% band", "Its width"]
    print_table("The last week of electricity_321, a day ahead", header, rows)


def generate_synthetic_series(seed):
    """Return the true trend and season by name, and their sum with noise."""
    rng = np.random.default_rng(seed)
    periods = np.array([[rng.uniform(300, 600)], [24], [12]])
    angles = 2 * np.pi * (SYNTHETIC_HOURS / periods + rng.random((3, 1)))
    long_cycle, daily_cycle, half_day_cycle = rng.uniform(0.5, 1.5, (3, 1)) * np.sin(angles)
    components = {
        "trend": 2 * long_cycle + SYNTHETIC_HOURS * rng.normal(0, 0.002),
        "season": daily_cycle + half_day_cycle / 2,
    }
    return components, sum(components.values()) + rng.normal(0, 0.15, len(SYNTHETIC_HOURS))


def compute_correlations(model_path, components, values):
    """Return each forecast component's correlation with the true one, at steps 1 and `HORIZON`."""
    readings = build_readings(0, SYNTHETIC_HOURS * HOUR_NS, values)
    details = PDTransForecaster(model_path, HORIZON).forecast_many(readings, HORIZON).details
    return [
        np.corrcoef(
            details[name][MIN_CONTEXT_LENGTH:-step, step - 1], expected[MIN_CONTEXT_LENGTH + step :]
        )[0, 1]
        for name, expected in components.items()
        for step in (1, HORIZON)
    ]


def measure_decomposition(electricity_model_path):
    columns = {f"s{seed}": generate_synthetic_series(seed)[1] for seed in (100, 101)}
    table = pl.DataFrame({"time": (SYNTHETIC_HOURS * HOUR_NS).astype("M8[ns]"), **columns})
    test_series = [generate_synthetic_series(seed) for seed in range(10)]
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        model_paths = {
            "Two similar series": train_model("pdtrans", table, Path(directory))[0],
            "Electricity": electricity_model_path,
        }
        for name, path in model_paths.items():
            correlations = np.array([compute_correlations(path, *case) for case in test_series])
            cells = (f"{column.mean():.3f} ({column.min():.3f})" for column in correlations.T)
            rows.append([name, *cells])
    print_table(
        "Mean (and lowest) correlation with the true components of 10 synthetic series",
        ["Trained on", "Trend, step 1", "Trend, step 24", "Season, step 1", "Season, step 24"],
        rows,
    )


def train_and_evaluate(training_flags):
    table = pl.read_parquet(get_reference_path("data/electricity_321.parquet"))
    is_training = pl.col("time") <= pl.col("time").max() - pl.duration(hours=WEEK_HOURS)
    with tempfile.TemporaryDirectory() as directory:
        model_path, cpu_s = train_model(
            "pdtrans", table.filter(is_training), Path(directory), *training_flags
        )
        print(f"Training took {cpu_s:.0f} s of CPU time.")
        measure_accuracy(model_path)
        measure_decomposition(model_path)


if __name__ == "__main__":
    train_and_evaluate(sys.argv[1:])
