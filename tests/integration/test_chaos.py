"""The short form of tools/chaos.py, and proof that it notices a broken mechanism."""

import sys

import chaos
import pytest
from workers import read_topic

pytestmark = pytest.mark.servers

KILLS_ONLY = chaos.ChaosConfig(
    6000, 30, 2, kills=2, freezes=0, joins=0, broker_restarts=0, compaction=False, expansions=0
)._replace(disorder=False)
PATCHED_SERVE_SCRIPT = """
import msgspec
from driftband.streams import cli
from driftband.streams.transports.kafka.partition import KafkaPartition

async def read_no_input(self, *_):
    yield []

async def read_stale_record(self, read=KafkaPartition._read_commit_record):
    record = await read(self)
    return record and msgspec.structs.replace(
        record, offset=record.checkpoint_offset, event_count=0
    )

{}
cli.main()
"""


def test_output_equals_unbroken_run_under_faults_and_disorder(kafka, prefix):
    report = chaos.run_chaos(kafka, prefix)
    assert report.differences.is_empty, report.differences
    # Each step but the first has one invalid or repeated message, and nothing else is rejected.
    step_count = chaos.SHORT_CONFIG.readings // chaos.SHORT_CONFIG.series
    assert report.differences.expected["rejects"] == step_count - 1
    assert all(report.differences.expected.values())
    assert report.compacted_count


@pytest.mark.parametrize(
    "settings",
    [{"method": "tqa-b"}, {"forecaster": "river:linear_model.LinearRegression()"}],
    ids=["tqa-b", "river"],
)
def test_kills_preserve_cohort_and_river_state(kafka, prefix, settings):
    report = chaos.run_chaos(kafka, prefix, KILLS_ONLY, settings)
    assert report.differences.is_empty, report.differences
    assert report.differences.expected["intervals"] == KILLS_ONLY.readings


@pytest.mark.torch
def test_kills_preserve_pdtrans_state(kafka, prefix, tmp_path):
    from driftband.models.pdtrans.network import PDTransNetwork, PDTransShape, serialize_network

    untrained = PDTransNetwork(PDTransShape(size="small", horizon=1, period=24))
    (model := tmp_path / "model").write_bytes(serialize_network(untrained))
    config = KILLS_ONLY._replace(readings=2400, series=4, workers=1)
    report = chaos.run_chaos(kafka, prefix, config, {"forecaster": f"pdtrans:{model}"})
    assert report.differences.is_empty, report.differences
    intervals = read_topic(kafka.address, f"{prefix}.intervals")
    pdtrans_count = sum(b'"forecaster":"pdtrans"' in message.value() for message in intervals)
    assert pdtrans_count > config.readings / 2


@pytest.mark.parametrize(
    ("patch", "difference"),
    [
        ("KafkaPartition.read_input = read_no_input", "unequal"),
        ("KafkaPartition._read_commit_record = read_stale_record", "repeated"),
    ],
)
def test_check_detects_disabled_recovery_step(kafka, prefix, patch, difference):
    config = KILLS_ONLY._replace(readings=2000, series=10, partitions=1, workers=1, kills=1)
    command = [sys.executable, "-c", PATCHED_SERVE_SCRIPT.format(patch), "serve"]
    report = chaos.run_chaos(kafka, prefix, config, {"checkpoint_s": 3600}, command)
    assert getattr(report.differences, difference)
