"""Committed output, as event streams, the MQTT publisher and Alertmanager notifiers read it."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..schema.messages import MessageBatch

OLDEST_POSITION = "oldest"
"""The stream position before all retained output."""
MAX_BUFFERED_MESSAGES = 200_000
"""The capacity of a `MemoryOutputReader`."""


class OutputChunk(NamedTuple):
    """Consecutive messages of one output."""

    output_name: str
    messages: MessageBatch
    next_offsets: Sequence[int]
    """Per message, the offset from which reading continues after it."""
    position_prefix: str = ""
    """Followed by a message's next offset, it is the stream position after that message."""


class OutputMarker(NamedTuple):
    """A stream position, at the start of a stream or after a gap."""

    position: str
    is_gap: bool = False
    """Whether output before `position` was skipped, because it is no longer retained."""


class OutputReader(ABC):
    """One consumer's cursor over this worker's committed output.

    Parameters
    ----------
    output_names : collection of str
        The outputs to read.
    offset : int
        The offset of the first message to read.
    """

    def __init__(self, output_names: Collection[str], offset: int) -> None:
        self.output_names = output_names
        self.acknowledged_offset = offset
        """The consumer sets it once all before it is delivered. A restart continues from here."""
        self.dropped_count = 0
        """Messages that were discarded unread. The consumer may reset it."""
        self.has_output = asyncio.Event()
        """Set while there may be unread output."""
        self.has_output.set()

    async def read_chunks(self) -> list[OutputChunk]:
        """Return a bounded number of unread chunks, or an empty list if there are none."""
        if not self.has_output.is_set():
            return []
        self.has_output.clear()
        if chunks := await self._fetch_chunks():
            self.has_output.set()
        return chunks

    @abstractmethod
    async def _fetch_chunks(self) -> list[OutputChunk]:
        """Return the next chunks, and advance past them."""


class MemoryOutputReader(OutputReader):
    """Buffers up to `MAX_BUFFERED_MESSAGES` of `output_names`, and then drops the oldest."""

    def __init__(self, output_names: Collection[str]) -> None:
        super().__init__(output_names, 0)
        self._chunks: deque[OutputChunk] = deque()
        self._end_offset = 0

    def add_outputs(self, outputs: Mapping[str, MessageBatch]) -> None:
        """Append the `outputs` of one committed batch."""
        for name in self.output_names:
            if message_count := len(outputs[name].values):
                next_offsets = range(self._end_offset + 1, self._end_offset + message_count + 1)
                self._chunks.append(OutputChunk(name, outputs[name], next_offsets))
                self._end_offset += message_count
                self.has_output.set()
        max_dropped_offset = self._end_offset - MAX_BUFFERED_MESSAGES
        while self._chunks and self._chunks[0].next_offsets[-1] <= max_dropped_offset:
            self.dropped_count += len(self._chunks.popleft().next_offsets)

    async def _fetch_chunks(self) -> list[OutputChunk]:
        return [self._chunks.popleft()] if self._chunks else []
