"""Keeps a worker's engines within its memory budget, and logs the series that they remove."""

import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import batched
from typing import Annotated

from pydantic import Field

from ..engine import Engine
from ..engine.memory_budget import MemoryBudget
from ..engine.settings import EngineSettings
from ..memory_limit import read_memory_limit_bytes
from ..schema.events import ControlEvent
from ..schema.results import Results
from ..settings import Settings
from .service import Service
from .transport import BatchResult, Transport

EVICTION_LOG_INTERVAL_S = 60
_NAMES_PER_LOG_LINE = 100

log = logging.getLogger(__name__)


class MemorySettings(Settings):
    """How much memory a worker may use."""

    memory_mb: Annotated[int, Field(ge=1, le=2**30)] | None = None
    """The memory that this worker may use, in MiB. By default, the machine's or container's."""


@asynccontextmanager
async def run_series_limiter(
    service: Service, memory: MemorySettings, settings: EngineSettings
) -> AsyncIterator[None]:
    """Attach a `SeriesLimiter` to `service`, with the budget for engines that have `settings`."""
    limit_bytes = memory.memory_mb << 20 if memory.memory_mb else read_memory_limit_bytes()
    budget = MemoryBudget(settings, limit_bytes)
    # The first use of `max_series_bytes` runs an engine, so it belongs before the first cycle.
    log.info(
        "The memory budget is %s MiB of state, at up to %s KiB for a new series.",
        f"{budget.state_bytes / 2**20:,.0f}",
        f"{budget.max_series_bytes / 2**10:,.0f}",
    )
    limiter = SeriesLimiter(service.transport, budget)
    service.restore_callbacks.append(limiter.on_partition_restored)
    service.listeners.append(limiter.on_batch_committed)
    yield


class SeriesLimiter:
    """Sends `SeriesLimit` events to the engines of `transport`, which share `budget`."""

    def __init__(self, transport: Transport, budget: MemoryBudget) -> None:
        self._transport = transport
        self._budget = budget
        self._state_sizes: dict[int, int] = {}
        self._slot_counts: dict[int, int] = {}
        """Per partition, its number of slots when `_state_sizes` was measured."""
        self._pending_events: dict[int, ControlEvent] = {}
        """Per partition, the event that is enqueued and not yet committed."""
        self._evicted_count = 0
        self._last_eviction_log_time = -math.inf

    def on_partition_restored(self, partition: int, engine: Engine) -> None:
        """Send a limit in any case, because --max-series or the memory may have been lowered."""
        other_sizes = self._measure_engines(partition, engine)
        limit = self._budget.compute_series_limit(engine, other_sizes)
        self._enqueue_event(ControlEvent.create_series_limit(limit), partition)

    def on_batch_committed(self, batch_result: BatchResult) -> None:
        """Log removals, and update the limit after an event, new series or rejected names."""
        batch = batch_result.batch
        partition, engine = batch.partition, batch.engine
        self._log_removals(partition, batch_result.results)
        if batch.event is self._pending_events.get(partition):
            self._pending_events.pop(partition, None)
        has_grown = engine.registry.series_names.size != self._slot_counts.get(partition)
        needs_update = batch.event or has_grown or engine.is_eviction_due
        if needs_update and partition not in self._pending_events:
            other_sizes = self._measure_engines(partition, engine)
            if event := self._budget.create_event(engine, other_sizes):
                self._enqueue_event(event, partition)

    def _measure_engines(self, partition: int, engine: Engine) -> list[int]:
        """Record the size of `engine`, and return the last recorded sizes of the other engines."""
        self._state_sizes[partition] = engine.get_state_size_bytes()
        self._slot_counts[partition] = engine.registry.series_names.size
        others = self._transport.engines.keys() - {partition}
        return [self._state_sizes.get(other, 0) for other in others]

    def _enqueue_event(self, event: ControlEvent, partition: int) -> None:
        self._pending_events[partition] = event
        self._transport.enqueue_event(event, partition)

    def _log_removals(self, partition: int, results: Results) -> None:
        for names in batched(results.expired_series, _NAMES_PER_LOG_LINE, strict=False):
            listed_names = ", ".join(map(repr, names))
            log.info("Series expired on partition %d (--expire-days): %s.", partition, listed_names)
        self._evicted_count += len(results.evicted_series)
        elapsed_s = time.monotonic() - self._last_eviction_log_time
        if self._evicted_count and elapsed_s > EVICTION_LOG_INTERVAL_S:
            log.warning(
                "Evicted %s series that had few readings, to stay within --max-series and "
                "--memory-mb. Check for a producer that keeps sending new series names.",
                f"{self._evicted_count:,}",
            )
            self._evicted_count = 0
            self._last_eviction_log_time = time.monotonic()
