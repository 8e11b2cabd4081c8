"""Helpers that run the engine, the command line and the service."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from driftband.streams.codecs.record_decoder import decode_records
from driftband.streams.codecs.result_encoder import encode_json_lines
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.schema.events import ControlEvent
from driftband.streams.schema.records import Records, SparseFeatures

REPOSITORY_ROOT = Path(__file__).parents[1]
DRIFTBAND_COMMAND = [sys.executable, "-m", "driftband.streams.cli"]
START_TIME_S = 1_750_000_000


def require_dependency(is_present, install_instructions):
    """Skip the test if a dependency is missing. In CI, fail instead."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(install_instructions)


def create_engine(**settings):
    return Engine(EngineSettings(**settings))


def process_records(engine, records):
    """Pass dicts, raw bytes or None through the real decoder."""
    payloads = [json.dumps(r).encode() if isinstance(r, dict) else r for r in records]
    return engine.process_records(
        *decode_records(payloads, np.full(len(payloads), START_TIME_S * 10**9))
    )


def create_ticks(duration_s, start_s=START_TIME_S):
    """Tick events that add up to `duration_s` of running time."""
    times_s = range(start_s, start_s + duration_s + 1, 15)
    return [ControlEvent.create_tick(time_s * 10**9) for time_s in times_s]


def exchange_cohort_summaries(engines):
    """Give each engine the others' cohort summaries, as partitions do."""
    summaries = [engine.cohorts.encode_summary() for engine in engines]
    for i, engine in enumerate(engines):
        engine.apply_event(engine.cohorts.create_merge_event(summaries[:i] + summaries[i + 1 :]))


def table_to_rows(table):
    return [json.loads(line) for line in encode_json_lines(table).splitlines()]


def build_readings(values, series="s", step_s=60, start=START_TIME_S):
    return [
        {"series": series, "time": start + i * step_s, "value": float(value)}
        for i, value in enumerate(values)
    ]


def compute_scored_table(values, step_s=60, **settings):
    """The scored table for values[series, step], each column in that same shape."""
    count, length = values.shape
    time = (START_TIME_S + np.tile(np.arange(length), count) * step_s) * 10**9
    records = Records(
        message_index=np.arange(values.size),
        series=np.arange(count).astype(str).repeat(length).tolist(),
        time=time,
        arrival=time,
        value=values.astype(float).flatten(),
        forecast=np.full(values.size, np.nan),
        horizon=np.ones(values.size, np.int64),
        features=SparseFeatures.create_empty(values.size),
    )
    table = create_engine(**settings).process_records(records).scored
    return {name: column.reshape(count, length, -1).squeeze() for name, column in table.items()}


def run_driftband(*arguments, check=True, **options):
    command = [*DRIFTBAND_COMMAND, *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not check or completed.returncode == 0, completed.stderr
    return completed


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextmanager
def start_server(directory, *arguments):
    """Run `driftband serve` in `directory`, yield when it is ready, and assert a clean exit."""
    directory.mkdir(exist_ok=True)
    log = directory / "serve.log"
    with log.open("w") as file:
        command = [*DRIFTBAND_COMMAND, "serve", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stderr=file)
    try:
        wait_until(lambda: "Ready" in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield process
        if process.poll() is None:
            process.terminate()
            assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()
