"""The MQTT connector, and its subscriber.

A message is acknowledged once it is stored, so the broker redelivers whatever a crash interrupted.
The engine rejects a redelivered reading as a duplicate, and one without a time is rejected before
it is stored. Paho's thread maintains the connection; everything else runs in the event loop.
"""

import asyncio
import functools
import logging
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ...feeds.settings import MappingSettings
from ...runtime.background_task import run_background_task
from ...runtime.service import Service
from ...schema.messages import OUTPUT_NAMES
from ...skip_counters import SKIPPED_INPUT
from ..ingestion import Ingestor, ReceivedMessage
from ..settings import FeedSettings
from ..thread_queue import ThreadToAsyncQueue
from .connection import MqttConnection
from .publisher import MqttPublisher
from .topic_filters import compile_filters, enumerate_matching_filters, merge_overlapping_filters

log = logging.getLogger(__name__)

UNSUBSCRIBE_INTERVAL_S = 10
"""The minimum time between two attempts to remove a stale subscription."""

_RETRY_INTERVAL_S = 1
_MAX_SUBSCRIPTION_ID = 2**28 - 1


class _Delivery(NamedTuple):
    messages: list[ReceivedMessage]
    disconnect_count: int


@asynccontextmanager
async def run_mqtt_connector(
    service: Service,
    settings: FeedSettings,
    mapping: MappingSettings,
    prefix: str,
    state_location: str,
) -> AsyncIterator[None]:
    """Read `--mqtt-topic` and publish `--mqtt-publish`, each on its own connection.

    `prefix` starts every output topic. `state_location`, the Kafka broker or the absolute data
    directory, is part of the default client id.
    """
    failures = service.transport.failures
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if settings.mqtt and settings.mqtt_publish:
            component = "mqtt_output" if settings.mqtt_topic else "mqtt"
            reader = await service.open_output_reader("mqtt", set(settings.mqtt_publish))
            publisher = MqttPublisher(settings, prefix, reader, failures, component)
            await enter(publisher.keep_connected())
            await enter(run_background_task(publisher.publish_outputs(), publisher.request_stop))
        if settings.mqtt and settings.mqtt_topic:
            subscriber = MqttSubscriber(settings, prefix, state_location, failures)
            ingestor = Ingestor(service.transport, mapping, detect_format=True)
            await enter(subscriber.keep_connected())
            store_messages = subscriber.store_messages(ingestor)
            await enter(run_background_task(store_messages, subscriber.deliveries.close))
        yield


