"""Parsing of PUBLISH packets from the stream before Paho reads it."""

import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers

from driftband.streams.connectors.mqtt.publish_filter import PublishFilterSocket


def encode_packet(first, body):
    return bytes([first]) + VariableByteIntegers.encode(len(body)) + body


def generate_stream(generator, is_v5):
    """Return a stream's bytes, the messages in it, and the bytes of its other packets."""
    data, messages, other_packets = b"", [], b""
    for packet_id in range(250, 290):
        topic, payload = (
            "süd/" * generator.choice([1, 70]),
            generator.randbytes(generator.choice([0, 9, 20_000])),
        )
        qos, dup, retain = (generator.randrange(2) for _ in range(3))
        properties = Properties(PacketTypes.PUBLISH)
        if generator.randrange(2):
            properties.UserProperty = ("unit", "x" * 200)
        body = len(topic.encode()).to_bytes(2) + topic.encode() + packet_id.to_bytes(2) * qos
        data += encode_packet(
            0x30 | dup << 3 | qos << 1 | retain, body + properties.pack() * is_v5 + payload
        )
        messages.append((topic, packet_id * qos, payload, bool(dup or retain)))
        other = generator.choice([b"", b"\xd0\x00", encode_packet(0x40, b"\x00\x30")])
        data, other_packets = data + other, other_packets + other
    return data, messages, other_packets


def filter_stream(data, is_v5, generator):
    source, delivered, forwarded = bytearray(data), [], b""

    def recv(size):
        block = source[: generator.choice([1, 1, 2, 50, 5000])]
        del source[: len(block)]
        return block

    filter_socket = PublishFilterSocket(SimpleNamespace(recv=recv), is_v5, delivered.extend)
    while source or filter_socket.pending():
        with suppress(BlockingIOError):
            forwarded += filter_socket.recv(generator.randint(1, 3))
    assert filter_socket.recv(1) == b""
    return [(m.topic, m.offset, m.value, m.is_redelivered) for m in delivered], forwarded


@pytest.mark.parametrize("is_v5", [True, False])
def test_parsing_is_independent_of_read_boundaries(is_v5):
    for generator in map(random.Random, range(10)):
        data, messages, other_packets = generate_stream(generator, is_v5)
        assert filter_stream(data, is_v5, generator) == (messages, other_packets)


def test_random_bytes_are_parsed_or_raise_connection_error():
    error_count = 0
    for generator in map(random.Random, range(2000)):
        try:
            filter_stream(
                bytes(generator.choices(b"\x00\x01\x03\x30\x32\xff", k=30)), True, generator
            )
        except ConnectionError:
            error_count += 1
    assert 0 < error_count < 2000
