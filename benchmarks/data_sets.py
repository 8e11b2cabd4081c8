"""The public data sets of the accuracy benchmarks, and how a run on them is scored."""

from typing import NamedTuple

import numpy as np
import polars as pl

from driftband.conformal.metrics import compute_winkler_score
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings

from .common import build_records, compute_geometric_mean, get_reference_path

PRIMARY_SETS = (
    *("solar_50_cities", "electricity_10_year", "exchange_rate", "ett_hourly", "gefcom2014_load"),
    *("nab_real", "uci_air_quality", "office_co2", "beijing_air_pm25"),
)
SECONDARY_SETS = ("m4_hourly", "electricity_321", "solar_small", "beijing_air_pm10")
MAX_SERIES_LENGTH = 15_000


class BenchmarkSeries(NamedTuple):
    name: str
    time: np.ndarray
    value: np.ndarray

    @property
    def scored_rows(self):
        """The last three quarters of the readings."""
        return slice(len(self.value) // 4, None)

    def get_tail(self, length):
        return BenchmarkSeries(self.name, self.time[-length:], self.value[-length:])


class Scores(NamedTuple):
    coverage: float
    winkler: float


def read_readings(data_set_name):
    """Return the series, time and value columns of a data set, without missing values."""
    path = get_reference_path(f"data/{data_set_name}.parquet")
    return pl.read_parquet(path, columns=["series", "time", "value"]).drop_nulls()


def load_data_set(name, max_series=8):
    """Return up to `max_series` evenly spaced series, cut to their last `MAX_SERIES_LENGTH`."""
    min_length = 700 if name in SECONDARY_SETS else 900  # Two secondary sets have none of 900.
    table = read_readings(name).unique(["series", "time"], keep="first").sort("series", "time")
    parts = table.partition_by("series")
    indices = np.unique(np.linspace(0, len(parts) - 1, max_series).round().astype(int))
    tails = (parts[index].tail(MAX_SERIES_LENGTH) for index in indices)
    return [
        BenchmarkSeries(
            tail["series"][0], tail["time"].dt.epoch("ns").to_numpy(), tail["value"].to_numpy()
        )
        for tail in tails
        if len(tail) >= min_length
    ]


def run_engine(series, **settings):
    """Return the scored table of a new engine for one series."""
    records = build_records([series.name] * len(series.value), series.time, series.value)
    return Engine(EngineSettings(**settings)).process_records(records).scored


def score_intervals(series, lower, upper, alpha):
    """Return the coverage and the mean Winkler score on the scored rows of `series`."""
    lower, upper, value = (column[series.scored_rows] for column in (lower, upper, series.value))
    is_covered = (lower <= value) & (value <= upper)
    return Scores(is_covered.mean(), compute_winkler_score(lower, upper, value, alpha).mean())


def average_scores(scores):
    """Return the arithmetic mean of the coverages and the geometric mean of the Winkler scores."""
    coverages, winkler_scores = zip(*scores, strict=True)
    return Scores(float(np.mean(coverages)), compute_geometric_mean(winkler_scores))
