"""Broker limits, changed filters and outages, with the MQTT feed in process on real Mosquitto."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from itertools import product
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from mqtt_support import MqttDevice, create_mqtt_broker
from paho.mqtt.client import Client, topic_matches_sub

from driftband.streams.app.serve import ServeSettings
from driftband.streams.connectors.mqtt.subscriber import run_mqtt_connector
from driftband.streams.runtime.service import Service
from driftband.streams.schema.messages import OUTPUT_NAMES, MessageBatch

pytestmark = pytest.mark.servers


@asynccontextmanager
async def run_feed(broker, *filters, **settings):
    """Yield a service with a fake transport, whose `stored` has each series and value."""
    stored = []

    async def submit_readings(batch):
        stored.extend((r.get("series"), r.get("value")) for r in map(json.loads, batch.values))

    transport = SimpleNamespace(
        submit_readings=submit_readings,
        failures={},
        open_output_reader=AsyncMock(return_value=None),
    )
    service = Service(transport)
    service.stored = stored
    settings = ServeSettings.from_flat(
        mqtt=broker.url, mqtt_topic=filters, mqtt_client_id="c", **settings
    )
    async with run_mqtt_connector(
        service, settings.feed, settings.mapping, settings.kafka.prefix, ""
    ):
        yield service


def commit_rejects(service, *payloads):
    outputs = dict.fromkeys(OUTPUT_NAMES, MessageBatch([], []))
    outputs["rejects"] = MessageBatch(
        [b"k"] * len(payloads), [json.dumps(p).encode() for p in payloads]
    )
    for listener in service.listeners:
        listener(SimpleNamespace(outputs=outputs))


async def wait_until(condition, timeout_s=40):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("version", [5, 3])
def test_oversized_output_stops_neither_input_nor_other_outputs(tmp_path, version):
    async def run_scenario(broker, device):
        settings = {"mqtt_publish": ["rejects"], "mqtt_version": version}
        async with run_feed(broker, "in/#", **settings) as service:
            commit_rejects(service, 1, "x" * 300, 2, "y" * 400, 3)
            await asyncio.to_thread(device.send_payloads, "in/a", *range(50))
            await wait_until(
                lambda: 3 in device.get_outputs("rejects") and len(service.stored) == 50
            )
            assert service.stored == [("in/a", value) for value in range(50)]
            assert (device.get_outputs("rejects"), service.transport.failures) == ([1, 2, 3], {})

    with (
        create_mqtt_broker(tmp_path, max_packet_size=200) as broker,
        MqttDevice().connect_to(broker) as device,
    ):
        asyncio.run(run_scenario(broker, device))
    assert broker.log.read_text().count(" as c (") == 1, "the input connection was interrupted"
    assert (broker.log.read_text().count(" as c-out (") == 1) == (version == 5)


@pytest.mark.parametrize("limit", [{"max_qos": 0}, {"max_inflight_messages": 3}], ids=str)
def test_maximum_qos_and_receive_maximum_are_honored(tmp_path, monkeypatch, limit):
    in_flight_counts, send_publish = [0], Client._send_publish

    def record_in_flight_count(client, *arguments, **options):
        in_flight_counts.append(client._inflight_messages)
        return send_publish(client, *arguments, **options)

    async def run_scenario(broker, device):
        async with run_feed(broker, "in/#", mqtt_publish=["rejects"]) as service:
            commit_rejects(service, *range(700))
            await wait_until(lambda: len(device.received) >= 700)

    monkeypatch.setattr(Client, "_send_publish", record_in_flight_count)
    with create_mqtt_broker(tmp_path, **limit) as broker, MqttDevice().connect_to(broker) as device:
        asyncio.run(run_scenario(broker, device))
    assert [int(payload) for _, payload in device.received] == list(range(700))
    assert max(in_flight_counts) <= 3


@pytest.mark.parametrize("version", [5, 3])
@pytest.mark.parametrize("filters", [("a/#", "a/+/c"), ("a/+/c", "a/b/+")])
def test_overlapping_filters_deliver_each_message_once(tmp_path, version, filters):
    async def run_scenario(broker, device):
        async with run_feed(broker, *filters, mqtt_version=version) as service:
            await asyncio.to_thread(device.send_payloads, "a/x/y", 9)
            await asyncio.to_thread(device.send_payloads, "a/b/c", 1, 1, 2)
            await wait_until(lambda: ("a/b/c", 2) in service.stored)
            expected = [("a/x/y", 9)] * ("a/#" in filters) + [("a/b/c", v) for v in (1, 1, 2)]
            assert service.stored == expected

    broker = create_mqtt_broker(tmp_path, allow_duplicate_messages="true")
    with broker, MqttDevice().connect_to(broker) as device:
        asyncio.run(run_scenario(broker, device))


@pytest.mark.parametrize("version", [5, 3])
@pytest.mark.parametrize("old_filters", [("old/#", "kept/+"), ("+/+",)])
def test_filters_of_an_earlier_run_are_removed_and_queued_messages_are_kept(
    tmp_path, version, old_filters
):
    async def run_scenario(broker, device):
        async with run_feed(broker, *old_filters, mqtt_version=version):
            pass
        await asyncio.to_thread(device.send_payloads, "kept/a", 1)
        async with run_feed(broker, "kept/+", mqtt_version=version) as service:
            await asyncio.to_thread(device.send_payloads, "old/a", 5)
            await asyncio.to_thread(device.send_payloads, "kept/a", 2, 2, 3)
            await wait_until(lambda: ("kept/a", 3) in service.stored)
            assert service.stored == [("kept/a", value) for value in (1, 2, 2, 3)]
            await wait_until(lambda: f": c {old_filters[0]}\n" in broker.log.read_text())

    with (
        create_mqtt_broker(tmp_path, log_type="unsubscribe") as broker,
        MqttDevice().connect_to(broker) as device,
    ):
        asyncio.run(run_scenario(broker, device))


@pytest.mark.parametrize("filters", [("in/#",), ()], ids=["input", "output only"])
def test_outage_or_rejection_is_a_failure_until_the_broker_accepts(tmp_path, filters):
    async def run_scenario(broker):
        async with run_feed(broker, *filters, mqtt_publish=["alerts"]) as service:
            failures = service.transport.failures
            await wait_until(lambda: "unreachable" in failures.get("mqtt", ""))
            with broker:
                await wait_until(lambda: not failures)
            await wait_until(lambda: "mqtt" in failures)
            with type(broker)(tmp_path, broker.port, allow_anonymous="false"):
                await wait_until(lambda: "refused the connection: Not auth" in failures["mqtt"])
            with type(broker)(tmp_path, broker.port):
                await wait_until(lambda: not failures)

    asyncio.run(run_scenario(create_mqtt_broker(tmp_path)))


def test_merged_filters_are_disjoint_and_matching_agrees_with_paho():
    from driftband.streams.connectors.mqtt.topic_filters import (
        compile_filters,
        enumerate_matching_filters,
        merge_overlapping_filters,
    )

    topics = ["/".join(t) for n in (1, 2, 3) for t in product(["a", "b", "$c"], repeat=n)]
    candidates = sorted({f for t in topics for f in enumerate_matching_filters(t)})
    generator = random.Random(0)
    for _ in range(100):
        filters = generator.sample(candidates, 3)
        pattern = compile_filters(filters)
        merged = merge_overlapping_filters(filters)
        for topic in topics:
            is_requested = any(topic_matches_sub(f, topic) for f in filters)
            assert bool(pattern.fullmatch(topic)) == is_requested
            assert is_requested <= sum(topic_matches_sub(f, topic) for f in merged) <= 1


def test_paho_without_a_private_attribute_is_an_error_at_the_start(monkeypatch):
    from driftband.streams.connectors.mqtt.paho_internals import PahoClient

    monkeypatch.delattr(Client, "_packet_queue")
    with pytest.raises(RuntimeError, match=r"has no Client\._packet_queue"):
        PahoClient(MqttDevice().callback_api_version)
