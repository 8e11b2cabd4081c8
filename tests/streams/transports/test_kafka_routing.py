"""Records with any key or none reach their series, on an input topic that may grow."""

import asyncio
import json

import confluent_kafka
import pytest
from kafka_support import (
    add_partitions,
    create_admin_client,
    create_topic,
    produce_messages,
    produce_readings,
    run_worker,
    serve_until,
)
from service_support import generate_random_walks, run_service
from support import build_readings, create_engine, process_records, table_to_rows
from workers import read_topic

from driftband.streams.transports.kafka import router, shared_state

pytestmark = pytest.mark.servers


@pytest.fixture
def settings(kafka, prefix):
    create_topic(kafka, f"{prefix}.readings", 2)
    return {"broker": kafka.address, "prefix": prefix}


def produce_round_robin(kafka, topic, messages, partitions):
    """Send pairs of a key and a JSON object to each of `partitions` in turn."""
    producer = confluent_kafka.Producer({"bootstrap.servers": kafka.address})
    for index, (key, body) in enumerate(messages):
        producer.produce(topic, json.dumps(body), key, partitions[index % len(partitions)])
    assert producer.flush(60) == 0


def assert_equals_single_engine(intervals, records):
    """Assert that `intervals` are those of one engine that is given `records` in order."""
    expected = table_to_rows(process_records(create_engine(), records).intervals)
    actual = [{name: row[name] for name in expected[0]} for row in intervals]
    assert sorted(actual, key=lambda row: row["series"]) == sorted(
        expected, key=lambda row: row["series"]
    )


def test_series_started_over_http_continues_from_other_partitioner(kafka, prefix, settings):
    records = generate_random_walks(7, 40)
    intervals = run_service(records[:7], **settings)["intervals"]
    produce_readings(kafka, f"{prefix}.readings", records[7:])
    intervals += run_service(**settings)["intervals"]
    assert_equals_single_engine(intervals, records)
    assert list(read_topic(kafka.address, f"{prefix}.forwarded"))


@pytest.mark.parametrize("is_keyed", [False, True], ids=["unkeyed", "mixed_partitioners"])
def test_spread_backlog_is_served_in_send_order_across_crash(kafka, prefix, settings, is_keyed):
    records = generate_random_walks(5, 1200)
    messages = [(record["series"] if is_keyed else None, record) for record in records]
    intervals = []
    for start, stop in (0, 5000), (5000, 6000):
        produce_round_robin(kafka, f"{prefix}.readings", messages[start:stop], (0, 1))
        intervals += run_service(**settings, crash=True)["intervals"]
    assert_equals_single_engine(intervals, records)


def test_correctly_keyed_records_are_not_forwarded(kafka, prefix, settings):
    records = generate_random_walks(6, 20)
    produce_readings(kafka, f"{prefix}.readings", records[:60])
    intervals = run_service(**settings)["intervals"]
    intervals += run_service(records[60:], **settings)["intervals"]
    assert_equals_single_engine(intervals, records)
    assert not list(read_topic(kafka.address, f"{prefix}.forwarded"))


def test_forwarded_record_keeps_its_timestamp_and_position(kafka, prefix, settings):
    topic = f"{prefix}.readings"
    produce_messages(kafka, topic, [("s", '{"series": "s", "value": 1, "time": 1750000000}')], 0)
    run_service(**settings)
    producer = confluent_kafka.Producer({"bootstrap.servers": kafka.address})
    producer.produce(topic, '{"series": "s", "value": 2}', "s", 1, timestamp=1_750_000_060_000)
    producer.produce(topic, invalid := '{"series": "s", "value": 1e200}', "other key", 1)
    assert producer.flush(60) == 0
    outputs = run_service(**settings)
    assert [row["time"] for row in outputs["adjustments"]] == ["2025-06-15T15:07:40Z"]
    [reject] = read_topic(kafka.address, f"{prefix}.rejects")
    expected = {
        "reason": "not_finite",
        "topic": topic,
        "partition": 1,
        "offset": 1,
        "text": invalid,
    }
    assert json.loads(reject.value()).items() >= expected.items()
    assert reject.key() == b"other key"


