"""Publishes committed outputs on a connection of its own, so that they cannot interrupt input."""

import asyncio
import functools
import logging
import time
from collections import deque
from itertools import chain, repeat
from typing import Any, NamedTuple
from urllib.parse import quote

from paho.mqtt.client import Client
from paho.mqtt.properties import Properties, VariableByteIntegers
from paho.mqtt.reasoncodes import ReasonCode

from ...runtime.outputs import OutputReader
from ...schema.records import MAX_NAME_LENGTH
from ...skip_counters import DROPPED_OUTPUT
from ..settings import FeedSettings
from .connection import MqttConnection

log = logging.getLogger(__name__)

MAX_ISOLATED_ATTEMPTS = 2
"""An output is dropped when this many connections end while it alone is unacknowledged."""
SIZE_LIMIT_DURATION_S = 60
"""For this long after that, outputs of its kind that are at least as large are dropped unsent."""

_MAX_PENDING = 500
"""Tuned: outputs handed to Paho at a time. Its thread sends them as acknowledgements arrive."""
_MQTT3_RECEIVE_MAXIMUM = 20
"""Published: Mosquitto's default. MQTT 3.1.1 has no way to announce one."""
_POLL_INTERVAL_S = 0.01
_MAX_SLASHES = 32


class _Output(NamedTuple):
    kind: str
    key: bytes | None
    payload: bytes
    next_offset: int
    failed_attempts: int = 0


class _Session(NamedTuple):
    """The limits that the broker announced for one connection."""

    disconnect_count: int
    qos: int
    max_packet_bytes: float
    receive_maximum: int


