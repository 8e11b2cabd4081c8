"""Parses incoming PUBLISH packets in batches, before Paho reads the socket.

Paho makes six system calls per message, which costs several times the engine's CPU time. All other
packets are forwarded to Paho, which still manages the connection, the session and publishing.
"""

import functools
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import PUBLISH
from paho.mqtt.exception import MalformedPacket, MQTTException
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from ..ingestion import ReceivedMessage, get_time_ms

_READ_BYTES = 256 * 1024
_MAX_COPIES = 64
_DUP_OR_RETAIN = 0b1001
_QOS = 0b0110


type DeliveryCallback = Callable[[list[ReceivedMessage]], None]
"""Each message's `offset` is its packet id, or 0 if it needs no acknowledgement."""


class PublishFilterSocket:
    """A socket that delivers PUBLISH packets of QoS 0 or 1, and forwards all other packets."""

    def __init__(self, wrapped_socket: Any, is_v5: bool, on_delivery: DeliveryCallback) -> None:
        self._socket: socket.socket = wrapped_socket
        self._is_v5 = is_v5
        self._on_delivery = on_delivery
        self._unparsed = bytearray()
        self._forwarded = bytearray()
        """The packets other than PUBLISH that Paho has not read yet."""
        self._previous: tuple[str, bytes] | None = None
        """The topic and payload of the last message."""
        self._copy_properties: list[bytes] = []
        """The encoded properties of each copy of that message."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def pending(self) -> int:
        """Return the number of bytes that can be read without waiting, as `SSLSocket` does."""
        decrypted_count = self._socket.pending() if isinstance(self._socket, ssl.SSLSocket) else 0
        return len(self._forwarded) + decrypted_count

    def recv(self, size: int) -> bytes:
        """Deliver any complete PUBLISH packets, and return up to `size` bytes of the others."""
        if not self._forwarded:
            if not (block := self._socket.recv(_READ_BYTES)):
                return b""
            self._unparsed += block
            try:
                self._parse_packets()
            except LookupError, ValueError, struct.error, MalformedPacket, MQTTException:
                raise ConnectionError("a packet is malformed") from None
            if not self._forwarded:
                raise BlockingIOError
        data = bytes(self._forwarded[:size])
        del self._forwarded[:size]
        return data

    def _parse_packets(self) -> None:
        data = self._unparsed
        start = 0
        messages = []
        timestamp_ms = get_time_ms()
        while start < len(data):
            try:
                length, body_start = _parse_variable_integer(data, start + 1)
            except IndexError:
                if len(data) - start > 4:
                    raise
                break
            if (end := body_start + length) > len(data):
                break
            if data[start] & 0xF0 == PUBLISH:
                messages.append(
                    self._parse_publish(data[start], bytes(data[body_start:end]), timestamp_ms)
                )
            else:
                self._forwarded += data[start:end]
            start = end
        del data[:start]
        if messages:
            self._on_delivery(messages)

    def _parse_publish(self, flags: int, body: bytes, timestamp_ms: int) -> ReceivedMessage:
        offset = 2 + (body[0] << 8 | body[1])
        topic = body[2:offset].decode(errors="replace")
        packet_id = 0
        if flags & _QOS:
            packet_id = body[offset] << 8 | body[offset + 1]
            offset += 2
        is_duplicate = False
        if self._is_v5:
            end = sum(_parse_variable_integer(body, offset))
            properties, payload = body[offset:end], body[end:]
            if (content := (topic, payload)) == self._previous:
                is_duplicate = self._is_new_subscription(properties)
            if is_duplicate:
                self._copy_properties.append(properties)
            else:
                self._previous, self._copy_properties = content, [properties]
        else:
            payload = body[offset:]
        return ReceivedMessage(
            topic,
            packet_id,
            timestamp_ms,
            payload,
            bool(flags & _DUP_OR_RETAIN),
            0,
            None,
            is_duplicate,
        )

    def _is_new_subscription(self, properties: bytes) -> bool:
        """Tell a copy for another subscription from a message that was published twice."""
        if properties in self._copy_properties or len(self._copy_properties) >= _MAX_COPIES:
            return False
        return _parse_subscription_ids(properties) not in map(
            _parse_subscription_ids, self._copy_properties
        )


@functools.lru_cache(maxsize=64)
def _parse_subscription_ids(encoded_properties: bytes) -> frozenset[int]:
    properties, _ = Properties(PacketTypes.PUBLISH).unpack(encoded_properties)
    return frozenset(getattr(properties, "SubscriptionIdentifier", ()))


def _parse_variable_integer(data: bytes | bytearray, offset: int) -> tuple[int, int]:
    """Return the integer at `offset` and its end offset. Raise `IndexError` if it has no end."""
    number = 0
    for shift in (0, 7, 14, 21):
        number |= (data[offset] & 127) << shift
        offset += 1
        if data[offset - 1] < 128:
            return number, offset
    raise IndexError
