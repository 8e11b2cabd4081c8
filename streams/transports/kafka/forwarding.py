"""The contents of the `forwarded` topic: input messages on their way to their series' owner.

An *envelope* holds the messages that one cycle forwards from one input partition to one owner.
They are the original bytes, with their key, timestamp and position. An envelope is stored as one
or more fragments, so no message is too large to forward. The owner holds envelopes in a
`ReorderBuffer`, because those of different input partitions do not arrive in send order.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...feeds.decoder import Decoder
from ...schema.messages import Message, MessageBatch, StoredMessage
from ...schema.records import Records
from ...schema.results import Rejection
from ...skip_counters import SKIPPED_INPUT

MAX_BUFFER_BYTES = 16 * 2**20
"""Per partition. A fuller buffer releases messages without waiting for the watermark."""
MAX_HOLD_S = 30
"""How long a message may wait for the watermark. It outlasts a failover at default settings."""
_MESSAGE_OVERHEAD_BYTES = 100
"""Approximate memory of a buffered message, beyond its encoded size."""

type Cursors = dict[int, tuple[int, int]]
"""Per input partition, the offset of an envelope and how many of its messages are released.
All earlier envelopes from that input partition are released entirely."""


class BufferPosition(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that is needed to rebuild a `ReorderBuffer` from the `forwarded` topic."""

    offset: int = 0
    """Where to start reading."""
    cursors: Cursors = {}
    """What to skip from there on."""


class ReleasedMessages(NamedTuple):
    """Forwarded messages, grouped by input partition and in offset order within each."""

    messages: list[StoredMessage]
    series_subsets: dict[int, list[str]]
    """By index, for a message whose series have several owners: those of this owner."""


class _Envelope(msgspec.Struct, array_like=True):
    topic: str
    partition: int
    offsets: list[int]
    timestamps: list[int]
    keys: list[bytes | None]
    values: list[bytes | None]
    series_subsets: dict[int, list[str]]


@dataclass(slots=True)
class _BufferedEnvelope:
    envelope: _Envelope
    offset: int
    release_times_ms: NDArray[np.int64]
    """The running maximum of the timestamps, so that a release keeps the offset order."""
    released_count: int
    byte_count: int
    received_time_s: float


def encode_envelope(
    messages: Sequence[Message], series_subsets: dict[int, list[str]], fragment_bytes: int
) -> MessageBatch:
    """Encode `messages` of one input partition as fragments of at most `fragment_bytes`."""
    envelope = _Envelope(
        messages[0].topic,
        messages[0].partition,
        [message.offset for message in messages],
        [message.timestamp for message in messages],
        [message.key for message in messages],
        [message.value for message in messages],
        series_subsets,
    )
    payload = msgspec.msgpack.encode(envelope)
    starts = range(0, len(payload), fragment_bytes)
    return MessageBatch(
        [b"%d %d %d" % (envelope.partition, index, len(starts)) for index in range(len(starts))],
        [payload[start : start + fragment_bytes] for start in starts],
    )


class ReorderBuffer:
    """Holds one partition's forwarded messages until they are released.

    Parameters
    ----------
    position : BufferPosition
        What an earlier buffer had released. Add fragments from `position.offset` on.
    """

    def __init__(self, position: BufferPosition) -> None:
        self.next_offset = position.offset
        """Of the next fragment to add."""
        self.message_count = 0
        self.byte_count = 0
        self._cursors = dict(position.cursors)
        self._queues: defaultdict[int, deque[_BufferedEnvelope]] = defaultdict(deque)
        self._incomplete: dict[int, list[Message]] = {}

    def add_fragments(self, fragments: Sequence[Message], next_offset: int) -> None:
        """Add the `fragments` that the topic holds before `next_offset`."""
        for fragment in fragments:
            source, index, fragment_count = map(int, (fragment.key or b"").split())
            if index == 0:
                self._incomplete[source] = []
            # An envelope that started before the buffer's position is already released.
            if source in self._incomplete:
                self._incomplete[source].append(fragment)
                if index + 1 == fragment_count:
                    self._add_envelope(source, self._incomplete.pop(source))
        self.next_offset = next_offset

    def get_position(self) -> BufferPosition:
        """Return the position from which the unreleased messages can be read again."""
        offsets = [queue[0].offset for queue in self._queues.values()]
        offsets += [fragments[0].offset for fragments in self._incomplete.values()]
        offset = min(offsets, default=self.next_offset)
        cursors = {source: item for source, item in self._cursors.items() if item[0] >= offset}
        return BufferPosition(offset, cursors)

    def get_hold_time_s(self) -> float:
        """Return how long the oldest envelope has been held."""
        now = time.monotonic()
        return max((now - queue[0].received_time_s for queue in self._queues.values()), default=0)

    def select_cursors(self, watermark_ms: float, due_offset: int, max_count: int) -> Cursors:
        """Choose the messages to release, oldest timestamp first.

        Parameters
        ----------
        watermark_ms : float
            Messages with a lower timestamp are due.
        due_offset : int
            Envelopes before this offset are due, with all messages that are not newer.
        max_count : int
            The most messages to choose. All those with equal timestamps go together.
        """
        buffered = [item for queue in self._queues.values() for item in queue]
        if not buffered:
            return {}
        limit_ms = math.inf if self.byte_count > MAX_BUFFER_BYTES else watermark_ms - 1
        expiry_time_s = time.monotonic() - MAX_HOLD_S
        for item in buffered:
            if item.offset < due_offset or item.received_time_s < expiry_time_s:
                limit_ms = max(limit_ms, int(item.release_times_ms[-1]))
        if self.message_count > max_count:
            times_ms = np.concatenate(
                [item.release_times_ms[item.released_count :] for item in buffered]
            )
            limit_ms = min(limit_ms, int(np.partition(times_ms, max_count - 1)[max_count - 1]))
        cursors = {}
        for item in buffered:
            stop = int(item.release_times_ms.searchsorted(limit_ms, "right"))
            if stop > item.released_count:
                cursors[item.envelope.partition] = item.offset, stop
        return cursors

    def contains_cursors(self, cursors: Cursors) -> bool:
        """Return whether every envelope that `cursors` name has been added."""
        return all(
            source in self._queues and self._queues[source][-1].offset >= offset
            for source, (offset, _) in cursors.items()
        )

    def release_messages(self, cursors: Cursors) -> ReleasedMessages:
        """Remove and return the messages up to `cursors`."""
        released = ReleasedMessages([], {})
        for source, (last_offset, last_count) in sorted(cursors.items()):
            queue = self._queues[source]
            while queue and (item := queue[0]).offset <= last_offset:
                size = len(item.release_times_ms)
                stop = last_count if item.offset == last_offset else size
                _append_messages(released, item.envelope, item.released_count, stop)
                item.released_count = stop
                if stop < size:
                    break
                self.byte_count -= queue.popleft().byte_count
            if not queue:
                del self._queues[source]
        self._cursors |= cursors
        self.message_count -= len(released.messages)
        return released

    def _add_envelope(self, source: int, fragments: list[Message]) -> None:
        offset = fragments[0].offset
        cursor_offset, cursor_count = self._cursors.get(source, (-1, 0))
        if offset < cursor_offset:
            return
        payload = b"".join(fragment.value or b"" for fragment in fragments)
        envelope = msgspec.msgpack.decode(payload, type=_Envelope)
        size = len(envelope.offsets)
        released_count = cursor_count if offset == cursor_offset else 0
        if released_count == size:
            return
        times_ms = np.array(envelope.timestamps, np.int64)
        if queue := self._queues[source]:
            times_ms[0] = max(times_ms[0], queue[-1].release_times_ms[-1])
        np.maximum.accumulate(times_ms, out=times_ms)
        byte_count = len(payload) + size * _MESSAGE_OVERHEAD_BYTES
        queue.append(
            _BufferedEnvelope(
                envelope, offset, times_ms, released_count, byte_count, time.monotonic()
            )
        )
        self.message_count += size - released_count
        self.byte_count += byte_count