class MqttSubscriber(MqttConnection):
    """The persistent session that input arrives on."""

    def __init__(
        self, settings: FeedSettings, prefix: str, state_location: str, failures: dict[str, str]
    ) -> None:
        client_id = settings.mqtt_client_id or _build_client_id(settings, prefix, state_location)
        super().__init__(settings, client_id, True, failures, "mqtt")
        self.deliveries: ThreadToAsyncQueue[_Delivery] = ThreadToAsyncQueue()
        self._output_prefixes = tuple(f"{prefix}/{output}/" for output in OUTPUT_NAMES)
        self._filters = merge_overlapping_filters(settings.mqtt_topic)
        self._requested_topics = compile_filters(settings.mqtt_topic)
        self._subscribed_topics = compile_filters(self._filters)
        self._is_input_topic = functools.lru_cache(maxsize=2**16)(self._match_input_topic)
        self._unconfirmed_filters: dict[int | None, str] = {}
        """By the packet id of its SUBSCRIBE."""
        self._has_subscribed = False
        self._next_unsubscribe_time = 0.0
        self.client.on_subscribe = self._on_subscribe

    async def store_messages(self, ingestor: Ingestor) -> None:
        """Submit messages to `ingestor`, then acknowledge them, until `deliveries` closes."""
        async for deliveries in self.deliveries:
            messages = []
            for delivery in deliveries:
                for message in delivery.messages:
                    if self._is_input_topic(message.topic) and not message.is_duplicate:
                        messages.append(message)
                    elif not message.topic.startswith(self._output_prefixes):
                        self._skip_message(message)
            while messages:
                try:
                    await ingestor.ingest_messages(messages)
                    break
                except OSError as error:
                    log.warning("Cannot store MQTT messages (%s); trying again.", error)
                    messages = [message._replace(is_redelivered=True) for message in messages]
                    await asyncio.sleep(_RETRY_INTERVAL_S)
            for messages, disconnect_count in deliveries:
                # On a later connection their packet ids may belong to other messages.
                if disconnect_count == self.disconnect_count:
                    self.client.acknowledge_packets(message.offset for message in messages)

    def _match_input_topic(self, topic: str) -> bool:
        is_output = topic.startswith(self._output_prefixes)
        return not is_output and bool(self._requested_topics.fullmatch(topic))

    def _skip_message(self, message: ReceivedMessage) -> None:
        """Count `message`, and remove the subscription of an earlier run that delivered it.

        MQTT cannot list a session's subscriptions, and a clean start would lose its queued
        messages. So this unsubscribes from every other filter that matches the topic.
        """
        topic = message.topic
        SKIPPED_INPUT.add("duplicate_delivery" if message.is_duplicate else "other_topic", topic)
        is_stale = message.is_duplicate or not self._subscribed_topics.fullmatch(topic)
        is_due = self._has_subscribed and time.monotonic() >= self._next_unsubscribe_time
        if is_stale and is_due and not self._unconfirmed_filters:
            self._next_unsubscribe_time = time.monotonic() + UNSUBSCRIBE_INTERVAL_S
            for topic_filter in {*enumerate_matching_filters(topic)} - {"", *self._filters}:
                self.client.unsubscribe(topic_filter)

    def _on_delivery(self, messages: list[ReceivedMessage]) -> None:
        self.deliveries.put(_Delivery(messages, self.disconnect_count), messages)

    def _prepare_close(self) -> None:
        self.deliveries.close()

    def _start_session(self, session_present: bool, properties: Properties) -> None:
        if self._has_subscribed and not session_present:
            log.warning("The MQTT broker lost the session, and any messages queued in it.")
        has_ids = bool(getattr(properties, "SubscriptionIdentifierAvailable", 1))
        self._unconfirmed_filters = {
            self._subscribe_filter(topic_filter, has_ids): topic_filter
            for topic_filter in self._filters
        }

    def _subscribe_filter(self, topic_filter: str, has_ids: bool) -> int | None:
        """Return the packet id. The subscription identifier reveals a second copy of a message."""
        if not self._is_v5:
            return self.client.subscribe(topic_filter, 1)[1]
        options = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        properties = Properties(PacketTypes.SUBSCRIBE)
        if has_ids:
            checksum = zlib.crc32(topic_filter.encode())
            properties.SubscriptionIdentifier = checksum % _MAX_SUBSCRIPTION_ID + 1
        return self.client.subscribe(topic_filter, options=options, properties=properties)[1]

    def _on_subscribe(
        self, client: Client, _: Any, packet_id: int, codes: list[ReasonCode], *__: Any
    ) -> None:
        topic_filter, code = self._unconfirmed_filters[packet_id], codes[0]
        if code.is_failure:
            self._report_rejection(f"the topic {topic_filter}: {code}")
            return
        log.info("Reading %s from %s (%s).", topic_filter, self._settings.mqtt, code)
        del self._unconfirmed_filters[packet_id]
        if not self._unconfirmed_filters:
            for merged_filter in {*self._settings.mqtt_topic} - {*self._filters}:
                client.unsubscribe(merged_filter)  # An earlier run may have subscribed to it.
            self._has_subscribed = True
            self._set_failure(None)


def _build_client_id(settings: FeedSettings, prefix: str, state_location: str) -> str:
    """Return an id that is stable across restarts, and distinct for each service."""
    identity = (state_location, prefix, sorted(settings.mqtt_topic))
    return f"driftband-{zlib.crc32(repr(identity).encode()):08x}"
