"""Tables with several readings of one series per timestamp."""

import logging
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from file_support import get_readings, get_rejections, write_and_read_chunks

from driftband.streams.schema.errors import InputFormatError

ROW_COUNT = 3000
SECONDS = 1_750_000_000 + np.arange(ROW_COUNT) // 10
LEVELS = np.random.default_rng(0).integers(0, 400, ROW_COUNT) / 4


def test_readings_with_equal_timestamps_keep_file_order(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    content = pl.DataFrame({"time": SECONDS, "level": LEVELS}).write_csv()
    chunks = write_and_read_chunks(tmp_path / "in.csv", content, 1000)
    assert [value for *_, value in get_readings(chunks)] == LEVELS.tolist()
    assert get_rejections(chunks) == []
    assert "2,700 readings repeat the previous time" in caplog.text


def test_sorting_is_stable_and_a_measurement_is_not_a_series_key(tmp_path):
    table = pl.DataFrame({"device_id": "a", "time": SECONDS[::-1], "level": LEVELS})
    chunks = write_and_read_chunks(tmp_path / "in.csv", table.write_csv(), 1000)
    expected = LEVELS.reshape(-1, 10)[::-1].ravel()
    assert [value for *_, value in get_readings(chunks)] == expected.tolist()


@pytest.mark.parametrize("labels", [("north", "south"), (7, 8)])
def test_interleaved_series_with_coarse_timestamps_are_not_merged(tmp_path, labels):
    is_second = np.arange(ROW_COUNT) % 2
    table = pl.DataFrame(
        {"time": SECONDS, "tank": np.take(labels, is_second), "value": LEVELS + 500 * is_second}
    )
    with pytest.raises(InputFormatError, match=r'"tank".*--series-column'):
        write_and_read_chunks(tmp_path / "in.csv", table.write_csv(), 1000)
    chunks = write_and_read_chunks(
        tmp_path / "in.csv", table.write_csv(), 1000, series_column=["tank"]
    )
    assert [series for series, *_ in get_readings(chunks)] == [*map(str, table["tank"])]


def test_coarse_timestamps_do_not_start_the_second_daylight_saving_hour(tmp_path):
    rows = [f"2024-10-27 02:{index // 4:02},{index}" for index in range(80)]
    content = "\n".join(["time,value", *rows])
    chunks = write_and_read_chunks(tmp_path / "in.csv", content, zone="Europe/Berlin")
    start = datetime(2024, 10, 27, tzinfo=UTC)
    expected = [start + timedelta(minutes=index // 4) for index in range(80)]
    assert [time for _, time, _ in get_readings(chunks)] == expected
