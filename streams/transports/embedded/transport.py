"""The transport of a service without a broker: one partition, stored in a directory.

SQLite holds the commit record, the input and events since the last checkpoint, and the recent
output. The checkpoint is a separate file.
"""

import asyncio
import logging
import tempfile
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated, override

import msgspec
from pydantic import Field

from ...checkpoint.settings import ProcessingSettings
from ...runtime.outputs import OutputChunk, OutputMarker, OutputReader
from ...runtime.partition import DurabilitySettings
from ...runtime.transport import POLL_TIMEOUT_S, Batch, BatchResult, Transport, check_payload_size
from ...schema.events import ControlEvent
from ...schema.messages import Message, MessageBatch
from ...settings import Settings
from .partition import EmbeddedPartition, build_stored_messages

TEMPORARY_DATA = "temporary"
MAX_BACKLOG_MESSAGES = 100_000
MAX_BACKLOG_BYTES = 64 * 2**20
COMMIT_RETRY_INTERVAL_S = 1

log = logging.getLogger(__name__)


class EmbeddedSettings(Settings):
    """Where a service without a broker stores its state and its output."""

    data: str = "driftband-data"
    """The directory that holds the state when there is no broker; `temporary` keeps nothing."""
    output_log_mb: Annotated[float, Field(gt=0, le=10**6)] = 128
    """Megabytes of each output that are kept in --data, compressed, for slow or absent readers."""


