"""Computes what workers should have published: the output of engines that never stopped."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from workers import read_topic

from driftband.streams.app.serve import ServeSettings
from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.engine import Engine
from driftband.streams.feeds.decoder import Decoder
from driftband.streams.runtime.journal import JournalEntry
from driftband.streams.runtime.processing import get_input_decoder
from driftband.streams.schema.events import ControlEvent
from driftband.streams.schema.messages import OUTPUT_NAMES, MessageBatch, StoredMessage
from driftband.streams.transports.kafka.forwarding import (
    BufferPosition,
    Cursors,
    ReorderBuffer,
    decode_released_messages,
)

_IDENTITY_FIELDS = ("series", "cohort", "time", "horizon", "alpha", "kind", "state", "offset")
_BATCH_SIZE = 1000


class OutputDifferences(NamedTuple):
    """How the published output differs from that of the uninterrupted engines."""

    expected: Counter[str]
    """The number of messages per output."""
    lost: int
    repeated: int
    unequal: int
    """Messages that differ from the expected message at the same index."""
    misrouted: int
    """Input messages that did not reach an engine exactly once and unchanged, plus series that
    were served by more than one."""
    example: object

    @property
    def is_empty(self) -> bool:
        """Whether the output is as expected."""
        return not (self.lost or self.repeated or self.unequal or self.misrouted)


def compare_outputs(
    address: str,
    flat_settings: Mapping[str, Any],
    journals: Mapping[int, list[JournalEntry]],
    tolerance: float,
) -> OutputDifferences:
    """Compare the output topics with one new engine per partition, fed as `journals` record.

    Parameters
    ----------
    address : str
        The broker.
    flat_settings : mapping
        The workers' settings, by their config-file names.
    journals : mapping of int to list of JournalEntry
        For every partition, all journal entries that were ever committed.
    tolerance : float
        The allowed relative and absolute difference of numbers. Zero compares bytes.
    """
    settings = ServeSettings.from_flat(**flat_settings)
    inputs = _read_partitions(address, settings.kafka.get_topic_name("readings"))
    fragments = _read_partitions(address, settings.kafka.get_topic_name("forwarded"))
    decode_messages = get_input_decoder(settings.processing)
    deliveries = Counter()
    owners = defaultdict(set)
    expected = defaultdict(list)
    for partition, entries in journals.items():
        engine = Engine(settings.processing.engine)
        for messages, outputs in _compute_outputs(
            engine, decode_messages, inputs[partition], fragments[partition], entries
        ):
            deliveries.update(map(msgspec.structs.astuple, messages))
            for series in outputs["intervals"].keys:
                owners[series].add(partition)
            for output, batch in outputs.items():
                expected[output, partition] += batch.values
    deliveries.subtract(msgspec.structs.astuple(item) for part in inputs.values() for item in part)
    misrouted = sum(map(bool, deliveries.values())) + sum(len(item) > 1 for item in owners.values())

    actual = defaultdict(list)
    for output in OUTPUT_NAMES:
        for message in read_topic(address, settings.kafka.get_topic_name(output)):
            actual[output, message.partition()].append(message.value())
    expected_counts = Counter()
    lost = repeated = 0
    unequal_pairs = []
    for key in expected.keys() | actual.keys():
        expected_counts[key[0]] += len(expected[key])
        if expected[key] != actual[key]:
            expected_ids = Counter(map(_get_identity, expected[key]))
            actual_ids = Counter(map(_get_identity, actual[key]))
            lost += (expected_ids - actual_ids).total()
            repeated += (actual_ids - expected_ids).total()
            pairs = zip(expected[key], actual[key], strict=False)
            unequal_pairs += [pair for pair in pairs if not _is_close(*pair, tolerance)]
    return OutputDifferences(
        expected_counts, lost, repeated, len(unequal_pairs), misrouted, unequal_pairs[:1]
    )


def _read_partitions(address: str, topic: str) -> defaultdict[int, list[StoredMessage]]:
    partitions = defaultdict(list)
    for item in read_topic(address, topic):
        position = topic, item.partition(), item.offset()
        message = StoredMessage(*position, item.timestamp()[1], item.key(), item.value())
        partitions[item.partition()].append(message)
    return partitions


def _compute_outputs(
    engine: Engine,
    decode_messages: Decoder,
    messages: Sequence[StoredMessage],
    fragments: Sequence[StoredMessage],
    entries: list[JournalEntry],
) -> Iterator[tuple[Sequence[StoredMessage], dict[str, MessageBatch]]]:
    """Yield each batch that `engine` is given, with its outputs.

    `messages` were written without transactions, so their offsets are their indices.
    """
    buffer = ReorderBuffer(BufferPosition())
    buffer.add_fragments(fragments, 0)
    forwarded_offsets = set()
    next_offset = 0
    for offset, kind, payload in [*entries, JournalEntry(len(messages), "end", b"")]:
        for start in range(next_offset, offset, _BATCH_SIZE):
            batch = messages[start : min(start + _BATCH_SIZE, offset)]
            batch = [message for message in batch if message.offset not in forwarded_offsets]
            yield batch, encode_results(engine.process_records(*decode_messages(batch)), batch)
        next_offset = offset
        if kind == "forwarded":
            indices = np.flatnonzero(np.unpackbits(np.frombuffer(payload, np.uint8)))
            forwarded_offsets = set((offset + indices).tolist())
        elif kind == "released":
            released = buffer.release_messages(msgspec.msgpack.decode(payload, type=Cursors))
            results = engine.process_records(*decode_released_messages(released, decode_messages))
            yield released.messages, encode_results(results, released.messages)
        elif kind != "end":
            yield (), encode_results(engine.apply_event(ControlEvent(kind, payload)), ())


def _get_identity(message: bytes) -> tuple[Any, ...]:
    return tuple(map(json.loads(message).get, _IDENTITY_FIELDS))


def _is_close(expected: bytes, actual: bytes, tolerance: float) -> bool:
    if expected == actual or not tolerance:
        return expected == actual
    expected_fields = json.loads(expected)
    actual_fields = json.loads(actual)
    return expected_fields.keys() == actual_fields.keys() and all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
        if isinstance(a, float) and isinstance(b, float)
        else a == b
        for a, b in zip(expected_fields.values(), actual_fields.values(), strict=True)
    )
