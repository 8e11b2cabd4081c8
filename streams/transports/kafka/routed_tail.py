"""The journal entries that record routing decisions, and their replay.

A replay repeats the recorded decisions, because owners and watermarks have changed since.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from itertools import compress

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...feeds.decoder import Decoder
from ...runtime.journal import JournalEntry
from ...runtime.recovery import TailDecoder
from ...schema.events import ControlEvent
from ...schema.messages import Message
from ...schema.records import Records
from .forwarding import BufferPosition, Cursors, ReorderBuffer, decode_released_messages

_FORWARDED_KIND = "forwarded"
_RELEASED_KIND = "released"
_VERSION_1_MASK_KIND = "strays"
"""Marked the decoded records that were rejected because another partition owned their series."""


def create_forwarded_entry(first_offset: int, is_forwarded: NDArray[np.bool_]) -> JournalEntry:
    """Record which of the input messages from `first_offset` on did not reach the engine."""
    return JournalEntry(first_offset, _FORWARDED_KIND, np.packbits(is_forwarded).tobytes())


def create_released_entry(next_offset: int, cursors: Cursors) -> JournalEntry:
    """Record that messages up to `cursors` were processed before the input at `next_offset`."""
    return JournalEntry(next_offset, _RELEASED_KIND, msgspec.msgpack.encode(cursors))


class RoutedTailDecoder(TailDecoder):
    """Decodes the tail of a Kafka partition into the records that its engine was given.

    Parameters
    ----------
    decode_messages : Decoder
        Decodes under the checkpoint's settings.
    position : BufferPosition
        Of the reorder buffer at the checkpoint.
    fragments : async iterator of sequences of Message
        The partition of `forwarded`, from `position.offset` on. It is read only as needed.
    is_foreign_series : callable
        Whether another partition owns a series.
    """

    def __init__(
        self,
        decode_messages: Decoder,
        position: BufferPosition,
        fragments: AsyncIterator[Sequence[Message]],
        is_foreign_series: Callable[[str], bool],
    ) -> None:
        super().__init__(decode_messages)
        self._buffer = ReorderBuffer(position)
        self._fragments = fragments
        self._is_foreign_series = is_foreign_series
        self._mask_offset: int | None = None
        self._remaining_mask: list[int] = []
        self._should_check_owners = False

    def decode_input(self, messages: Sequence[Message]) -> Records:
        """Return the records of those `messages` that were not forwarded."""
        if self._mask_offset not in (None, messages[0].offset):
            self._remaining_mask = []  # Its first message was lost in an accepted gap.
        self._mask_offset = None
        if mask := self._remaining_mask[: len(messages)]:
            del self._remaining_mask[: len(messages)]
            messages = [*compress(messages, [not bit for bit in mask]), *messages[len(mask) :]]
        records = super().decode_input(messages)
        if self._should_check_owners:
            is_local = [not self._is_foreign_series(series) for series in records.series]
            return records.select_rows(np.flatnonzero(is_local))
        return records

    async def decode_entry(self, entry: JournalEntry) -> ControlEvent | Records | None:
        """Return what `entry` gave the engine, or None if it only affects later input."""
        if entry.kind == _FORWARDED_KIND:
            self._mask_offset = entry.offset
            self._remaining_mask = np.unpackbits(np.frombuffer(entry.payload, np.uint8)).tolist()
        elif entry.kind == _VERSION_1_MASK_KIND:
            # The mask counts records, and a message may now decode into more or fewer of them.
            self._should_check_owners = True
        elif entry.kind == _RELEASED_KIND:
            return await self._release_records(msgspec.msgpack.decode(entry.payload, type=Cursors))
        else:
            return await super().decode_entry(entry)
        return None

    async def _release_records(self, cursors: Cursors) -> Records:
        while not self._buffer.contains_cursors(cursors):
            if (fragments := await anext(self._fragments, None)) is None:
                break  # The envelopes were lost in an accepted gap.
            if fragments:
                self._buffer.add_fragments(fragments, fragments[-1].offset + 1)
        released = self._buffer.release_messages(cursors)
        return decode_released_messages(released, self.decode_messages)[0]