class MqttPublisher(MqttConnection):
    """Sends the outputs named by `--mqtt-publish` under `prefix`, within the broker's limits.

    An output is acknowledged to `reader` once the broker has acknowledged it and all before it,
    so delivery is at least once. The other parameters are those of `MqttConnection`.
    """

    def __init__(
        self,
        settings: FeedSettings,
        prefix: str,
        reader: OutputReader,
        failures: dict[str, str],
        component: str,
    ) -> None:
        client_id = settings.mqtt_client_id or ""
        if client_id and settings.mqtt_topic:
            client_id += "-out"
        super().__init__(settings, client_id, False, failures, component)
        self._prefix = prefix
        self._reader = reader
        self._read_offset = reader.acknowledged_offset
        """The offset after the last output that was read."""
        self._unsent: deque[_Output] = deque()
        self._pending: dict[int, _Output] = {}
        """By packet id, the outputs that Paho holds."""
        self._acknowledgements: deque[tuple[int, ReasonCode]] = deque()
        self._session: _Session | None = None
        self._isolated_count = 0
        """How many outputs are still to be sent one at a time, to find a disconnect's cause."""
        self._size_limits: dict[str, tuple[int, float]] = {}
        """By kind, the size that made the broker disconnect, and when that limit expires."""
        self._is_stopping = False
        self.client.on_publish = self._on_publish

    def request_stop(self) -> None:
        """Make `publish_outputs` return once all output is delivered."""
        self._is_stopping = True
        self._reader.has_output.set()

    async def publish_outputs(self) -> None:
        """Send the reader's outputs in order until `request_stop`."""
        try:
            await self._publish_until_stopped()
        finally:
            if self._pending or self._unsent:
                log.warning(
                    "Stopping before the MQTT broker has received all output. "
                    "With a --data directory, the next start sends the rest."
                )

    async def _publish_until_stopped(self) -> None:
        session = None
        while True:
            await self._read_outputs()
            is_lost = session and session.disconnect_count != self.disconnect_count
            self._remove_acknowledged()
            if session and is_lost:
                self._requeue_pending(session)
            if not session or is_lost:
                session = self._session
            if session and session.disconnect_count == self.disconnect_count:
                while self._unsent and len(self._pending) < self._get_window_size():
                    self._publish(self._unsent.popleft(), session)
            if oldest := next(chain(self._pending.values(), self._unsent), None):
                self._reader.acknowledged_offset = oldest.next_offset - 1
                await asyncio.sleep(_POLL_INTERVAL_S)
            else:
                self._reader.acknowledged_offset = self._read_offset
                if self._is_stopping and not self._reader.has_output.is_set():
                    return
                await self._reader.has_output.wait()

    async def _read_outputs(self) -> None:
        """Refill `_unsent` to at least one window, if the reader has that much."""
        reader = self._reader
        while len(self._unsent) < _MAX_PENDING and (chunks := await reader.read_chunks()):
            for kind, messages, next_offsets, _ in chunks:
                self._unsent += map(_Output, repeat(kind), *messages, next_offsets)
                self._read_offset = next_offsets[-1]
        if dropped_count := reader.dropped_count:
            reader.dropped_count -= dropped_count
            DROPPED_OUTPUT.add("queue_full", f"{self._prefix}/#", dropped_count)

    def _get_window_size(self) -> int:
        return 1 if self._isolated_count else _MAX_PENDING

    def _publish(self, output: _Output, session: _Session) -> None:
        topic = self._format_topic(output)
        # The topic's length prefix, the packet id, and the empty properties of MQTT 5.
        body_size = len(topic.encode()) + len(output.payload) + 2 + 2 * session.qos + self._is_v5
        limit = self._size_limits.get(output.kind)
        if 1 + len(VariableByteIntegers.encode(body_size)) + body_size > session.max_packet_bytes:
            DROPPED_OUTPUT.add("too_large", topic)
        elif limit and self._get_size(output) >= limit[0] and time.monotonic() < limit[1]:
            DROPPED_OUTPUT.add("disconnected", topic)
        else:
            self._pending[self.client.publish(topic, output.payload, session.qos).mid] = output

    def _remove_acknowledged(self) -> None:
        while self._acknowledgements:
            packet_id, code = self._acknowledgements.popleft()
            if output := self._pending.pop(packet_id, None):
                self._isolated_count = max(self._isolated_count - 1, 0)
                if code.is_failure:
                    DROPPED_OUTPUT.add("refused", f"{self._format_topic(output)}: {code}")

    def _requeue_pending(self, session: _Session) -> None:
        """After a disconnect, which any output that was in flight may have caused."""
        outputs = list(self._pending.values())
        self._pending.clear()
        if self._isolated_count and len(outputs) == 1:
            output = outputs.pop()
            if (attempts := output.failed_attempts + 1) < MAX_ISOLATED_ATTEMPTS:
                outputs = [output._replace(failed_attempts=attempts)]
            else:
                DROPPED_OUTPUT.add("disconnected", self._format_topic(output))
                expiry = time.monotonic() + SIZE_LIMIT_DURATION_S
                self._size_limits[output.kind] = self._get_size(output), expiry
        self._isolated_count = max(self._isolated_count, min(len(outputs), session.receive_maximum))
        self._unsent.extendleft(reversed(outputs))

    def _start_session(self, session_present: bool, properties: Properties) -> None:
        default = _MAX_PENDING if self._is_v5 else _MQTT3_RECEIVE_MAXIMUM
        session = _Session(
            self.disconnect_count,
            min(getattr(properties, "MaximumQoS", 1), 1),
            getattr(properties, "MaximumPacketSize", float("inf")),
            getattr(properties, "ReceiveMaximum", default),
        )
        self.client.reset_outgoing(session.receive_maximum)
        self._session = session
        self._set_failure(None)

    def _on_publish(
        self, client: Client, _: Any, packet_id: int, code: ReasonCode, *__: Any
    ) -> None:
        self._acknowledgements.append((packet_id, code))

    def _format_topic(self, output: _Output) -> str:
        return _encode_topic(self._prefix, output.kind, output.key)

    def _get_size(self, output: _Output) -> int:
        return len(self._format_topic(output).encode()) + len(output.payload)


@functools.lru_cache(maxsize=2**14)
def _encode_topic(prefix: str, kind: str, key: bytes | None) -> str:
    """Percent-encode what makes a broker disconnect: wildcards, controls, too many levels."""
    levels = (key or b"-").decode(errors="replace")[:MAX_NAME_LENGTH].split("/", _MAX_SLASHES)
    encoded_levels = ("".join(map(_encode_character, level)) for level in levels)
    return "/".join([prefix, kind, *encoded_levels])


def _encode_character(character: str) -> str:
    is_safe = character.isprintable() and character not in "+#%/"
    return character if is_safe else quote(character, "")
