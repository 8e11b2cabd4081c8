import json
import os

import numpy as np
import polars as pl
import pytest
from support import build_readings, run_driftband


@pytest.fixture
def table():
    walk = np.random.default_rng(0).normal(size=300).cumsum().round(3)
    return pl.DataFrame(build_readings(walk, "a") + build_readings(-walk, "b")).sort(
        "time", "series"
    )


@pytest.fixture
def source(table, tmp_path):
    table.write_ndjson(tmp_path / "in.jsonl")
    return tmp_path / "in.jsonl"


def test_all_file_formats_give_identical_rows(table, source, tmp_path):
    table.write_csv(tmp_path / "in.csv")
    table.write_parquet(tmp_path / "in.parquet")
    readers = {"jsonl": pl.read_ndjson, "csv": pl.read_csv, "parquet": pl.read_parquet}
    outputs = []
    for suffix, read_frame in readers.items():
        result = run_driftband(
            "replay", tmp_path / f"in.{suffix}", "-o", tmp_path / f"out.{suffix}"
        )
        assert "600 readings accepted" in result.stdout
        assert "Winkler" in result.stdout
        outputs.append(read_frame(tmp_path / f"out.{suffix}").drop("time").to_dicts())
    assert outputs[0] == outputs[1] == outputs[2]
    assert [row["value"] for row in outputs[0]] == table["value"].to_list()
    assert (outputs[0][0]["lower"], outputs[0][0]["covered"]) == (None, None)


def test_replay_counts_rejected_lines_of_standard_input():
    lines = '{"series":"s","value":1}\n{"value":\n{"series":"s","value":2}\n'
    result = run_driftband("replay", "-", "-o", "-", input=lines)
    assert [json.loads(line)["value"] for line in result.stdout.splitlines()] == [1, 2]
    assert "2 readings accepted, 1 refused" in result.stderr


@pytest.mark.parametrize(
    ("flag", "value"), [("alpha", 0), ("alpha", 1), ("horizon", 0), ("method", "best")]
)
def test_invalid_setting_is_named_without_traceback(source, flag, value):
    result = run_driftband("replay", source, f"--{flag}", value, check=False)
    assert result.returncode != 0
    assert flag in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_flag_overrides_variable_which_overrides_config_file(source, tmp_path):
    (tmp_path / "d.toml").write_text('alpha = 0.2\nbroker = "for serve only"')
    command = ("replay", source, "--config", tmp_path / "d.toml")
    environment = os.environ | {"DRIFTBAND_ALPHA": "0.3"}
    assert "alpha 0.2:" in run_driftband(*command).stdout
    assert "alpha 0.3:" in run_driftband(*command, env=environment).stdout
    assert "alpha 0.4:" in run_driftband(*command, "--alpha", 0.4, env=environment).stdout


def test_unknown_config_key_is_rejected_with_suggestion(source, tmp_path):
    (tmp_path / "d.toml").write_text("alhpa = 0.2")
    result = run_driftband("replay", source, "--config", tmp_path / "d.toml", check=False)
    assert "no setting called alhpa; try alpha" in result.stderr
