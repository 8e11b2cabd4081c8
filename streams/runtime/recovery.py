"""Rebuilds an engine from a checkpoint and its tail: the input and events committed after it."""

import asyncio
import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from ..checkpoint.format import Snapshot
from ..checkpoint.migrations import ALGORITHM_VERSION
from ..checkpoint.restore import create_snapshot, restore_engine
from ..checkpoint.settings import ProcessingSettings, get_stored_settings
from ..engine import Engine
from ..engine.memory_budget import MemoryBudget
from ..feeds.decoder import Decoder
from ..memory_limit import read_memory_limit_bytes
from ..schema.events import ControlEvent
from ..schema.messages import Message, MessageBatch
from ..schema.records import Records
from ..schema.results import Results
from .batch_sizer import BatchSizer
from .journal import JournalEntry
from .processing import get_input_decoder, process_records
from .reissue import ReissueTracker


class Recovery(NamedTuple):
    """The outcome of `recover_engine`."""

    engine: Engine
    has_changed_settings: bool
    replay_duration_s: float
    reissue: tuple[Results, dict[str, MessageBatch]] | None
    """Results and their messages, to be published before any other output of `engine`."""


class TailDecoder:
    """Turns a tail into what its engine was given. A transport that routes input extends it."""

    def __init__(self, decode_messages: Decoder) -> None:
        self.decode_messages = decode_messages

    def decode_input(self, messages: Sequence[Message]) -> Records:
        """Return the records of the next `messages` of the tail."""
        return self.decode_messages(messages)[0]

    async def decode_entry(self, entry: JournalEntry) -> ControlEvent | Records | None:
        """Return the event or the records that the next `entry` stands for, if any."""
        return ControlEvent(entry.kind, entry.payload)


async def recover_engine(
    snapshot: Snapshot,
    settings: ProcessingSettings,
    entries: Sequence[JournalEntry],
    tail_input: AsyncIterator[Sequence[Message]] | None,
    create_decoder: Callable[[Decoder], TailDecoder] = TailDecoder,
) -> Recovery:
    """Restore `snapshot`, replay its tail under the stored settings, then apply `settings`.

    The tail's output has been published already. If another algorithm version computed it, the
    replay may give other bounds and alerts, so those that are still in effect are reissued.

    Parameters
    ----------
    snapshot : Snapshot
        The checkpoint. It is consumed, as by `restore_engine`.
    settings : ProcessingSettings
        The settings of this run.
    entries : sequence of JournalEntry
        The journal entries after the checkpoint, in order.
    tail_input : async iterator of sequences of Message, or None
        The messages committed after the checkpoint, if there are any.
    create_decoder : callable, optional
        Returns the tail's decoder, given the message decoder of the stored settings.
    """
    stored_settings = get_stored_settings(snapshot, settings.engine)
    has_changed_settings = stored_settings.serialize_values() != settings.serialize_values()
    is_upgraded = snapshot.algorithm_version != ALGORITHM_VERSION
    tracker = ReissueTracker() if is_upgraded and (entries or tail_input) else None
    replay_settings = stored_settings if has_changed_settings else settings
    engine = restore_engine(snapshot, replay_settings.engine)
    start_time = time.process_time()
    # A tail that was written with no memory budget may be what exhausted the memory.
    is_unbounded = tracker is not None and not engine.registry.admission.budget_limit
    budget = MemoryBudget(settings.engine, read_memory_limit_bytes()) if is_unbounded else None
    decoder = create_decoder(get_input_decoder(stored_settings))
    async for results in _replay_tail(engine, decoder, entries, tail_input):
        if tracker:
            tracker.add_results(results)
            if budget and (event := budget.create_event(engine)):
                tracker.add_results(engine.apply_event(event))
        await asyncio.sleep(0)
    replay_duration_s = time.process_time() - start_time
    reissue = tracker.build_reissue(engine) if tracker else None
    if has_changed_settings:
        engine = restore_engine(create_snapshot(engine), settings.engine)
    return Recovery(engine, has_changed_settings, replay_duration_s, reissue)


async def _replay_tail(
    engine: Engine,
    decoder: TailDecoder,
    entries: Sequence[JournalEntry],
    tail_input: AsyncIterator[Sequence[Message]] | None,
) -> AsyncIterator[Results]:
    """Apply `tail_input` and `entries` to `engine` in committed order, and yield each result."""
    remaining_entries = deque(entries)
    sizer = BatchSizer()

    async def replay_entries(max_offset: float) -> AsyncIterator[Results]:
        while remaining_entries and remaining_entries[0].offset <= max_offset:
            match await decoder.decode_entry(remaining_entries.popleft()):
                case ControlEvent() as event:
                    yield engine.apply_event(event)
                case Records() as records:
                    yield await process_records(engine, records, [])
                case None:
                    pass

    while tail_input and (messages := await anext(tail_input, None)) is not None:
        offsets = [message.offset for message in messages]
        start = 0
        while start < len(messages):
            async for results in replay_entries(offsets[start]):
                yield results
            stop = min(start + sizer.batch_size, len(messages))
            if remaining_entries:
                stop = min(stop, bisect_left(offsets, remaining_entries[0].offset))
            start_time = time.perf_counter()
            yield await process_records(engine, decoder.decode_input(messages[start:stop]), [])
            sizer.record_duration(stop - start, time.perf_counter() - start_time, engine.batch_size)
            start = stop
    async for results in replay_entries(math.inf):
        yield results
