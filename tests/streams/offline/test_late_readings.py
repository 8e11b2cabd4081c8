"""Late, reordered and equal timestamps in `replay`, `compare` and training data."""

import json

import numpy as np
import polars as pl
import pytest
from support import START_TIME_S

from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.files.reader import read_file
from driftband.streams.files.settings import FileSettings
from driftband.streams.offline.compare import CompareSettings, compare_methods
from driftband.streams.offline.replay import ReplaySettings, replay_file
from driftband.streams.offline.training_data import load_series_histories, run_engine

READING_COUNT = 400
VALUES = np.random.default_rng(0).normal(size=READING_COUNT).cumsum()
READERS = {"jsonl": pl.read_ndjson, "csv": pl.read_csv, "parquet": pl.read_parquet}


@pytest.fixture
def shuffled_path(tmp_path):
    """Write readings displaced by a few steps. The last follows a gap, so the engine holds it."""
    steps = np.r_[: READING_COUNT - 1, READING_COUNT + 1]
    arrivals = steps + np.random.default_rng(1).uniform(0, 4, READING_COUNT)
    arrivals[-1] = np.inf
    table = pl.DataFrame({"series": "s", "time": START_TIME_S + 60 * steps, "value": VALUES})
    table[np.argsort(arrivals)].write_ndjson(tmp_path / "in.jsonl")
    return tmp_path / "in.jsonl"


def test_run_engine_releases_held_readings_after_the_last_chunk(shuffled_path):
    chunks = read_file(shuffled_path, FileSettings(sort="never"), 7)
    *_, last_results = run_engine(Engine(EngineSettings()), chunks)
    assert last_results.scored["value"].tolist() == [VALUES[-1]]


@pytest.mark.parametrize("extension", READERS)
def test_replay_writes_and_counts_each_shuffled_reading_once(shuffled_path, extension):
    output_path = shuffled_path.with_name(f"out.{extension}")
    settings = ReplaySettings.from_flat(sort="never", horizon=2, alpha=(0.1, 0.2))
    summary = replay_file(shuffled_path, output_path, settings)
    table = READERS[extension](output_path)
    rows = table.filter(horizon=1, alpha=0.1).sort("time")
    assert rows["value"].to_list() == VALUES.tolist()
    assert table["late"].dtype == pl.Boolean
    assert (summary.reading_count, summary.rejection_counts) == (READING_COUNT, {})
    assert 0 < summary.late_count == rows["late"].sum() < READING_COUNT / 10
    assert f"{summary.late_count} accepted readings were late" in "".join(summary.format_lines())


def test_sorted_replay_has_no_late_readings(shuffled_path):
    output_path = shuffled_path.with_name("out.csv")
    summary = replay_file(shuffled_path, output_path, ReplaySettings.from_flat(sort="always"))
    table = pl.read_csv(output_path)
    assert table["value"].to_list() == VALUES.tolist()
    assert (summary.late_count, table["late"].sum()) == (0, 0)


def test_training_data_includes_late_and_held_readings(shuffled_path):
    (history,) = load_series_histories(shuffled_path, FileSettings(sort="never"))
    assert history.value.tolist() == VALUES.tolist()


def test_compare_scores_held_readings_and_excludes_late_ones(shuffled_path):
    options = {"sort": "never", "forecaster": "last"}
    output_path = shuffled_path.with_name("out.csv")
    replay_file(shuffled_path, output_path, ReplaySettings.from_flat(method="split", **options))
    rows = pl.read_csv(output_path).filter(late=False, status="calibrated")
    (comparison,) = compare_methods(shuffled_path, CompareSettings(methods=("split",), **options))
    assert comparison.intervals == len(rows)
    assert comparison.scores[0].coverage == pytest.approx(rows["covered"].mean())


@pytest.mark.parametrize("names", [["value"], ["a", "b"]])
def test_ten_readings_per_whole_second_are_all_scored_in_file_order(tmp_path, names):
    seconds = START_TIME_S + np.arange(READING_COUNT) // 10
    pl.DataFrame({"time": seconds} | dict.fromkeys(names, VALUES)).write_csv(tmp_path / "in.csv")
    summary = replay_file(tmp_path / "in.csv", tmp_path / "out.csv", ReplaySettings.from_flat())
    table = pl.read_csv(tmp_path / "out.csv")
    assert table["value"].to_list() == VALUES.repeat(len(names)).tolist()
    assert (summary.reading_count, summary.rejection_counts) == (len(table), {})
    assert not table["late"].any()


def test_forecast_matched_to_a_nearby_value_is_not_written_as_unscored(tmp_path):
    records = []
    for step, value in enumerate(VALUES[:50]):
        record = {"series": "s", "time": START_TIME_S + 60 * step}
        records += [
            record | {"forecast": 0.0},
            record | {"time": record["time"] + 2, "value": value},
        ]
    pl.DataFrame(records[:-1]).write_ndjson(tmp_path / "in.jsonl")
    summary = replay_file(tmp_path / "in.jsonl", tmp_path / "out.csv", ReplaySettings.from_flat())
    table = pl.read_csv(tmp_path / "out.csv")
    assert summary.reading_count == 49
    assert summary.unscored_count == table["value"].null_count() == 1
    assert table["late"].to_list() == [False] * 50


def generate_fleet_records(has_forecasts, **fields):
    """Return the records of four series in time order. A forecast is sent two steps ahead."""
    records = []
    for step, values in enumerate(VALUES.reshape(-1, 4)):
        for series, value in zip("abcd", values, strict=True):
            record = {"series": series, "time": START_TIME_S + 60 * step, **fields}
            records.append(record | {"value": value})
            if has_forecasts:
                records.append(record | {"time": record["time"] + 120, "forecast": value})
    return records


def write_records(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def read_line_numbers(path, **settings):
    chunks = read_file(path, FileSettings(**settings), 50)
    return [line_number for chunk in chunks for line_number in chunk.records.message_index]


@pytest.mark.parametrize("has_forecasts", [False, True])
@pytest.mark.parametrize(("method", "fields"), [("auto", {"cohort": "east"}), ("tqa-b", {})])
def test_pooled_series_in_json_lines_are_interleaved(tmp_path, method, fields, has_forecasts):
    records = generate_fleet_records(has_forecasts, **fields)
    outputs = []
    for lines, sort in [(records, "never"), (sorted(records, key=lambda r: r["series"]), "auto")]:
        settings = ReplaySettings.from_flat(method=method, sort=sort)
        replay_file(write_records(tmp_path / "in.jsonl", lines), tmp_path / "out.csv", settings)
        outputs.append((tmp_path / "out.csv").read_text())
    assert outputs[0] == outputs[1]


def test_one_future_timestamp_does_not_delay_an_interleaved_series(tmp_path):
    records = sorted(generate_fleet_records(False, cohort="east"), key=lambda r: r["series"])
    records[110]["time"] += 10**8
    line_numbers = read_line_numbers(write_records(tmp_path / "in.jsonl", records))
    assert line_numbers[-4:] == [100, 200, 300, 400]


def test_arrival_log_of_a_cohort_keeps_its_order(tmp_path):
    records = generate_fleet_records(False, cohort="east")
    for record in records[::4]:
        record["time"] += 5
    line_numbers = read_line_numbers(write_records(tmp_path / "in.jsonl", records))
    assert line_numbers == list(range(1, READING_COUNT + 1))
