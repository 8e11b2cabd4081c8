"""The tail coverage and CPU time of the cohort methods, and how a cohort helps new series."""

import numpy as np

from driftband.conformal import TQAB, TQAE, CohortSplit
from driftband.conformal.metrics import (
    compute_inverse_efficiency,
    compute_winkler_score,
    tail_coverage,
)
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings

from .common import build_records, compute_geometric_mean, measure_cpu_seconds, print_table
from .data_sets import read_readings

METHODS = ("cohort", "tqa-b", "tqa-e", "auto")
OFFLINE_METHODS = {"cohort": CohortSplit, "tqa-b": TQAB, "tqa-e": TQAE}
DAILY_SET = "gefcom2014_load_by_day"
LONG_SETS = ("m4_hourly", "electricity_321")
COLD_START_SETS = (*LONG_SETS, "solar_50_cities", "beijing_air_pm25")
HOUR_NS = 3600 * 10**9
START_HOUR = 480_000
CALIBRATION_SERIES_COUNT = 200
SPLIT_COUNT = 10
AGE_RANGES = ((5, 12), (12, 30), (30, 60), (60, 100), (100, 350))
"""Half-open ranges of the number of readings that a new series has had."""
FIRST_BOUNDED_AGE = 12
"""Before this age, a series with no cohort has unbounded intervals."""


def load_values(data_set_name):
    """Return values[step, series], cut to the shortest series and to 1,000 steps."""
    parts = read_readings(data_set_name).sort("series", "time").partition_by("series")
    step_count = min(1000, *map(len, parts))
    return np.stack([part["value"].to_numpy()[:step_count] for part in parts], axis=1)


def build_step_records(step, series_indices, values, forecasts=np.nan, cohort=None):
    names = list(map(str, series_indices))
    return build_records(names, (START_HOUR + step) * HOUR_NS, values, forecasts, cohort)


def run_online(method, values, forecasts, cohort):
    """Return (forecast, lower, upper)[step, series]. If `forecasts` is None, use the built-in."""
    engine = Engine(EngineSettings(method=method))
    indices = range(values.shape[1])
    tables = []
    for step, row in enumerate(values):
        if forecasts is not None:  # All of a step's intervals are issued before any of its values.
            records = build_step_records(step, indices, np.nan, forecasts[step], cohort)
            engine.process_records(records)
        records = build_step_records(step, indices, row, cohort=cohort)
        tables.append(engine.process_records(records).scored)
    return np.array([[table[name] for table in tables] for name in ("forecast", "lower", "upper")])


def compute_metrics(is_covered, widths):
    """Return coverage and tail coverage in percent, inverse efficiency and mean finite width.

    Both arguments are indexed by [step, series].
    """
    coverage = is_covered.mean()
    finite = widths[np.isfinite(widths)]
    unbounded_count = widths.size - finite.size
    inverse_efficiency = compute_inverse_efficiency(
        coverage, finite.sum(), widths.size, unbounded_count, finite.max()
    )
    return (
        100 * coverage,
        100 * tail_coverage(is_covered.mean(0)),
        inverse_efficiency,
        finite.mean(),
    )


def evaluate_offline(method, scores, scored_steps):
    """Return the metrics, averaged over random splits into calibration and test series."""
    metrics = []
    for seed in range(SPLIT_COUNT):
        shuffled = np.random.default_rng(seed).permutation(scores.T)
        calibration, test = np.split(shuffled, [CALIBRATION_SERIES_COUNT])
        radius = OFFLINE_METHODS[method]().calibrate_many(calibration, test).radius
        metrics.append(
            compute_metrics((test <= radius).T[scored_steps], 2 * radius.T[scored_steps])
        )
    return np.mean(metrics, axis=0)


def compute_autoregressive_forecasts(values):
    """Regress each step on the two before it, fitted on the other half of the series."""
    forecasts = np.zeros_like(values)
    is_odd_series = np.arange(values.shape[1]) % 2 == 1
    for step, row in enumerate(values):
        inputs = np.vstack((np.ones(len(row)), values[max(step - 2, 0) : step])).T
        for fold in (is_odd_series, ~is_odd_series):
            forecasts[step, fold] = inputs[fold] @ np.linalg.lstsq(inputs[~fold], row[~fold])[0]
    return forecasts


