"""Permanent errors, recreated input and partition handoff, on a broker with default settings."""

import asyncio
import json

import pytest
from confluent_kafka import admin
from kafka_support import (
    create_admin_client,
    create_topic,
    delete_topic,
    produce_messages,
    produce_readings,
    run_worker,
    serve_until,
)
from service_support import generate_random_walks
from support import build_readings
from workers import read_topic

from driftband.streams.transports.kafka.partition import KafkaPartition

pytestmark = pytest.mark.servers


@pytest.fixture
def settings(kafka, prefix):
    create_topic(kafka, f"{prefix}.readings")
    return {"broker": kafka.address, "prefix": prefix}


def get_values(outputs):
    return [row["value"] for row in outputs["adjustments"]]


def test_restrictive_output_topics_do_not_block_a_partition(kafka, prefix, settings):
    create_topic(kafka, f"{prefix}.rejects", **{"cleanup.policy": "compact"})
    for output in ("intervals", "adjustments"):
        create_topic(kafka, f"{prefix}.{output}", **{"max.message.bytes": "16384"})
    topic, records = f"{prefix}.readings", generate_random_walks(10, 200)
    produce_messages(kafka, topic, [(None, "a record with no key")])
    fields = {"reason": "bad_json", "partition": 0, "offset": 0, "size": 0}
    fields |= dict.fromkeys(("detail", "topic", "text", "bytes"), "x" * 2**21)
    options = {"compression.type": "gzip", "message.max.bytes": 2**24}
    produce_messages(kafka, topic, [("large", json.dumps({"rejected": fields}))], **options)
    produce_readings(kafka, topic, records)

    async def serve():
        async with run_worker(**settings) as worker:
            await worker.wait_for_output("intervals", len(records))
            # The worker read the limits at start, so it has to discover this one.
            limit = admin.ConfigEntry(
                "max.message.bytes", "12000", incremental_operation=admin.AlterConfigOpType.SET
            )
            resource = admin.ConfigResource("topic", f"{prefix}.intervals", None, None, None)
            resource.add_incremental_config(limit)
            client = create_admin_client(kafka)
            client.incremental_alter_configs([resource])[resource].result()
            produce_readings(kafka, topic, build_readings(range(500), "later"))
            await worker.wait_for_output("intervals", len(records) + 500)

    asyncio.run(serve())
    rejects = list(read_topic(kafka.address, f"{prefix}.rejects"))
    assert [message.key() for message in rejects] == [b"0:0", b"large"]
    assert len(rejects[1].value()) < 16384
    assert len(list(read_topic(kafka.address, f"{prefix}.intervals"))) == len(records) + 500


def test_a_record_over_the_topic_limit_stops_the_worker(kafka, prefix, settings):
    create_topic(kafka, f"{prefix}.intervals", **{"max.message.bytes": "100"})
    produce_readings(kafka, f"{prefix}.readings", build_readings([1]))
    with pytest.raises(OSError, match=rf"{prefix}\.intervals.*max\.message\.bytes"):
        serve_until("intervals", 1, **settings)


def test_a_session_timeout_that_the_broker_rejects_stops_the_worker(settings):
    with pytest.raises(OSError, match=r"--session-s.*group\.min\.session\.timeout\.ms"):
        serve_until("intervals", 0, **settings, session_s=3)


def test_input_recreated_while_stopped_is_detected(kafka, prefix, settings):
    topic, records = f"{prefix}.readings", build_readings(range(15))
    produce_readings(kafka, topic, records[:5])
    serve_until("intervals", 5, **settings)
    delete_topic(kafka, topic)
    create_topic(kafka, topic)
    produce_readings(kafka, topic, records[5:])
    with pytest.raises(ValueError, match=rf"{topic} was deleted and created again.*--accept-gaps"):
        serve_until("intervals", 1, **settings)
    outputs = serve_until("intervals", 10, **settings, accept_gaps=True)
    assert get_values(outputs) == list(range(5, 15))


def test_input_recreated_while_running_is_reported_and_read_from_its_start(kafka, prefix, settings):
    topic, records = f"{prefix}.readings", build_readings(range(27))

    async def serve():
        async with run_worker(**settings, accept_gaps=True) as worker:
            transport = worker.transport
            produce_readings(kafka, topic, records[:5])
            await worker.wait_for_output("intervals", 5)
            # These calls block the worker, so its old offset is valid in the new topic at once.
            for start, stop in ((5, 15), (15, 17)):  # In the second, the offset is out of range.
                delete_topic(kafka, topic)
                create_topic(kafka, topic)
                produce_readings(kafka, topic, records[start:stop])
                await worker.wait_for_output("intervals", stop)

            delete_topic(kafka, topic)
            await worker.wait_until(lambda: not transport.is_ready and not transport.engines)
            assert transport.failures["input topic"] == f"there is no topic {topic}"
            create_topic(kafka, topic)  # Fails if the worker made the broker create it.
            produce_readings(kafka, topic, records[17:])
            await worker.wait_for_output("intervals", 27)
            await worker.wait_until(lambda: transport.is_ready and not transport.failures)
        return worker.outputs

    assert get_values(asyncio.run(serve())) == list(range(1, 27))


def test_a_revoked_partition_is_checkpointed_so_its_new_owner_replays_nothing(
    kafka, prefix, monkeypatch
):
    def fail_replay(*_):
        raise RuntimeError("the new owner replayed input")

    monkeypatch.setattr(KafkaPartition, "read_input", fail_replay)
    settings = {"broker": kafka.address, "prefix": prefix, "partitions": 2}

    async def serve():
        async with run_worker(**settings) as first:
            for index in range(2):
                pairs = [("key", json.dumps(r)) for r in build_readings(range(3), f"s{index}")]
                produce_messages(kafka, f"{prefix}.readings", pairs, index)
            await first.wait_for_output("intervals", 6)
            async with run_worker(**settings) as second:
                await first.wait_until(lambda: len(first.transport.engines) == 1)
                assert first.transport.engines.keys() | second.transport.engines.keys() == {0, 1}
                first.service.stopping.set()

    asyncio.run(serve())


def test_group_offsets_are_not_committed_during_a_rebalance(settings):
    """Such a commit fails and restarts the rebalance, which can then repeat indefinitely."""

    async def serve():
        async with run_worker(**settings) as worker:
            transport = worker.transport
            await worker.wait_until(lambda: transport._progress)
            await transport._assignment.on_partitions_revoked(())
            assert not await transport._report_progress()
            transport._assignment.on_partitions_assigned(transport._consumer.assignment())
            assert await transport._report_progress()

    asyncio.run(serve())


def test_a_failed_checkpoint_at_shutdown_is_logged(kafka, prefix, settings, monkeypatch, caplog):
    async def fail_checkpoint(_):
        raise ConnectionError("injected failure")

    async def serve():
        async with run_worker(**settings) as worker:
            produce_readings(kafka, f"{prefix}.readings", build_readings([1]))
            await worker.wait_for_output("intervals", 1)
            monkeypatch.setattr(KafkaPartition, "create_checkpoint", fail_checkpoint)

    asyncio.run(serve())
    assert "the checkpoint failed: injected failure" in caplog.text
