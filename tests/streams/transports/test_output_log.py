"""Durable output of the embedded service: event streams, retention and MQTT delivery."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp
import pytest
from mqtt_support import MqttDevice, create_mqtt_broker
from service_support import CrashError, encode_records, generate_random_walks, run_service
from support import wait_until
from web_support import start_web_worker

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.connectors.mqtt.subscriber import run_mqtt_connector
from driftband.streams.runtime import background_task, outputs
from driftband.streams.runtime.service import Service
from driftband.streams.schema.messages import MessageBatch
from driftband.streams.transports.embedded import output_log
from driftband.streams.transports.embedded import transport as embedded_transport
from driftband.streams.web.server import DASHBOARD_ADDRESS, run_web_server

RECORDS = generate_random_walks(4, 100)


@asynccontextmanager
async def open_service(directory, **options):
    """Yield a service with its web server and MQTT connector. The caller runs its cycles."""
    settings = ServeSettings.from_flat(data=str(directory), port=0, **options)
    service = Service(create_transport(settings))
    async with (
        service.transport,
        run_web_server(service, settings.web, settings.engine, settings.mapping),
        run_mqtt_connector(service, settings.feed, settings.mapping, "driftband", ""),
    ):
        yield service


async def serve_records(service, records):
    """Process `records`, and return their intervals."""
    intervals = []

    def collect_intervals(result):
        intervals.extend(map(json.loads, result.outputs["intervals"].values))

    service.listeners.append(collect_intervals)
    await service.transport.submit_readings(encode_records(records))
    while not await service.transport.is_drained():
        await service.process_cycle()
    service.listeners.remove(collect_intervals)
    return intervals


@asynccontextmanager
async def open_stream(last_event_id=None, query=""):
    headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
    url = f"{DASHBOARD_ADDRESS.get()}/api/events?{query}"
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as response:
        yield response.content


async def read_event(stream):
    async with asyncio.timeout(30):
        lines = (await stream.readuntil(b"\n\n")).decode().splitlines()
    return dict(line.split(": ", 1) for line in lines if ": " in line)


async def read_messages(stream, count):
    """Return the next `count` messages, with "gap" for a marker, and the last id."""
    messages = []
    while len(messages) < count:
        if "data" in (event := await read_event(stream)):
            messages.append("gap" if event["event"] == "gap" else json.loads(event["data"]))
    return messages, event["id"]


def test_slow_client_receives_every_event(tmp_path):
    async def run_scenario():
        async with open_service(tmp_path) as service, open_stream() as stream:
            records, expected = generate_random_walks(500, 100), []
            for start in range(0, len(records), 500):  # More than the socket buffers hold.
                expected += await serve_records(service, records[start : start + 500])
            assert (await read_messages(stream, len(records)))[0] == expected

    asyncio.run(run_scenario())


@pytest.mark.parametrize("read_count", [0, 7])
@pytest.mark.parametrize("crash", [False, True])
def test_stream_resumes_exactly_across_restarts(tmp_path, monkeypatch, read_count, crash):
    monkeypatch.setattr(output_log, "MAX_ROW_MESSAGES", 5)
    run_service(RECORDS[:40], data=str(tmp_path))

    async def read_start():
        async with open_service(tmp_path) as service, open_stream() as stream:
            last_id = (await read_event(stream))["id"]
            expected = await serve_records(service, RECORDS[40:100])
            if read_count:
                messages, last_id = await read_messages(stream, read_count)
                assert messages == expected[:read_count]
            return expected[read_count:], last_id

    async def read_remainder(expected, last_id):
        async with open_service(tmp_path) as service, open_stream(last_id) as stream:
            expected += await serve_records(service, RECORDS[300:])
            assert (await read_messages(stream, len(expected)))[0] == expected

    expected, last_id = asyncio.run(read_start())
    expected += run_service(RECORDS[100:300], crash, data=str(tmp_path))["intervals"]
    asyncio.run(read_remainder(expected, last_id))


@pytest.mark.parametrize("last_id", ["00000000-3", "text", "9" * 5000], ids=lambda text: text[:12])
def test_unknown_event_id_gives_a_gap_and_all_retained_output(tmp_path, last_id):
    async def run_scenario():
        async with open_service(tmp_path) as service:
            expected = await serve_records(service, RECORDS[:8])
            async with open_stream(last_id) as stream:
                assert (await read_messages(stream, 9))[0] == ["gap", *expected]

    asyncio.run(run_scenario())


def test_size_limit_leaves_one_gap_and_spares_other_outputs(tmp_path):
    async def run_scenario():
        async with open_service(tmp_path, output_log_mb=0.002) as service:
            async with open_stream() as stream:
                first_id = (await read_event(stream))["id"]
            await serve_records(service, [{"series": "no value"}])
            intervals = []
            for start in range(0, len(RECORDS), 10):
                intervals += await serve_records(service, RECORDS[start : start + 10])
            async with open_stream(first_id, "output=intervals&output=rejects") as stream:
                gap, reject = (await read_messages(stream, 2))[0]
                retained = []
                while intervals[-1] not in retained:
                    retained += (await read_messages(stream, 1))[0]
            assert (gap, reject["reason"]) == ("gap", "no_value")
            assert 10 < len(retained) < 100 and retained == intervals[-len(retained) :]

    asyncio.run(run_scenario())


@pytest.mark.parametrize("has_consumer", [False, True])
def test_age_limit_deletes_only_delivered_output(tmp_path, monkeypatch, has_consumer):
    async def run_scenario():
        async with open_service(tmp_path) as service:
            if has_consumer:
                await service.open_output_reader("consumer", ["intervals"])
            old = await serve_records(service, RECORDS[:8])
            later_s = time.time() + output_log.RETENTION_S + 1
            monkeypatch.setattr(output_log, "time", SimpleNamespace(time=lambda: later_s))
            new = await serve_records(service, RECORDS[8:16])
            expected = old + new if has_consumer else new
            async with open_stream("oldest") as stream:
                assert (await read_messages(stream, len(expected)))[0] == expected

    asyncio.run(run_scenario())


@pytest.mark.parametrize("is_durable", [False, True])
def test_reader_counts_the_messages_that_it_lost(tmp_path, monkeypatch, is_durable):
    monkeypatch.setattr(outputs, "MAX_BUFFERED_MESSAGES", 50)

    async def run_scenario():
        async with open_service(tmp_path, output_log_mb=0.002) as service:
            if is_durable:
                reader = await service.open_output_reader("consumer", ["intervals"])
            else:
                reader = outputs.MemoryOutputReader(["intervals"])
                service.listeners.append(lambda result: reader.add_outputs(result.outputs))
            intervals, read = [], []
            for start in range(0, len(RECORDS), 10):
                intervals += await serve_records(service, RECORDS[start : start + 10])
            while chunks := await reader.read_chunks():
                read += [json.loads(value) for chunk in chunks for value in chunk.messages.values]
            assert read and reader.dropped_count and read == intervals[reader.dropped_count :]

    asyncio.run(run_scenario())


def test_rows_preserve_keys_and_arbitrary_values():
    messages = MessageBatch([b"a", None, b"\xff"], [b"{}", b"", b"\n\x00"])
    [(message_count, packed)] = output_log._encode_rows(messages)
    keys, values = output_log._decode_row(packed, 2)
    assert (message_count, keys, list(values)) == (3, [None, b"\xff"], [b"", b"\n\x00"])


@pytest.mark.servers
@pytest.mark.parametrize("crash", [False, True])
def test_mqtt_output_survives_an_outage_and_a_restart(tmp_path, monkeypatch, crash):
    monkeypatch.setattr(background_task, "SHUTDOWN_TIMEOUT_S", 0.1)
    expected = []

    async def serve(records, is_delivered=True, crash=False):
        options = {"mqtt": broker.url, "mqtt_publish": ["intervals"]}
        with suppress(CrashError):
            async with open_service(tmp_path / "data", **options) as service:
                expected.extend(await serve_records(service, records))
                if is_delivered:
                    await asyncio.to_thread(
                        wait_until, lambda: len(device.received) >= len(expected), 60
                    )
                    await asyncio.sleep(0.3)  # For the broker's last acknowledgements.
                if crash:
                    raise CrashError

    with create_mqtt_broker(tmp_path) as broker, MqttDevice().connect_to(broker) as device:
        asyncio.run(serve(RECORDS[:100]))
        broker.stop()
        asyncio.run(serve(RECORDS[100:300], is_delivered=False, crash=crash))
        broker.start()
        asyncio.run(serve(RECORDS[300:]))
    assert [json.loads(payload) for _, payload in device.received] == expected


@pytest.mark.servers
def test_mqtt_output_survives_sigterm(tmp_path):
    broker = create_mqtt_broker(tmp_path)
    flags = ["--mqtt", broker.url, "--mqtt-publish", "intervals", "--port", 0]
    with broker, MqttDevice().connect_to(broker) as device:
        device.send_payloads("subscribed", 1)
        broker.stop()
        with start_web_worker(tmp_path, *flags) as client:
            client.post(RECORDS)
            wait_until(lambda: client.get("/api/series", name="s3"))
        broker.start()
        with start_web_worker(tmp_path, *flags):
            wait_until(lambda: len(device.get_outputs("intervals")) == len(RECORDS), 30)


def test_commit_on_a_full_disk_is_reported_and_retried(tmp_path, monkeypatch):
    monkeypatch.setattr(embedded_transport, "COMMIT_RETRY_INTERVAL_S", 0.01)
    expected = run_service(RECORDS, data="temporary")["intervals"]

    async def run_scenario():
        async with open_service(tmp_path) as service, open_stream() as stream:
            database = service.transport._partition.database
            published = []
            service.listeners.append(
                lambda result: published.extend(result.outputs["intervals"].values)
            )
            await service.transport.submit_readings(encode_records(RECORDS))
            await database.execute("PRAGMA max_page_count = 1")
            for _ in range(5):
                await service.process_cycle()
            assert "disk is full" in service.get_failures()["commit"]
            await database.execute("PRAGMA max_page_count = 1000000")
            await serve_records(service, [])
            assert not service.get_failures()
            assert list(map(json.loads, published)) == expected
            assert (await read_messages(stream, len(expected)))[0] == expected

    asyncio.run(run_scenario())
