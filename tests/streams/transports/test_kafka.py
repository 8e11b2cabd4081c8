"""The service on real Kafka, fed and read by another client."""

import asyncio
import gc
import json
import os
import time
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path

import confluent_kafka
import numpy as np
import polars as pl
import pytest
from aiokafka import TopicPartition
from kafka_support import TIMEOUT_S, create_admin_client, create_topic, produce_messages, run_worker
from service_support import encode_records, generate_random_walks, run_service
from support import (
    REPOSITORY_ROOT,
    build_readings,
    create_engine,
    process_records,
    run_driftband,
    start_server,
    table_to_rows,
    wait_until,
)
from workers import SERVE_COMMAND, WorkerProcess, create_consumer, format_flags, read_topic

from driftband.streams.checkpoint.format import encode_chunks, write_chunks
from driftband.streams.checkpoint.restore import create_snapshot
from driftband.streams.schema.messages import MessageBatch
from driftband.streams.transports.kafka.aiokafka_internals import install_patches
from driftband.streams.transports.kafka.clients import ClientFactory, send_messages
from driftband.streams.transports.kafka.errors import enforce_deadline
from driftband.streams.transports.kafka.settings import KafkaSettings
from driftband.streams.transports.kafka.transport import KafkaTransport

pytestmark = pytest.mark.servers


def consume_messages(kafka, topic, count):
    consumer = confluent_kafka.Consumer(
        {"bootstrap.servers": kafka.address, "group.id": topic, "auto.offset.reset": "earliest"}
    )
    consumer.subscribe([topic])
    messages = []
    wait_until(lambda: messages.extend(consumer.consume(10_000, 0.2)) or len(messages) >= count)
    consumer.close()
    return [json.loads(message.value()) for message in messages]


def load_series_table():
    shared = Path(os.environ.get("DRIFTBAND_SHARED", REPOSITORY_ROOT.parent / "shared"))
    if (real := shared / "data/electricity_10_year.parquet").exists():
        return pl.read_parquet(real).sort("time", "series").head(20_000)
    return pl.DataFrame(generate_random_walks(10, 2000))


def select_fields_by_series(rows, *fields):
    return [[row[f] for f in fields] for row in sorted(rows, key=lambda row: row["series"])]


def test_kafka_output_equals_replay_output(kafka, prefix, tmp_path):
    table = load_series_table()
    table.write_parquet(tmp_path / "in.parquet")
    lines = run_driftband("replay", tmp_path / "in.parquet", "-o", "-").stdout.splitlines()
    expected = [row for row in map(json.loads, lines) if row["forecast"] is not None]

    with start_server(tmp_path, "--broker", kafka.address, "--prefix", prefix, "--port", 0):
        pairs = zip(table["series"], table.write_ndjson().splitlines(), strict=True)
        produce_messages(kafka, f"{prefix}.readings", pairs)
        intervals = consume_messages(kafka, f"{prefix}.intervals", len(table))
        adjustments = consume_messages(kafka, f"{prefix}.adjustments", len(expected))

    assert select_fields_by_series(adjustments, *expected[0]) == select_fields_by_series(
        expected, *expected[0]
    )
    for newest in {row["series"]: row for row in intervals}.values():
        intervals.remove(newest)
    bounds = ("series", "forecast", "lower", "upper", "status")
    assert select_fields_by_series(intervals, *bounds) == select_fields_by_series(expected, *bounds)


def test_invalid_records_are_rejected_and_worker_continues(kafka, prefix, tmp_path):
    first, second = map(json.dumps, build_readings([1, 2]))
    with start_server(tmp_path, "--broker", kafka.address, "--prefix", prefix, "--port", 0):
        produce_messages(
            kafka, f"{prefix}.readings", [("s", v) for v in (first, '{"value":', None, second)]
        )
        rejects = consume_messages(kafka, f"{prefix}.rejects", 2)
        assert len(consume_messages(kafka, f"{prefix}.intervals", 2)) == 2
    assert [(r["reason"], r["offset"], r["text"]) for r in rejects] == [
        ("bad_json", 1, '{"value":'),
        ("tombstone", 2, ""),
    ]


