"""The processing cycle: poll the transport, calibrate the batches, publish the results.

A cycle is published before the next is polled, so an engine is never more than one cycle ahead of
what has been committed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection

from ..codecs.result_encoder import encode_results
from ..engine import Engine
from ..schema.events import ControlEvent
from .batch_sizer import BatchSizer
from .outputs import MemoryOutputReader, OutputReader
from .processing import process_records
from .transport import Batch, BatchResult, Transport

STALL_TIMEOUT_S = 30
"""A cycle that takes longer makes the service not ready. Cycles are sized to `TARGET_CYCLE_S`."""

type BatchDispatcher = Callable[[list[Batch]], Awaitable[None]]
"""Passes batches through `calibrate_batches` and `publish_results`, and waits for both."""

log = logging.getLogger(__name__)


class Service:
    """Serves the partitions that a transport assigns to this worker.

    Parameters
    ----------
    transport : Transport
        The source of batches and the destination of results.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.listeners: list[Callable[[BatchResult], None]] = []
        """Called with each committed batch. They must be quick and must not raise."""
        self.restore_callbacks: list[Callable[[int, Engine], None]] = []
        """Called in the same way when a partition's engine is restored, before its first batch."""
        self.stopping = asyncio.Event()
        """Set it to stop once the cycle in flight is published."""
        self.input_ended = False
        """Set it to stop once all that was submitted is published, held readings included."""
        self._batch_sizer = BatchSizer()
        self._known_engines: dict[int, Engine] = {}
        self._has_logged_ready = False
        self._is_flush_enqueued = False
        self._cycle_start_time: float | None = None

    def get_failures(self) -> dict[str, str]:
        """Return why input is not being served, by component name. It is empty when ready."""
        failures = dict(self.transport.failures)
        if not (failures or self.transport.is_ready):
            failures["transport"] = "not connected, or a partition is not restored yet"
        if self.stopping.is_set():
            failures["service"] = "shutting down"
        elif self._cycle_start_time is not None:
            elapsed_s = time.monotonic() - self._cycle_start_time
            if elapsed_s > STALL_TIMEOUT_S:
                failures["service"] = f"no processing cycle has completed in {STALL_TIMEOUT_S} s"
        return failures

    async def open_output_reader(
        self, consumer_name: str, output_names: Collection[str]
    ) -> OutputReader:
        """Return a reader of the output that this worker commits. Call it before `run`.

        Parameters
        ----------
        consumer_name : str
            Identifies the consumer across restarts. If the transport stores an offset for it, the
            reader resumes there. Otherwise unread output is buffered in memory.
        output_names : collection of str
            Some of `OUTPUT_NAMES`.
        """
        if durable_reader := await self.transport.open_output_reader(consumer_name, output_names):
            return durable_reader
        reader = MemoryOutputReader(output_names)
        self.listeners.append(lambda result: reader.add_outputs(result.outputs))
        return reader

    async def run(self, dispatch_batches: BatchDispatcher | None = None) -> None:
        """Call `process_cycle(dispatch_batches)` until `stopping` is set."""
        while not self.stopping.is_set():
            await self.process_cycle(dispatch_batches)

    async def process_cycle(self, dispatch_batches: BatchDispatcher | None = None) -> None:
        """Poll once, then calibrate and publish. If calibration raises, nothing is committed.

        Parameters
        ----------
        dispatch_batches : callable, optional
            Runs the two stages in other tasks. By default they run in the calling task.
        """
        self._cycle_start_time = time.monotonic()
        if not (batches := await self._poll_batches()):
            if self.input_ended and await self.transport.is_drained():
                self._flush_or_stop()
        elif dispatch_batches:
            await dispatch_batches(batches)
        else:
            await self.publish_results(await self.calibrate_batches(batches))

    async def calibrate_batches(self, batches: list[Batch]) -> list[BatchResult]:
        """Run each of `batches` through its engine, and size the next poll by the time taken."""
        results = [await process_batch(batch) for batch in batches]
        duration_s = sum(result.duration_s for result in results if not result.batch.event)
        message_count = sum(len(batch.messages) for batch in batches)
        self._batch_sizer.record_duration(message_count, duration_s, batches[0].engine.batch_size)
        return results

    async def publish_results(self, results: list[BatchResult]) -> None:
        """Commit `results`, and pass those that were committed to the listeners."""
        for result in await self.transport.publish(results):
            for listener in self.listeners:
                listener(result)

    def _flush_or_stop(self) -> None:
        """Release the readings that engines hold for reordering; stop once that is published."""
        if self._is_flush_enqueued:
            self.stopping.set()
        else:
            self.transport.enqueue_event(ControlEvent.create_flush())
            self._is_flush_enqueued = True

    async def _poll_batches(self) -> list[Batch]:
        batches = await self.transport.poll_batches(self._batch_sizer.batch_size)
        for partition, engine in self.transport.engines.items() - self._known_engines.items():
            for callback in self.restore_callbacks:
                callback(partition, engine)
            self._is_flush_enqueued = False  # A failed commit may have discarded the event.
        self._known_engines = dict(self.transport.engines)
        if self.transport.is_ready and not self._has_logged_ready:
            log.info("Ready.")
            self._has_logged_ready = True
        return batches


async def process_batch(batch: Batch) -> BatchResult:
    """Apply `batch` to its engine, and encode the results."""
    if batch.committed_result:
        return batch.committed_result._replace(batch=batch)
    start_time = time.perf_counter()
    if batch.event:
        results = batch.engine.apply_event(batch.event)
    else:
        assert batch.decoded is not None
        results = await process_records(batch.engine, *batch.decoded)
    outputs = encode_results(results, batch.messages)
    return BatchResult(batch, results, outputs, time.perf_counter() - start_time)
