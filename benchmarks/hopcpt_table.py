"""Two rows of the HopCPT paper's table, on its authors' forecasts and features, at alpha 0.1.

`python -m benchmarks.hopcpt_table` also trains `hopcpt` for each, which takes a few minutes.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from driftband.conformal.metrics import compute_winkler_score
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.files.reader import read_file
from driftband.streams.files.settings import FileSettings
from driftband.streams.offline.training_data import (
    collect_scored_columns,
    group_row_indices,
    process_chunks,
)

from .common import get_reference_path, print_table
from .training import train_model

ALPHA = 0.1
NEXCP_WINDOW = 500


class Experiment(NamedTuple):
    """A data set, with the paper's hyperparameters and results for it."""

    name: str
    calibration_count: int
    """The number of rows at the start of each series that are not scored."""
    value_sd: float
    """The standard deviation by which the paper divides Winkler scores."""
    enbpi_window: int
    nexcp_decay: float
    published_results: dict[str, str]


EXPERIMENTS = (
    Experiment(
        name="solar_small",
        calibration_count=300,
        value_sd=53.514,
        enbpi_window=150,
        nexcp_decay=0.98,
        published_results={
            "hopcpt": "+0.008 / 38.4 / 1.09",
            "split": "-0.025 / 111.4 / 3.48",
            "enbpi": "-0.022 / 86.0 / 2.54",
            "nexcp": "-0.021 / 122.9 / 3.28",
        },
    ),
    Experiment(
        name="air_10",
        calibration_count=11_571,
        value_sd=88.891,
        enbpi_window=200,
        nexcp_decay=0.993,
        published_results={
            "hopcpt": "+0.028 / 93.9 / 1.50",
            "split": "-0.033 / 229.8 / 4.98",
            "enbpi": "-0.066 / 202.8 / 4.16",
            "nexcp": "-0.004 / 263.5 / 4.03",
        },
    ),
)


def get_trailing_windows(residuals, experiment, length):
    """Return the `length` residuals before each test row, padded with NaN at the start."""
    padded = np.r_[np.full(length, np.nan), residuals[:-1]]
    return sliding_window_view(padded, length)[experiment.calibration_count :]


def compute_split_offsets(residuals, experiment):
    radius = np.quantile(abs(residuals[: experiment.calibration_count]), 1 - ALPHA)
    return -radius, radius


def compute_enbpi_offsets(residuals, experiment):
    lower_levels = np.linspace(0, ALPHA, 20)
    levels = np.ceil(100 * np.array([lower_levels, 1 - ALPHA + lower_levels])).clip(max=100) / 100
    windows = get_trailing_windows(residuals, experiment, experiment.enbpi_window)
    low, high = np.quantile(np.sort(windows), levels, axis=1)
    narrowest = (high - low).argmin(axis=0), np.arange(low.shape[1])
    return low[narrowest], high[narrowest]


def compute_nexcp_offsets(residuals, experiment):
    scores = get_trailing_windows(abs(residuals), experiment, NEXCP_WINDOW)
    order = scores.argsort()
    scores = np.take_along_axis(scores, order, 1)
    mass = np.cumsum(experiment.nexcp_decay ** (NEXCP_WINDOW - order) * ~np.isnan(scores), axis=1)
    radius = scores[np.arange(len(scores)), (mass >= (1 - ALPHA) * mass[:, -1:]).argmax(axis=1)]
    return -radius, radius


PAPER_METHODS = {
    "split": compute_split_offsets,
    "enbpi": compute_enbpi_offsets,
    "nexcp": compute_nexcp_offsets,
}
"""The paper's protocol. Each returns lower and upper offsets for the test rows of one series."""


def format_metrics(series_columns, experiment):
    """Format the paper's metrics, from the (lower, upper, value) test rows of each series."""
    series_metrics = [
        [
            np.mean((lower <= value) & (value <= upper)),
            np.mean(upper - lower),
            compute_winkler_score(lower, upper, value, ALPHA).mean(),
        ]
        for lower, upper, value in series_columns
    ]
    coverage, width, winkler = np.mean(series_metrics, axis=0)
    return f"{coverage - 1 + ALPHA:+.3f} / {width:.1f} / {winkler / experiment.value_sd:.2f}"


def evaluate_paper_protocol(path, experiment, compute_offsets):
    series_columns = []
    for table in pl.read_parquet(path).partition_by("series"):
        residuals = (table["value"] - table["forecast"]).to_numpy()
        test_residuals = residuals[experiment.calibration_count :]
        series_columns.append((*compute_offsets(residuals, experiment), test_residuals))
    return format_metrics(series_columns, experiment)


def evaluate_engine(path, experiment, **settings):
    engine = Engine(EngineSettings(alpha=(ALPHA,), **settings))
    results = process_chunks(engine, read_file(path, FileSettings(), engine.batch_size))
    scored = collect_scored_columns(results, "slot", "lower", "upper", "value")
    series_columns = [
        [column[rows[experiment.calibration_count :]] for column in scored.values()]
        for rows in group_row_indices(scored.pop("slot"))
    ]
    return format_metrics(series_columns, experiment)


def evaluate_hopcpt(path, experiment):
    """Train on the calibration rows, and return the table row."""
    is_calibration = pl.int_range(pl.len()).over("series") < experiment.calibration_count
    training_table = pl.read_parquet(path).filter(is_calibration)
    with tempfile.TemporaryDirectory() as directory:
        model_path, cpu_s = train_model("hopcpt", training_table, Path(directory))
        metrics = evaluate_engine(path, experiment, method="hopcpt", model=model_path)
    name = f"hopcpt, trained in {cpu_s:.0f} CPU seconds"
    return [name, experiment.published_results["hopcpt"], "", metrics]


def main(with_training=False):
    for experiment in EXPERIMENTS:
        path = get_reference_path(f"hopcpt-table/{experiment.name}.parquet")
        rows = [["auto", "", "", evaluate_engine(path, experiment)]]
        if with_training:
            rows.append(evaluate_hopcpt(path, experiment))
        for method, compute_offsets in PAPER_METHODS.items():
            reproduced = evaluate_paper_protocol(path, experiment, compute_offsets)
            metrics = evaluate_engine(path, experiment, method=method)
            rows.append([method, experiment.published_results[method], reproduced, metrics])
        title = f"{experiment.name}: coverage minus 0.9 / width / Winkler score"
        print_table(title, ["Method", "Published", "The paper's protocol", "Driftband"], rows)


if __name__ == "__main__":
    main(with_training=True)
