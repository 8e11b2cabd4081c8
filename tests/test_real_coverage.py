"""`replay` with default settings reaches nominal coverage on every long real series."""

import polars as pl
import pytest

from driftband.streams.offline.replay import ReplaySettings, replay_file

MIN_LENGTH = 2000
FILES = (
    *("beijing_air_pm10", "beijing_air_pm25", "electricity_10_year", "ett_hourly"),
    *("exchange_rate", "gefcom2014_load", "nab_real", "office_co2", "solar_50_cities"),
    *("solar_small", "uci_air_quality"),
)


def test_file_list_has_every_file_with_a_long_series(shared):
    def has_long_series(table):
        return "value" in table.collect_schema() and (
            table.group_by("series").agg(pl.count("value")).collect()["value"].max() >= MIN_LENGTH
        )

    paths = (shared / "data").glob("*.parquet")
    assert {path.stem for path in paths if has_long_series(pl.scan_parquet(path))} == set(FILES)


@pytest.mark.parametrize("name", FILES)
def test_each_long_series_is_covered_within_two_points_by_finite_bands(shared, name, tmp_path):
    """Coverage may exceed 92% only because of tied values that lie on a bound."""
    replay_file(
        shared / f"data/{name}.parquet", tmp_path / "out.parquet", ReplaySettings.from_flat()
    )
    value, lower, upper, covered = map(pl.col, ("value", "lower", "upper", "covered"))
    is_calibrated = (pl.col("status") == "calibrated").cum_max()
    half_step = value.unique().sort().diff().min() / 2
    inside = (value - lower > half_step) & (upper - value > half_step)
    series = (
        pl.read_parquet(tmp_path / "out.parquet")
        .group_by("series")
        .agg(
            pl.len(),
            warming=(~is_calibrated).sum(),
            unbounded=(upper - lower).filter(is_calibrated).null_count(),
            coverage=covered.filter(is_calibrated).mean(),
            inside=inside.filter(is_calibrated).mean(),
        )
        .filter(pl.col("len") >= MIN_LENGTH)
    )
    assert series["warming"].max() < 100
    assert series.filter(pl.col("unbounded") > 0).to_dicts() == []
    assert series.filter(pl.col("coverage") < 0.88).to_dicts() == []
    assert series.filter(pl.col("coverage") > 0.92, pl.col("inside") > 0.9).to_dicts() == []