def _append_messages(
    released: ReleasedMessages, envelope: _Envelope, start: int, stop: int
) -> None:
    for index, series in envelope.series_subsets.items():
        if start <= index < stop:
            released.series_subsets[len(released.messages) + index - start] = series
    columns = envelope.offsets, envelope.timestamps, envelope.keys, envelope.values
    released.messages.extend(
        map(
            StoredMessage,
            repeat(envelope.topic),
            repeat(envelope.partition),
            *(column[start:stop] for column in columns),
        )
    )


def decode_released_messages(
    released: ReleasedMessages, decode_messages: Decoder
) -> tuple[Records, list[Rejection]]:
    """Decode `released` into this owner's records, in send order, and its rejections."""
    skip_counts = dict(SKIPPED_INPUT.counts)
    records, rejections = decode_messages(released.messages)
    SKIPPED_INPUT.counts.update(skip_counts)  # The forwarding partition has counted them.
    sources = np.array([message.partition for message in released.messages], np.int64)
    rows = _sort_by_send_order(records, sources[records.message_index])
    if released.series_subsets:
        is_local, silent_indices = _apply_series_subsets(records, released.series_subsets)
        rows = rows[is_local[rows]]
        rejections = [item for item in rejections if item.message_index not in silent_indices]
    return records.select_rows(rows), rejections


def _sort_by_send_order(records: Records, sources: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the row order that merges the input partitions in `sources` by timestamp.

    A series that came through one input partition keeps its offset order. For any other, Kafka
    records no order within a millisecond, so the records' own times decide.
    """
    segments = np.split(records.arrival, np.flatnonzero(np.diff(sources)) + 1)
    rows = np.concatenate(list(map(np.maximum.accumulate, segments))).argsort(kind="stable")
    if len(segments) == 1:
        return rows
    first_rows = np.fromiter(map({}.setdefault, records.series, count()), np.intp, len(rows))
    has_several_sources = np.zeros(len(rows), np.bool_)
    has_several_sources[first_rows[sources != sources[first_rows]]] = True
    positions = np.flatnonzero(has_several_sources[first_rows[rows]])
    mixed_rows = rows[positions]
    has_value = ~np.isnan(records.value)
    for row, classification in (records.classifications or {}).items():
        has_value[row] = getattr(classification, "label", None) is not None
    # A forecast for a later step goes first, so that it sees no value from after it was made.
    is_next_step = has_value | (records.horizon == 1)
    sort_keys = has_value, records.time, is_next_step, records.arrival
    rows[positions] = mixed_rows[np.lexsort([key[mixed_rows] for key in sort_keys])]
    return rows


def _apply_series_subsets(
    records: Records, series_subsets: Mapping[int, list[str]]
) -> tuple[NDArray[np.bool_], set[int]]:
    """Return which rows are this owner's, and the messages whose rejection another reports.

    The owner of a message's first record reports its rejection.
    """
    is_local = np.ones(len(records.series), np.bool_)
    silent_indices = set()
    for index, series in series_subsets.items():
        start, stop = records.message_index.searchsorted([index, index + 1])
        local_series = set(series)
        is_local[start:stop] = [name in local_series for name in records.series[start:stop]]
        if start < stop and not is_local[start]:
            silent_indices.add(index)
    return is_local, silent_indices
