"""The embedded service's output, stored with each commit and bounded by age and size.

Messages of all outputs share one sequence of offsets. A row holds consecutive messages of one
output, compressed together, and is keyed by `stop`, the offset after its last message. Each output
has its own size limit, so a flood of intervals cannot evict alerts.

`output_metadata` holds the log's random id, the offset up to which each output has been deleted,
and each consumer's acknowledged offset. Methods that take a connection run in the database thread.
"""

import asyncio
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from compression import zstd
from contextlib import closing
from sqlite3 import Connection
from typing import NamedTuple

import msgspec
import numpy as np

from ...codecs.packed_bytes import PackedBytes
from ...runtime.outputs import OLDEST_POSITION, OutputChunk, OutputMarker, OutputReader
from ...runtime.transport import BatchResult
from ...schema.messages import OUTPUT_NAMES, MessageBatch
from .database import Database

RETENTION_S = 7 * 86_400
MAX_ROW_MESSAGES = 20_000
"""Derived: the most intervals in one batch, so that only a reissue is split."""
MAX_READ_BYTES = 256 * 1024
"""One read stops after this many stored bytes, so that it delays a commit by little."""

_COMPRESSION_LEVEL = 1
"""Tuned on the output of random walks: half the size of LZ4, for a quarter more CPU time."""
_ROW_OVERHEAD_BYTES = 40
_POSITION_PATTERN = re.compile(r"([0-9a-f]{8}-)([0-9]{1,18})")


class _Page(NamedTuple):
    chunks: list[OutputChunk]
    next_offset: int
    deleted_offset: int
    """The highest offset up to which one of the requested outputs has been deleted."""


class OutputLog:
    """Appends output inside the commit's transaction, and serves it to streams and consumers.

    Parameters
    ----------
    database : Database
        It must be open before `load_metadata` is called.
    max_bytes : int
        The limit on the stored size of each output.
    """

    def __init__(self, database: Database, max_bytes: int) -> None:
        self._database = database
        self._max_bytes = max_bytes
        self._metadata: dict[str, int] = {}
        self._stored_bytes = Counter[str]()
        self._oldest_stops = Counter[str]()
        """By output, a lower bound on the `stop` of its oldest row."""
        self._readers: dict[str, _LogReader] = {}
        """By metadata key."""
        self._stream_events: set[asyncio.Event] = set()

    def load_metadata(self, connection: Connection) -> None:
        """Read the metadata and sizes, at startup and after a rollback. Give a new log its id."""
        self._metadata = dict(connection.execute("SELECT key, value FROM output_metadata"))
        self._stored_bytes.clear()
        self._oldest_stops.clear()
        if "id" not in self._metadata:
            self._set_metadata(connection, "id", secrets.randbits(32))
        self._position_prefix = f"{self._metadata['id']:08x}-"
        for name, size in connection.execute("SELECT name, length(packed) FROM output"):
            self._stored_bytes[name] += size + _ROW_OVERHEAD_BYTES
        self._startup_offset = self._get_end_offset(connection)

    def append_results(self, connection: Connection, results: Iterable[BatchResult]) -> None:
        """Store the outputs of `results` and the consumers' offsets, and delete expired rows."""
        previous_end_offset = stop = self._get_end_offset(connection)
        now_s = int(time.time())
        for result in results:
            for name, messages in result.outputs.items():
                for message_count, packed in _encode_rows(messages):
                    stop += message_count
                    row = stop, name, message_count, now_s, packed
                    connection.execute("INSERT INTO output VALUES (?, ?, ?, ?, ?)", row)
                    self._stored_bytes[name] += len(packed) + _ROW_OVERHEAD_BYTES
        for name in +self._stored_bytes:
            self._delete_old_rows(connection, name, previous_end_offset, now_s - RETENTION_S)
        self.save_consumer_offsets(connection)

    def save_consumer_offsets(self, connection: Connection) -> None:
        """Store each open reader's `acknowledged_offset`."""
        for key, reader in list(self._readers.items()):
            self._set_metadata(connection, key, reader.acknowledged_offset)

    def notify_readers(self) -> None:
        """Wake every stream and consumer, after a commit."""
        for event in (*self._stream_events, *(r.has_output for r in self._readers.values())):
            event.set()

    async def open_reader(self, consumer_name: str, output_names: Collection[str]) -> OutputReader:
        """Return a reader at the stored offset of `consumer_name`, or else at this run's start."""
        key = f"consumer {consumer_name}"
        offset = self._metadata.get(key, self._startup_offset)
        self._readers[key] = _LogReader(self, output_names, offset)
        await self._database.run_transaction(self.save_consumer_offsets)
        return self._readers[key]

    async def stream_outputs(
        self, output_names: Collection[str], position: str | None
    ) -> AsyncGenerator[OutputChunk | OutputMarker]:
        """Implement `Transport.stream_outputs`. An unknown `position` starts at the oldest row."""
        end_offset = await self._database.run_transaction(self._get_end_offset)
        offset = end_offset if position is None else self._parse_position(position, end_offset)
        reported_offset = 0
        if offset is None:
            offset = 0
            reported_offset = self._get_deleted_offset(output_names)
            yield OutputMarker(f"{self._position_prefix}0", is_gap=position != OLDEST_POSITION)
        else:
            yield OutputMarker(f"{self._position_prefix}{offset}")
        has_output = asyncio.Event()
        self._stream_events.add(has_output)
        try:
            while True:
                has_output.clear()
                page = await self.read_page(output_names, offset)
                if page.deleted_offset > max(offset, reported_offset):
                    reported_offset = page.deleted_offset
                    yield OutputMarker(f"{self._position_prefix}{offset}", is_gap=True)
                for chunk in page.chunks:
                    yield chunk
                offset = page.next_offset
                if not page.chunks:
                    await has_output.wait()
        finally:
            self._stream_events.remove(has_output)

    async def read_page(self, output_names: Collection[str], offset: int) -> _Page:
        """Return about `MAX_READ_BYTES` of the messages of `output_names` from `offset` on."""
        placeholders = ", ".join("?" * len(output_names))
        query = (
            f"SELECT stop, name, packed FROM output WHERE stop > ? AND name IN ({placeholders}) "
            "ORDER BY stop"
        )

        def read_rows(connection: Connection) -> _Page:
            chunks, byte_count = [], 0
            deleted_offset = self._get_deleted_offset(output_names)
            with closing(connection.execute(query, (offset, *output_names))) as rows:
                for stop, name, packed in rows:
                    messages = _decode_row(packed, max_message_count=stop - offset)
                    next_offsets = range(stop - len(messages.values) + 1, stop + 1)
                    chunks.append(OutputChunk(name, messages, next_offsets, self._position_prefix))
                    byte_count += len(packed)
                    if byte_count >= MAX_READ_BYTES:
                        return _Page(chunks, stop, deleted_offset)
            return _Page(chunks, self._get_end_offset(connection), deleted_offset)

        return await self._database.run_transaction(read_rows)

    def _delete_old_rows(
        self, connection: Connection, name: str, max_stop: int, min_time_s: int
    ) -> None:
        """Delete rows of output `name`, up to `max_stop`, until its size and age are in bounds.

        Age alone deletes nothing that an open reader has not acknowledged, so neither a long
        shutdown nor a clock step loses undelivered output.
        """
        readers = [reader for reader in list(self._readers.values()) if name in reader.output_names]
        delivered_offset = min((reader.acknowledged_offset for reader in readers), default=max_stop)
        query = (
            "SELECT stop, message_count, time_s, length(packed) FROM output "
            "WHERE stop >= ? AND name = ? ORDER BY stop LIMIT 1"
        )
        while self._stored_bytes[name]:
            row = connection.execute(query, (self._oldest_stops[name], name)).fetchone()
            stop, message_count, time_s, size = row
            self._oldest_stops[name] = stop
            is_expired = time_s < min_time_s and stop <= delivered_offset
            if stop > max_stop or not (is_expired or self._stored_bytes[name] > self._max_bytes):
                return
            connection.execute("DELETE FROM output WHERE stop = ?", (stop,))
            self._set_metadata(connection, f"deleted {name}", stop)
            self._stored_bytes[name] -= size + _ROW_OVERHEAD_BYTES
            for reader in readers:
                reader.dropped_count += min(max(stop - reader.next_offset, 0), message_count)

    def _parse_position(self, position: str, end_offset: int) -> int | None:
        """Return the offset of `position`, or None if this log did not issue it."""
        match = _POSITION_PATTERN.fullmatch(position)
        if match and match[1] == self._position_prefix and int(match[2]) <= end_offset:
            return int(match[2])
        return None

    def _get_end_offset(self, connection: Connection) -> int:
        [last_stop] = connection.execute("SELECT coalesce(max(stop), 0) FROM output").fetchone()
        return max(last_stop, self._get_deleted_offset(OUTPUT_NAMES))

    def _get_deleted_offset(self, output_names: Collection[str]) -> int:
        return max(self._metadata.get(f"deleted {name}", 0) for name in output_names)

    def _set_metadata(self, connection: Connection, key: str, value: int) -> None:
        if self._metadata.get(key) != value:
            connection.execute("REPLACE INTO output_metadata VALUES (?, ?)", (key, value))
            self._metadata[key] = value