def test_own_topic_may_grow_while_two_workers_run(kafka, prefix, settings):
    topic = f"{prefix}.readings"
    records = generate_random_walks(12, 30)

    async def serve():
        async with run_worker(**settings) as first, run_worker(**settings) as second:

            def get_intervals():
                return first.outputs["intervals"] + second.outputs["intervals"]

            await first.wait_until(lambda: len(first.transport.engines) == 1)
            # Otherwise a new series could start from its later readings, on the other worker.
            produce_readings(kafka, topic, records[:12])
            await first.wait_until(lambda: len(get_intervals()) == 12)
            produce_readings(kafka, topic, records[12:180])
            add_partitions(kafka, topic, 5)
            produce_readings(kafka, topic, records[180:])
            produce_messages(kafka, topic, [(None, "not JSON")], partition=4)
            await first.wait_until(lambda: len(get_intervals()) == len(records))
            await first.wait_until(lambda: first.outputs["rejects"] or second.outputs["rejects"])
            await first.wait_until(lambda: first.transport.is_ready and second.transport.is_ready)
            assert len(first.transport.engines) == len(second.transport.engines) == 1
            return get_intervals()

    assert_equals_single_engine(asyncio.run(serve()), records)


def test_worker_is_not_ready_until_added_partitions_are_assigned(
    kafka, prefix, settings, monkeypatch
):
    monkeypatch.setattr(f"{router.__package__}.group_consumer.METADATA_MAX_AGE_MS", 10**6)

    async def serve():
        async with run_worker(**settings) as worker:
            add_partitions(kafka, f"{prefix}.readings", 3)
            await worker.wait_until(lambda: not worker.transport.is_ready)
            await worker.wait_until(lambda: "consumer group" in worker.transport.failures)
            assert "partitions [2] are not assigned" in worker.transport.failures["consumer group"]

    asyncio.run(serve())


def test_foreign_topic_may_grow_while_stopped_and_split_messages_reach_each_owner(kafka, prefix):
    topic = f"plant.{prefix}"
    create_topic(kafka, topic, 2)
    settings = {"broker": kafka.address, "prefix": prefix, "topic": topic, "name_path": ["id"]}
    header = {"id": "pump", "time": 1_750_000_000}
    # The two fields get different owners. One later message is larger than a fragment.
    first_messages = [("a", header | {"bar": 0}), ("b", header | {"rpm": 0})]
    produce_round_robin(kafka, topic, first_messages, (0, 1))
    run_service(**settings)
    add_partitions(kafka, topic, 3)
    bodies = [header | {"time": header["time"] + i, "bar": i, "rpm": -i} for i in range(1, 21)]
    bodies[3]["comment"] = "x" * 600_000
    adjustments = []
    for part in bodies[:10], bodies[10:]:
        produce_round_robin(kafka, topic, [(None, body) for body in part], (0, 1, 2))
        adjustments += run_service(**settings, crash=True)["adjustments"]
    for series, sign in ("pump/bar", 1), ("pump/rpm", -1):
        values = [row["value"] for row in adjustments if row["series"] == series]
        assert values == [sign * i for i in range(1, 21)]
    assert len(list(read_topic(kafka.address, topic))) == 22


def test_deleted_forwarded_messages_stop_worker_unless_gaps_are_accepted(kafka, prefix, settings):
    messages = [(None, record) for record in build_readings(range(6))]
    produce_round_robin(kafka, f"{prefix}.readings", messages[:5], (0, 1))
    run_service(**settings, crash=True)
    client = create_admin_client(kafka)
    ends = [confluent_kafka.TopicPartition(f"{prefix}.forwarded", index, -1) for index in (0, 1)]
    for future in client.delete_records(ends).values():
        future.result()
    with pytest.raises(ValueError, match=rf"{prefix}\.forwarded from offset 0 on.*--accept-gaps"):
        run_service(**settings)
    produce_round_robin(kafka, f"{prefix}.readings", messages[5:], (0,))
    assert len(serve_until("intervals", 1, **settings, accept_gaps=True)["intervals"]) == 1


def test_claims_on_rejected_series_are_withdrawn_before_checkpoint(
    kafka, prefix, settings, monkeypatch
):
    monkeypatch.setattr(router, "MAX_SURPLUS_CLAIMS", 10)
    produce_readings(kafka, f"{prefix}.readings", generate_random_walks(200, 1))

    async def serve():
        async with run_worker(**settings, max_series=5) as worker:
            await worker.wait_for_output("rejects", 190)
            claims = worker.transport._shared.owned_series
            await worker.wait_until(lambda: all(len(claims[index]) <= 20 for index in (0, 1)))

    asyncio.run(serve())


def test_claim_on_series_with_no_state_outlives_checkpoints_for_grace_period(settings, monkeypatch):
    async def serve():
        async with run_worker(**settings) as worker:
            shared = worker.transport._shared
            await shared.claim_series({"in flight": 0, "served": 0})
            for _ in range(2):
                await shared.release_expired_series(0, {"served"})
            assert shared.owned_series[0] == {"in flight", "served"}
            monkeypatch.setattr(shared_state, "CLAIM_GRACE_S", 0)
            await shared.release_expired_series(0, {"served"})
            assert shared.owned_series[0] == {"served"}

    asyncio.run(serve())