def test_cohort_ranks_of_three_workers_match_exact_ranks(kafka, prefix):
    count = 6000
    steps = 20
    rng = np.random.default_rng(0)
    walks = (rng.normal(size=(steps, count)) * rng.lognormal(size=count)).cumsum(0).tolist()
    flags = {"broker": kafka.address, "prefix": prefix, "partitions": 6, "port": 0}
    with ExitStack() as stack:
        command = [*SERVE_COMMAND, *format_flags(flags), "--forecaster=last"]
        workers = [stack.enter_context(WorkerProcess(command)) for _ in range(3)]
        wait_until(lambda: all(worker.ready() and worker.restores for worker in workers), 600)
        consumer = create_consumer(kafka.address, f"{prefix}.adjustments")
        stack.callback(consumer.close)
        for step, values in enumerate(walks):
            records = ({"series": f"s{i}", "time": step, "value": v} for i, v in enumerate(values))
            produce_messages(
                kafka, f"{prefix}.readings", ((r["series"], json.dumps(r)) for r in records)
            )
            adjustments = consumer.consume(count, 120) if step else []
            time.sleep(0.3)  # A realistic rate, at which summaries are a few steps old.
    scored = pl.DataFrame([json.loads(adjustment.value()) for adjustment in adjustments])
    error = (scored["rank"] - scored["decayed_residual"].rank() / count).abs()
    print(f"Ranks are off by {error.mean():.4f} on average, and {error.max():.4f} at most.")
    assert len(scored) == count
    assert (error <= 0.02).all()


@pytest.fixture
def settings(kafka, prefix):
    return {"broker": kafka.address, "prefix": prefix, "partitions": 2}


def test_restore_that_ends_just_before_poll_continues_from_committed_offset(settings, monkeypatch):
    async def fetch_after_restore(self, consumer, max_count, fetch=KafkaTransport._fetch_batches):
        assignment = self._assignment
        while len(assignment.get_active_partitions()) < len(assignment.assigned or ()):
            await asyncio.sleep(0)
            assignment.apply_due_events()
        assert not consumer.paused() & {
            partition.input_partition for partition in assignment.loaded.values()
        }
        return await fetch(self, consumer, max_count)

    run_service(build_readings(range(5)), **settings)
    monkeypatch.setattr(KafkaTransport, "_fetch_batches", fetch_after_restore)
    outputs = run_service(build_readings(range(6))[5:], **settings)
    assert ([row["value"] for row in outputs["adjustments"]], outputs["rejects"]) == ([5], [])


def test_every_call_of_fenced_producer_raises_connection_error(kafka, prefix, caplog):
    create_topic(kafka, prefix)
    install_patches()
    clients = ClientFactory(KafkaSettings(broker=kafka.address))
    message = TopicPartition(prefix, 0), MessageBatch([b"key"], [b"value"])

    async def use_fenced_producer():
        stale, owner = [await clients.create_producer(transactional_id=prefix) for _ in range(2)]
        await stale.begin_transaction()
        sending = partial(send_messages, stale, [message], transactional=True)
        for attempt in (sending, sending, stale.commit_transaction, stale.begin_transaction):
            with pytest.raises(ConnectionError):
                async with enforce_deadline():
                    await attempt()
        clients.discard_client(stale)
        clients.discard_client(owner)
        await clients.close()

    asyncio.run(use_fenced_producer())
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_foreign_topic_mapping_may_change_between_runs(kafka, prefix, settings):
    def create_message(minute):
        body = {"id": "pump", "at": f"2025-07-01 12:{minute:02}:00", "bar": minute, "rpm": 900}
        return "any key", json.dumps(body)

    create_topic(kafka, topic := f"plant.{prefix}")
    settings |= {"topic": topic, "name_path": ["id"], "time_path": ["at"], "zone": "Europe/Berlin"}
    produce_messages(kafka, topic, [create_message(0), create_message(1)])
    [scored] = run_service(**settings, field_path=["bar"], crash=True)["adjustments"]
    assert (scored["time"], scored["value"]) == ("2025-07-01T10:01:00Z", 1)
    produce_messages(kafka, topic, [create_message(2)])
    outputs = run_service(**settings)
    assert [row["series"] for row in outputs["adjustments"]] == [scored["series"]]
    assert len(outputs["intervals"]) == 2
    with pytest.raises(PermissionError, match="never written to"):
        run_service(build_readings([1]), **settings)