class _LogReader(OutputReader):
    def __init__(self, log: OutputLog, output_names: Collection[str], offset: int) -> None:
        super().__init__(output_names, offset)
        self.next_offset = offset
        self._log = log

    async def _fetch_chunks(self) -> list[OutputChunk]:
        page = await self._log.read_page(self.output_names, self.next_offset)
        self.next_offset = page.next_offset
        return page.chunks


def _encode_rows(messages: MessageBatch) -> Iterator[tuple[int, bytes]]:
    """Yield the message count and the compressed content of each row that `messages` fill."""
    if not messages.keys:
        return
    values = PackedBytes.from_items(messages.values)
    for start in range(0, len(values), MAX_ROW_MESSAGES):
        keys = messages.keys[start : start + MAX_ROW_MESSAGES]
        offsets = values.offsets[start : start + MAX_ROW_MESSAGES + 1]
        lengths = np.diff(offsets).astype("<i4")
        text = values.byte_buffer[offsets[0] : offsets[-1]]
        content = msgspec.msgpack.encode((keys, lengths.data, text.data))
        yield len(keys), zstd.compress(content, _COMPRESSION_LEVEL)


def _decode_row(packed: bytes, max_message_count: int) -> MessageBatch:
    """Return the last `max_message_count` messages of a row, or all if it has fewer."""
    keys, lengths, text = msgspec.msgpack.decode(zstd.decompress(packed))
    offsets = np.append(0, np.frombuffer(lengths, "<i4")).cumsum()
    start = max(len(keys) - max_message_count, 0)
    return MessageBatch(keys[start:], PackedBytes(np.frombuffer(text, np.uint8), offsets[start:]))