def evaluate_methods(data_set_name):
    """Yield a table row for each range of steps and each method."""
    values = load_values(data_set_name)
    step_ranges = {"last 20": slice(-20, None)}
    if data_set_name == DAILY_SET:
        values = (values - values.mean()) / values.std()
        forecasts = compute_autoregressive_forecasts(values)
    else:
        values = values / np.maximum(abs(values).mean(axis=0), 1e-9)
        forecasts = None
        step_ranges["last 3/4"] = slice(-len(values) * 3 // 4, None)
    bands = {method: run_online(method, values, forecasts, "all") for method in METHODS}
    bands["auto, no cohort"] = run_online("auto", values, forecasts, None)
    scores = np.nan_to_num(abs(values - bands["cohort"][0]))
    for range_name, steps in step_ranges.items():
        for method in OFFLINE_METHODS:
            metrics = evaluate_offline(method, scores, steps)
            yield data_set_name, range_name, f"{method}, as published", *metrics
        for method, (_, lower, upper) in bands.items():
            is_covered = (lower <= values) & (values <= upper)
            metrics = compute_metrics(is_covered[steps], (upper - lower)[steps])
            yield data_set_name, range_name, method, *metrics


def run_with_staggered_starts(values, start_steps, cohort):
    """Return (value, lower, upper)[age, series] from `auto`, for series that start after step 0."""
    engine = Engine(EngineSettings())
    columns = np.full((3, *values.shape), np.nan)
    for step, row in enumerate(values):
        active = np.flatnonzero(start_steps <= step)
        records = build_step_records(step, active, row[active], cohort=cohort)
        scored = engine.process_records(records).scored
        ages = step - start_steps[active]
        columns[:, ages, active] = [scored[name] for name in ("value", "lower", "upper")]
    return columns[..., start_steps > 0]


def evaluate_cold_start(data_set_name):
    """Yield a table row for each of `AGE_RANGES`. Every second series starts at a random step."""
    values = load_values(data_set_name)[:748]  # The length of the shortest data set.
    start_steps = np.random.default_rng(0).integers(200, 398, values.shape[1])
    start_steps[::2] = 0
    runs = [run_with_staggered_starts(values, start_steps, cohort) for cohort in (None, "all")]
    for min_age, max_age in AGE_RANGES:
        row = [data_set_name, f"{min_age + 1} to {max_age}"]
        scores = []
        for value, lower, upper in (run[:, min_age:max_age] for run in runs):
            is_bounded = np.isfinite(upper)
            is_covered = ((lower <= value) & (value <= upper))[is_bounded]
            has_bounds = is_bounded.any()
            row.append(f"{is_covered.mean():.1%} of {is_bounded.mean():.0%}" if has_bounds else "-")
            scores.append(compute_winkler_score(lower, upper, value, 0.1))
        without_cohort, with_cohort = np.where(np.isfinite(scores).all(0), scores, 0).sum(axis=1)
        is_comparable = without_cohort * with_cohort > 0
        ratios = with_cohort[is_comparable] / without_cohort[is_comparable]
        yield *row, compute_geometric_mean(ratios) if min_age >= FIRST_BOUNDED_AGE else "-"


def measure_cpu_time(method, series_count, step_count):
    """Return the engine's CPU µs per reading in its fastest step. The buffers are not yet full."""
    engine = Engine(EngineSettings(method=method))
    rng = np.random.default_rng(0)
    index_groups = np.split(np.arange(series_count), range(10_000, series_count, 10_000))
    step_times_s = []
    for step in range(step_count):
        batches = [
            build_step_records(step, indices, rng.normal(size=len(indices)))
            for indices in index_groups
        ]
        step_times_s.append(sum(measure_cpu_seconds(engine.process_records, b) for b in batches))
    return min(step_times_s[step_count // 2 :]) / series_count * 1e6


def main():
    header = ["Data", "Steps", "Method", "Coverage %", "Tail %", "Inv. efficiency", "Finite width"]
    rows = [row for name in (DAILY_SET, *LONG_SETS) for row in evaluate_methods(name)]
    print_table("Cohorts at alpha 0.1", header, rows)
    header = ["Data", "Readings", "Coverage of bounded, no cohort", "In a cohort", "Winkler ratio"]
    rows = [row for name in COLD_START_SETS for row in evaluate_cold_start(name)]
    print_table("New series in `auto`", header, rows)
    rows = [
        (f"{series_count:,}", *(measure_cpu_time(m, series_count, step_count) for m in METHODS))
        for series_count, step_count in ((1_000, 100), (100_000, 24))
    ]
    print_table("CPU µs per reading", ["Series", *METHODS], rows)
