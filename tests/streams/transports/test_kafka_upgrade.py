"""State in format 1 on Kafka: its migration, its backup, and the way back."""

import asyncio
import json
import lzma
import time

import msgspec
import pytest
import rolling_upgrade
from kafka_support import create_topic, get_topic_config, produce_messages, run_worker
from service_support import run_service
from support import REPOSITORY_ROOT
from workers import read_topic

from driftband.streams.checkpoint.format import read_chunks
from driftband.streams.transports.kafka.rollback import roll_back_state
from driftband.streams.transports.kafka.settings import KafkaSettings

FIXTURE = REPOSITORY_ROOT / "tests/fixtures/format_1/method_split"
TAIL_LENGTH = 20


def store_format_1_state(kafka, prefix, records):
    """Store the series a and b in partition 0, with `records` as its tail. Return its messages."""
    create_topic(kafka, f"{prefix}.readings", 2)
    for topic, size in ("journal", 2), ("checkpoints", 2), ("series", 1):
        create_topic(kafka, f"{prefix}.{topic}", size, **{"cleanup.policy": "compact"})
    produce_messages(kafka, f"{prefix}.series", [("0 a", "1"), ("0 b", "1"), ("1 other", "1")])
    produce_messages(kafka, f"{prefix}.readings", [("k", json.dumps(r)) for r in records], 0)
    chunks = [bytes(chunk) for chunk in read_chunks(FIXTURE.with_suffix(".state"))]
    messages = {b"chunk 0 %d" % index: chunk for index, chunk in enumerate(chunks)}
    # This mask is misaligned: it marks the second record, and the first is the foreign one.
    messages[b"fact 0"] = msgspec.msgpack.encode([0, "strays", bytes([0b01000000])])
    produce_messages(kafka, f"{prefix}.checkpoints", messages.items(), 0)
    record = {"version": 1, "source": f"{prefix}.readings", "offset": len(records), "facts": 1}
    record |= {"start": 0, "taken": time.time(), "slot": 0, "location": [0, len(chunks)]}
    produce_messages(kafka, f"{prefix}.journal", [("head", msgspec.json.encode(record))], 0)
    return messages | {b"head": msgspec.json.encode(record)}


@pytest.mark.servers
def test_format_1_tail_migrates_and_can_be_rolled_back(kafka, prefix):
    case = json.loads(lzma.decompress(FIXTURE.with_suffix(".json.xz").read_bytes()))
    records = case["records"]
    tail = [records[0] | {"series": "other"}, *records[:TAIL_LENGTH]]
    stored = store_format_1_state(kafka, prefix, tail)
    unkeyed = [(None, json.dumps(record)) for record in records[TAIL_LENGTH:]]
    produce_messages(kafka, f"{prefix}.readings", unkeyed, partition=1)
    settings = {"broker": kafka.address, "prefix": prefix}
    kafka_settings = KafkaSettings(**settings)
    settings |= case["settings"]

    async def serve():
        async with run_worker(**settings) as worker:
            await worker.wait_for_output("adjustments", len(unkeyed))
            assert set(worker.transport.engines[0].get_series_names()) == {"a", "b"}
            with pytest.raises(ValueError, match="stop all workers"):
                await roll_back_state(kafka_settings.model_copy(update={"session_s": 1}))
        return worker.outputs["adjustments"]

    adjustments = asyncio.run(serve())
    for actual, expected in zip(adjustments, case["adjustments"][TAIL_LENGTH:], strict=True):
        assert (actual["time"], actual["status"]) == (expected["time"], "calibrated")
        assert actual["upper"] == pytest.approx(expected["upper"], rel=0.05)
    backup = read_topic(kafka.address, f"{prefix}.before-upgrade")
    assert {message.key(): message.value() for message in backup} == stored
    config = get_topic_config(kafka, f"{prefix}.before-upgrade")
    assert (config["cleanup.policy"], int(config["retention.ms"])) == ("delete", 30 * 86_400_000)

    assert asyncio.run(roll_back_state(kafka_settings)) == [0]
    journal = [
        item for item in read_topic(kafka.address, f"{prefix}.journal") if not item.partition()
    ]
    assert journal[-1].value().startswith(b'{"version":1,')
    # Partition 1 was created by the new version, so its input is not forwarded a second time.
    outputs = run_service(records[TAIL_LENGTH:], **settings)
    assert outputs["adjustments"] == adjustments


def test_upgrade_check_reports_each_kind_of_fault(monkeypatch):
    monkeypatch.setattr(rolling_upgrade, "SERIES_COUNT", 1)
    monkeypatch.setattr(rolling_upgrade, "WARMUP_STEP_COUNT", 2)
    interval = {"series": "s", "lower": 0, "upper": 1}
    adjustment = interval | {"time": "2025-06-15T15:07:40Z", "status": "calibrated"}
    intervals = [interval, interval, interval | {"reissued": True}]
    assert not rolling_upgrade.find_faults(intervals, [adjustment], [], 2)
    for arguments, message in [
        ((intervals[1:], [adjustment], []), "1 intervals"),
        ((intervals, [adjustment] * 2, []), "2 adjustments"),
        ((intervals, [adjustment | {"status": "warming"}], []), "warming"),
        ((intervals, [adjustment | {"upper": 2}], []), "never published"),
        ((intervals, [adjustment], [{"reason": "duplicate"}]), "rejected"),
    ]:
        [fault] = rolling_upgrade.find_faults(*arguments, 2)
        assert message in fault
