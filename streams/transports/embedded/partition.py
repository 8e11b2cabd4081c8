"""The embedded partition: a SQLite journal and checkpoint files in one directory."""

import asyncio
import logging
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing
from itertools import count, repeat
from pathlib import Path
from typing import Any, override

import msgspec

from ...checkpoint.format import Snapshot, decode_chunks, read_checksum, read_chunks, write_chunks
from ...checkpoint.settings import ProcessingSettings
from ...runtime.journal import CommitRecord, JournalEntry
from ...runtime.partition import DurabilitySettings, Partition
from ...runtime.transport import BatchResult
from ...schema.errors import CheckpointError
from ...schema.messages import Message, StoredMessage
from .database import Database
from .output_log import OutputLog

JOURNAL_FILE_NAME = "journal.sqlite"
_SOURCE_NAME = "readings"
_INITIALIZING = 1
"""SQLite's `user_version` until the first commit record, which follows the first checkpoint."""

log = logging.getLogger(__name__)


class EmbeddedPartition(Partition):
    """The only partition of a service without a broker. It also stores the input and output.

    Parameters
    ----------
    directory : Path
        The data directory, which `open` creates if needed.
    processing, durability
        As for `Partition`.
    max_output_bytes : int
        The limit on the stored size of each output.
    """

    def __init__(
        self,
        directory: Path,
        processing: ProcessingSettings,
        durability: DurabilitySettings,
        max_output_bytes: int,
    ) -> None:
        super().__init__(0, _SOURCE_NAME, processing, durability)
        self._directory = directory
        self.database = Database(directory / JOURNAL_FILE_NAME, self.description)
        self.output_log = OutputLog(self.database, max_output_bytes)

    @property
    @override
    def description(self) -> str:
        return f"--data {self._directory}"

    async def open(self) -> None:
        """Lock the data directory. Close `database` afterwards, even if this raises."""
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if not (self.database.path.exists() and self.database.path.stat().st_size):
            self._reject_orphaned_checkpoint()
        await self.database.open()
        await self.database.run_transaction(self.output_log.load_metadata)

    async def append_input(self, stop: int, timestamp_ms: int, packed: bytes) -> None:
        """Store `packed` keys and values, as the messages that end before offset `stop`."""
        await self.database.execute(
            "INSERT INTO input VALUES (?, ?, ?)", stop, timestamp_ms, packed
        )

    async def probe_free_space(self, byte_count: int) -> None:
        """Raise `OSError` unless `byte_count` bytes can be added to the journal."""

        def write_and_delete(connection: sqlite3.Connection) -> None:
            connection.execute("INSERT INTO input VALUES (-1, 0, zeroblob(?))", (byte_count,))
            connection.execute("DELETE FROM input WHERE stop = -1")

        await self.database.run_transaction(write_and_delete)

    @override
    async def create_checkpoint(self, buffer_index: int | None = None, /) -> None:
        await super().create_checkpoint(buffer_index)
        self._get_checkpoint_path(1 - self.commit_record.checkpoint_buffer).unlink(missing_ok=True)

    @override
    async def get_input_range(self) -> tuple[int, int]:
        [(end_offset,)] = await self.database.execute("SELECT coalesce(max(stop), 0) FROM input")
        return 0, end_offset

    @override
    async def read_input(self, start: int, stop: int, /) -> AsyncIterator[Sequence[Message]]:
        query = "SELECT * FROM input WHERE stop > ? ORDER BY stop LIMIT 16"
        while start < stop:
            messages = []
            for row_stop, timestamp_ms, packed in await self.database.execute(query, start):
                keys, values = msgspec.msgpack.decode(packed)
                messages += build_stored_messages(row_stop, timestamp_ms, keys, values)
            first_offset = messages[0].offset
            yield messages[start - first_offset : stop - first_offset]
            start = first_offset + len(messages)

    async def _read_commit_record(self) -> CommitRecord | None:
        if rows := await self.database.execute("SELECT json FROM head"):
            return CommitRecord.from_json(rows[0][0])
        if await self.database.execute("PRAGMA user_version") != [(_INITIALIZING,)]:
            self._reject_orphaned_checkpoint()
            await self.database.execute(f"PRAGMA user_version = {_INITIALIZING}")
        return None

    def _reject_orphaned_checkpoint(self) -> None:
        """Without a commit record, a first start would overwrite an existing checkpoint."""
        for path in filter(Path.exists, map(self._get_checkpoint_path, (0, 1))):
            raise CheckpointError(
                f"{JOURNAL_FILE_NAME} is missing or empty, but {path} exists. "
                "Nothing was modified. Restore the journal from a backup, or give a new --data "
                f"with --load-state {path}."
            )

    async def _retain_checkpoint(self, record: CommitRecord, /) -> None:
        """Copy the checkpoint and journal to a subdirectory, itself a valid --data directory."""
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(record.checkpoint_time_s))
        backup_directory = self._directory / f"before-upgrade-{timestamp}"

        def copy_files(connection: sqlite3.Connection) -> None:
            backup_directory.mkdir(0o700, exist_ok=True)
            shutil.copy(self._get_checkpoint_path(record.checkpoint_buffer), backup_directory)
            with closing(sqlite3.connect(backup_directory / JOURNAL_FILE_NAME)) as backup:
                connection.backup(backup)

        await self.database.run_transaction(copy_files)
        log.info(
            "Migrating the state. %s keeps it as it was, until you delete it.", backup_directory
        )

    async def _read_checkpoint(
        self, record: CommitRecord, /
    ) -> tuple[Snapshot, list[JournalEntry]]:
        rows = await self.database.execute("SELECT * FROM facts ORDER BY rowid")
        path = self._get_checkpoint_path(record.checkpoint_buffer)
        if not path.exists():
            raise CheckpointError(
                f"the journal names the checkpoint {path}, which is missing. Nothing was modified. "
                "Restore the directory from a backup, or give a new --data."
            )
        snapshot = decode_chunks(read_chunks(path))
        if record.location not in ((), (read_checksum(path),)):  # Format 1 stores no checksum.
            raise CheckpointError(f"{path} and {JOURNAL_FILE_NAME} were not written together")
        return snapshot, [JournalEntry(*row) for row in rows]

    async def _write_checkpoint(
        self, buffer_index: int, chunks: Iterator[bytes], /
    ) -> tuple[int, ...]:
        path = self._get_checkpoint_path(buffer_index)
        return (await asyncio.to_thread(write_chunks, path, chunks),)

    async def _store_commit(
        self, record: CommitRecord, entries: list[JournalEntry], results: Sequence[BatchResult], /
    ) -> None:
        def write_commit(connection: sqlite3.Connection) -> None:
            self.output_log.append_results(connection, results)
            connection.executemany("INSERT INTO facts VALUES (?, ?, ?)", entries)
            connection.execute("REPLACE INTO head VALUES (0, ?)", (msgspec.json.encode(record),))
            if not record.has_tail:
                connection.execute("PRAGMA user_version = 0")
                connection.execute("DELETE FROM facts")
                # The last row is kept, because it holds the end offset of the input.
                connection.execute("DELETE FROM input WHERE stop < ?", (record.checkpoint_offset,))

        try:
            await self.database.run_transaction(write_commit)
        except OSError:
            await self.database.run_transaction(self.output_log.load_metadata)
            raise
        self.output_log.notify_readers()

    def _get_checkpoint_path(self, buffer_index: int) -> Path:
        return self._directory / f"checkpoint-{buffer_index}"


def build_stored_messages(
    stop: int, timestamp_ms: int, keys: Sequence[Any], values: Sequence[Any]
) -> list[StoredMessage]:
    """Return a message per key and value, with consecutive offsets that end before `stop`."""
    offsets = count(stop - len(values))
    columns = repeat(_SOURCE_NAME), repeat(0), offsets, repeat(timestamp_ms), keys, values
    return list(map(StoredMessage, *columns, strict=False))
