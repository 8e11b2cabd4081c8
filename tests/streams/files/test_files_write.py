import csv
import json

import numpy as np
import polars as pl
import pytest
from support import build_readings, create_engine, process_records, run_driftband, table_to_rows

from driftband.streams.files.writer import open_result_writer

READERS = {"jsonl": pl.read_ndjson, "csv": pl.read_csv, "parquet": pl.read_parquet}


@pytest.fixture(scope="module")
def scored():
    return process_records(
        create_engine(), build_readings(np.random.default_rng(0).normal(size=60))
    ).scored


@pytest.mark.parametrize("extension", READERS)
def test_rows_match_the_published_messages(scored, tmp_path, extension):
    with open_result_writer(tmp_path / f"out.{extension}") as write:
        for part in (slice(0), slice(1), slice(1, None)):
            write({name: column[part] for name, column in scored.items()})
    table = READERS[extension](tmp_path / f"out.{extension}")
    if extension == "parquet":
        table = table.with_columns(pl.col("time").dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
    expected = [{name: row[name] for name in table.columns} for row in table_to_rows(scored)]
    expected[0]["covered"] = None
    assert table.to_dicts() == expected
    assert {"series", "time", "value", "lower", "upper", "covered"} <= set(table.columns)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_empty_output_has_columns(tmp_path, extension):
    with open_result_writer(tmp_path / f"out.{extension}"):
        pass
    assert "upper" in READERS[extension](tmp_path / f"out.{extension}").columns


@pytest.mark.parametrize("extension", READERS)
def test_failed_run_preserves_existing_file_and_creates_none(scored, tmp_path, extension):
    old = tmp_path / f"old.{extension}"
    old.write_text("original")
    for path in (old, tmp_path / f"new.{extension}"):
        with pytest.raises(ValueError, match="midway"), open_result_writer(path) as write:
            write(scored)
            raise ValueError("midway")
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "original")


def test_replaced_file_preserves_mode_and_symbolic_links(scored, tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link.csv").symlink_to(tmp_path / "real")
    with open_result_writer(tmp_path / "link.csv") as write:
        write(scored)
    assert len(pl.read_csv(tmp_path / "real")) == 60
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_csv_text_is_escaped_against_formulas(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", " =a", "\t=a", "a;=b", "a-b"]
    records = [{"series": name, "time": 1, "value": -1} for name in names]
    with open_result_writer(tmp_path / "out.csv") as write:
        write(process_records(create_engine(), records).scored)
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    expected_names = ["'=1+1", "'+a", "'-a", "'@a", "' =a", "'\t=a", "a;'=b", "a-b"]
    assert [(row["series"], row["value"]) for row in written] == [
        (name, "-1.0") for name in expected_names
    ]


def test_a_table_on_standard_input_is_described_and_replayed():
    result = run_driftband(
        "replay", "-", "-o", "-", input="Time;Value\n14.03.2024;2,5\n13.03.2024;1,5\n"
    )
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["time"][:10], row["value"]) for row in rows] == [
        ("2024-03-13", 1.5),
        ("2024-03-14", 2.5),
    ]
    assert all(word in result.stderr for word in ("semicolons", "day first", "sorted by time"))