class EmbeddedTransport(Transport):
    """Stores submitted readings in the data directory, and serves them to one engine.

    Parameters
    ----------
    settings : EmbeddedSettings
        The data directory and the size of its output log.
    processing, durability
        As for `Partition`.
    """

    def __init__(
        self,
        settings: EmbeddedSettings,
        processing: ProcessingSettings,
        durability: DurabilitySettings,
    ) -> None:
        super().__init__()
        self._settings = settings
        self._processing = processing
        self._durability = durability
        self._backlog: deque[Message] = deque()
        """Stored, and not yet polled."""
        self._backlog_bytes = 0
        self._backlog_changed = asyncio.Condition()
        self._unwritten_batches: list[MessageBatch] = []
        """Submitted, and waiting for `_write_task`."""
        self._write_lock = asyncio.Lock()
        self._failed_write_bytes = 0
        self._uncommitted_results: list[BatchResult] = []

    async def __aenter__(self) -> EmbeddedTransport:
        async with AsyncExitStack() as stack:
            directory = self._settings.data
            if directory == TEMPORARY_DATA:
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="driftband-"))
            max_output_bytes = int(self._settings.output_log_mb * 10**6)
            self._partition = partition = EmbeddedPartition(
                Path(directory), self._processing, self._durability, max_output_bytes
            )
            stack.push_async_callback(partition.database.close)
            await partition.open()
            await partition.restore_state()
            _, self._end_offset = await partition.get_input_range()
            async for messages in partition.read_input(partition.next_offset, self._end_offset):
                self._extend_backlog(messages)
            self.engines[0] = partition.engine
            self.checkpoint_times_s[0] = partition.commit_record.checkpoint_time_s
            self.is_ready = True
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, exception_type: object, *_: object) -> None:
        self.is_ready = False
        partition = self._partition
        async with self._exit_stack:
            if not exception_type and self._settings.data != TEMPORARY_DATA:
                await partition.database.run_transaction(partition.output_log.save_consumer_offsets)
                if partition.has_unsaved_input:
                    await partition.create_checkpoint()

    @override
    async def poll_batches(self, max_message_count: int, /) -> list[Batch]:
        if self._uncommitted_results:
            await asyncio.sleep(COMMIT_RETRY_INTERVAL_S)
            committed = await self.publish(self._uncommitted_results)
            return [result.batch._replace(committed_result=result) for result in committed]
        partition, backlog = self._partition, self._backlog
        if "storage" in self.failures:  # A service that is not ready may be sent no more input.
            with suppress(OSError):
                byte_count = self._failed_write_bytes
                await self._track_write(partition.probe_free_space(byte_count), byte_count)
        elif partition.is_checkpoint_due:
            await partition.create_checkpoint()
            self.checkpoint_times_s[0] = partition.commit_record.checkpoint_time_s
        async with self._backlog_changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_TIMEOUT_S):
                    await self._backlog_changed.wait_for(
                        lambda: backlog or partition.pending_events
                    )
            messages = [backlog.popleft() for _ in range(min(max_message_count, len(backlog)))]
            self._backlog_bytes -= _count_bytes(messages)
            self._backlog_changed.notify_all()
        self.lag[0] = len(backlog)
        batches = []
        if messages:
            decoded = partition.decode_messages(messages)
            batches.append(Batch(0, partition.engine, messages, decoded=decoded))
        next_offset = partition.next_offset + len(messages)
        return partition.create_batches(batches, next_offset, is_caught_up=not backlog)

    async def publish(self, results: list[BatchResult], /) -> list[BatchResult]:
        """Commit `results`. If the disk fails, each poll tries again before it takes input."""
        try:
            await self._partition.commit_results(results)
        except OSError as error:
            if "commit" not in self.failures:
                log.warning("Cannot commit results; trying again: %s", error)
            self.failures["commit"] = str(error)
            self._uncommitted_results = results
            return []
        self.failures.pop("commit", None)
        self._uncommitted_results = []
        return results

    @override
    async def submit_readings(self, readings: MessageBatch) -> None:
        async with self._backlog_changed:
            await self._backlog_changed.wait_for(self._has_backlog_capacity)
        if readings.values:
            if not self._unwritten_batches:
                self._write_task = asyncio.create_task(self._write_input())
            self._unwritten_batches.append(readings)
            await asyncio.shield(self._write_task)

    @override
    async def is_drained(self) -> bool:
        return not (self._backlog or self._partition.pending_events or self._uncommitted_results)

    @override
    def enqueue_event(self, event: ControlEvent, partition: int | None = None, /) -> None:
        check_payload_size(event.payload)
        self._partition.pending_events.append(event)

    @override
    async def put_value(self, key: str, value: bytes | None) -> None:
        check_payload_size(value)
        if value is None:
            self.shared_store.pop(key, None)
        else:
            self.shared_store[key] = value

    @override
    def stream_outputs(
        self, output_names: Collection[str], position: str | None
    ) -> AsyncGenerator[OutputChunk | OutputMarker]:
        return self._partition.output_log.stream_outputs(output_names, position)

    @override
    async def open_output_reader(
        self, consumer_name: str, output_names: Collection[str]
    ) -> OutputReader:
        return await self._partition.output_log.open_reader(consumer_name, output_names)

    async def _write_input(self) -> None:
        """Store, in one transaction, all that was submitted during the previous write."""
        async with self._write_lock:
            batches, self._unwritten_batches = self._unwritten_batches, []
            keys = [key for batch in batches for key in batch.keys]
            values = [value for batch in batches for value in batch.values]
            stop = self._end_offset + len(values)
            timestamp_ms = time.time_ns() // 10**6
            packed = msgspec.msgpack.encode((keys, values))
            write = self._partition.append_input(stop, timestamp_ms, packed)
            await self._track_write(write, len(packed))
            self._end_offset = stop
            self._extend_backlog(build_stored_messages(stop, timestamp_ms, keys, values))
            async with self._backlog_changed:
                self._backlog_changed.notify_all()

    async def _track_write(self, write: Awaitable[None], byte_count: int) -> None:
        """Await a `write` of `byte_count` bytes, and record in `failures` whether it succeeded."""
        try:
            await write
            self.failures.pop("storage", None)
        except OSError as error:
            self.failures["storage"] = str(error)
            self._failed_write_bytes = byte_count
            raise

    def _has_backlog_capacity(self) -> bool:
        return len(self._backlog) < MAX_BACKLOG_MESSAGES and self._backlog_bytes < MAX_BACKLOG_BYTES

    def _extend_backlog(self, messages: Sequence[Message]) -> None:
        self._backlog += messages
        self._backlog_bytes += _count_bytes(messages)
        self.lag[0] = len(self._backlog)


def _count_bytes(messages: Sequence[Message]) -> int:
    return sum([len(message.value or b"") for message in messages])
