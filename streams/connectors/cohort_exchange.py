"""Exchanges cohort summaries between partitions, whichever workers serve them.

Each partition's summary is put in the shared store. The other partitions' summaries reach an engine
as a journaled event, so a restore is exact, although their timing differs between live runs.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..runtime.background_task import run_background_task
from ..runtime.service import Service
from ..runtime.transport import BatchResult, Transport

MIN_EXCHANGE_INTERVAL_S = 1
INTERVAL_PER_CPU_S = 100
"""Derived: the interval per second of CPU time that keeps the exchange to 1% of a core."""

log = logging.getLogger(__name__)


@asynccontextmanager
async def run_cohort_exchange(service: Service) -> AsyncIterator[None]:
    """Exchange summaries during an `async with` block, if there are several partitions."""
    if service.transport.partition_count == 1:
        yield
        return
    exchange = _CohortExchange(service.transport)
    service.listeners.append(exchange.on_batch_committed)
    service.restore_callbacks.append(exchange.on_partition_restored)
    async with run_background_task(exchange.run()):
        yield


class _CohortExchange:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._changed_partitions: set[int] = set()
        self._last_merges: dict[int, tuple[int, list[bytes]]] = {}
        """By partition, its cohort count and the remote summaries at its last merge event."""

    def on_batch_committed(self, result: BatchResult) -> None:
        if not result.batch.event or result.batch.event.kind != "cohorts":
            self._changed_partitions.add(result.batch.partition)

    def on_partition_restored(self, partition: int, _: object) -> None:
        self._changed_partitions.add(partition)
        self._last_merges.pop(partition, None)

    async def run(self) -> None:
        transport = self._transport
        while True:
            start_time = time.thread_time()
            changed_partitions, self._changed_partitions = self._changed_partitions, set()
            local_summaries = {
                _format_key(partition): engine.cohorts.encode_summary()
                for partition, engine in transport.engines.items()
                if partition in changed_partitions
            }
            self._enqueue_merge_events(transport.shared_store | local_summaries)
            cpu_time_s = time.thread_time() - start_time
            writes = [
                transport.put_value(key, summary)
                for key, summary in local_summaries.items()
                if summary != transport.shared_store.get(key)
            ]
            try:
                await asyncio.gather(*writes)
            except OSError as error:
                log.warning("Cannot store cohort summaries; trying again: %s", error)
                self._changed_partitions |= changed_partitions
            await asyncio.sleep(max(MIN_EXCHANGE_INTERVAL_S, cpu_time_s * INTERVAL_PER_CPU_S))

    def _enqueue_merge_events(self, store: dict[str, bytes]) -> None:
        """Pass each engine the other partitions' summaries in `store`, if anything has changed."""
        transport = self._transport
        summaries = [store.get(_format_key(index)) for index in range(transport.partition_count)]
        for partition, engine in transport.engines.items():
            remote_summaries = [
                summary for index, summary in enumerate(summaries) if summary and index != partition
            ]
            merge = engine.registry.cohort_names.size, remote_summaries
            is_changed = merge != self._last_merges.get(partition)
            if remote_summaries and engine.get_series_names() and is_changed:
                self._last_merges[partition] = merge
                event = engine.cohorts.create_merge_event(remote_summaries)
                transport.enqueue_event(event, partition)


def _format_key(partition: int) -> str:
    return f"cohorts {partition}"