def test_loaded_state_continues_in_owning_partition_of_each_series(settings, tmp_path):
    records = generate_random_walks(6, 150)
    engine = create_engine()
    process_records(engine, records[:600])
    write_chunks(tmp_path / "state", encode_chunks(create_snapshot(engine)))
    actual = run_service(records[600:], **settings, load_state=tmp_path / "state")["intervals"]
    expected = table_to_rows(process_records(engine, records[600:]).intervals)
    assert select_fields_by_series(actual, *expected[0]) == select_fields_by_series(
        expected, *expected[0]
    )


def test_input_deleted_before_checkpoint_stops_worker(kafka, prefix, settings):
    settings["partitions"] = 1
    run_service(build_readings(range(10)), **settings, crash=True)
    client = create_admin_client(kafka)
    new_start = confluent_kafka.TopicPartition(f"{prefix}.readings", 0, 5)
    [deleted] = client.delete_records([new_start]).values()
    deleted.result()
    with pytest.raises(ValueError, match=r"needs input from offset 0 on.*--accept-gaps"):
        run_service(**settings)
    run_service(build_readings(range(11))[10:], **settings, accept_gaps=True)
    assert len(list(read_topic(kafka.address, f"{prefix}.intervals"))) == 11


@pytest.mark.parametrize(
    ("topic", "partitions", "policy", "error_message"),
    [
        ("readings", 2, "compact", "needs cleanup.policy=delete"),
        ("journal", 2, "delete", "needs cleanup.policy=compact"),
        ("forwarded", 2, "compact", "needs cleanup.policy=delete"),
        ("journal", 3, "compact", "laid out for 3"),
    ],
)
def test_topic_settings_that_would_lose_state_are_rejected(
    kafka, prefix, settings, topic, partitions, policy, error_message
):
    create_topic(kafka, f"{prefix}.{topic}", partitions, **{"cleanup.policy": policy})
    with pytest.raises(ValueError, match=error_message):
        run_service(**settings)


def test_output_stream_resumes_after_its_position_and_marks_gaps(settings):
    async def read_stream(transport, position, count):
        """Return the first marker, and `count` pairs of a message and the position after it."""
        items = []
        async with aclosing(transport.stream_outputs({"intervals"}, position)) as stream:
            marker = await anext(stream)
            while len(items) < count:
                _, messages, offsets, prefix = await anext(stream)
                items += zip(messages.values, (f"{prefix}{n}" for n in offsets), strict=True)
        return marker, items[:count]

    async def serve():
        async with run_worker(**settings) as worker, asyncio.timeout(TIMEOUT_S):
            transport = worker.transport
            start, _ = await read_stream(transport, None, 0)
            await transport.submit_readings(encode_records(generate_random_walks(8, 5)))
            _, first_items = await read_stream(transport, start.position, 25)
            marker, other_items = await read_stream(transport, first_items[-1][1], 15)
            assert not marker.is_gap
            assert len({value for value, _ in first_items + other_items}) == 40
            for position in "oldest", "invalid", "intervals.0:999999":
                marker, _ = await read_stream(transport, position, 40)
                assert marker == (start.position, position != "oldest")

    asyncio.run(serve())
