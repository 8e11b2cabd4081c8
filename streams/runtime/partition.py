"""A durable engine: a checkpoint, and the tail of input and events that followed it.

- The `CommitRecord` is authoritative. It is stored atomically with the events and outputs that it
  accounts for.
- A tail is computed under its checkpoint's settings and algorithm version. So a partition that is
  new, reconfigured or upgraded takes a checkpoint before it processes anything.
- A checkpoint is written to the buffer, 0 or 1, that the commit record does not name. It takes
  effect when a commit record names it.
- An engine whose commit failed is ahead of the commit record. It is discarded and restored.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from pydantic import Field

from ..checkpoint.format import Snapshot, encode_chunks
from ..checkpoint.migrations import needs_migration
from ..checkpoint.restore import create_snapshot
from ..checkpoint.settings import ProcessingSettings
from ..checkpoint.state_file import load_state_file
from ..engine import Engine
from ..feeds.decoder import Decoder
from ..schema.errors import CheckpointError
from ..schema.events import ControlEvent
from ..schema.messages import Message
from ..settings import Settings
from .journal import CommitRecord, JournalEntry
from .processing import get_input_decoder
from .recovery import TailDecoder, recover_engine
from .transport import Batch, BatchResult

TICK_INTERVAL_S = 5
WORK_S_PER_BYTE = 0.1 / 2**20
"""Tuned: processing time per byte of state that makes a checkpoint due, 20 times its cost."""
MIN_WORK_S = 2
"""Tuned: the processing time that makes a checkpoint due, however small the state."""

log = logging.getLogger(__name__)


class DurabilitySettings(Settings):
    """When a partition is checkpointed, and how it is restored."""

    checkpoint_s: Annotated[float, Field(gt=0)] = 3600
    """Checkpoint at least this often. Busy partitions do so sooner."""
    load_state: Path | None = None
    """On the first start, begin from a file that `replay --save-state` wrote."""
    accept_gaps: bool = False
    """Continue even if input that the state still needed has been deleted."""


class Partition(ABC):
    """One engine with its commit protocol. Subclasses provide the storage.

    Parameters
    ----------
    partition_id : int
        The index of the input partition.
    source : str
        The name of the input. A restore rejects state that was learned from another.
    processing : ProcessingSettings
        How messages are decoded and calibrated.
    durability : DurabilitySettings
        When to checkpoint, and how to restore.
    """

    engine: Engine
    commit_record: CommitRecord

    def __init__(
        self,
        partition_id: int,
        source: str,
        processing: ProcessingSettings,
        durability: DurabilitySettings,
    ) -> None:
        self.partition_id = partition_id
        self.source = source
        self.processing = processing
        self.durability = durability
        self.decode_messages = get_input_decoder(processing)
        self.source_id: str | None = None
        self.pending_events: list[ControlEvent] = []
        """Enqueued, and not yet in a batch."""
        self.next_offset = 0
        """The offset after the last message that was put in a batch."""
        self.has_uncommitted_batches = False
        self._work_s = 0.0
        """The processing time since the last checkpoint."""
        self._last_tick_time = time.monotonic()
        self._uncommitted_reissue: BatchResult | None = None
        """Committed with the checkpoint that ends the restore."""
        self._unannounced_reissue: Batch | None = None
        """Committed, and still to pass through the service's listeners."""

    async def restore_state(self) -> None:
        """Bring `engine` to the state of the last commit.

        Nothing is published, except the output that `recover_engine` reissues.

        Raises
        ------
        CheckpointError
            If the stored state is damaged, or does not fit the settings or the input.
        """
        try:
            record = await self._read_commit_record()
            start_offset, end_offset = await self.get_input_range()
            if record is None:
                self.engine = self._create_initial_engine()
                self.next_offset = start_offset
                is_checkpoint_current = False
            else:
                is_checkpoint_current = await self._resume(record, start_offset, end_offset)
        except ValueError as error:
            raise CheckpointError(f"cannot restore {self.description}: {error}") from error
        if not is_checkpoint_current:
            await self.create_checkpoint(1 - record.checkpoint_buffer if record else 0)

    def create_batches(
        self, input_batches: Sequence[Batch], next_offset: int, is_caught_up: bool
    ) -> list[Batch]:
        """Return one cycle's batches: `input_batches`, then one per pending event.

        Parameters
        ----------
        input_batches : sequence of Batch
            The messages that were fetched or released, if any.
        next_offset : int
            The offset after the fetched messages.
        is_caught_up : bool
            Whether no more input is waiting. Periodic events are created only then.
        """
        if is_caught_up and time.monotonic() > self._last_tick_time + TICK_INTERVAL_S:
            self._last_tick_time = time.monotonic()
            self.pending_events += self._create_periodic_events()
        batches = [batch for batch in (self._unannounced_reissue, *input_batches) if batch]
        batches += [
            Batch(self.partition_id, self.engine, (), event) for event in self.pending_events
        ]
        self._unannounced_reissue = None
        self.pending_events = []
        self.next_offset = next_offset
        self.has_uncommitted_batches = bool(batches)
        return batches

    async def commit_results(self, results: Sequence[BatchResult]) -> None:
        """Commit the `results` of the batches that `create_batches` last returned.

        If it raises, the commit may or may not have happened: restore the partition.
        """
        # 1. Leave out reissued output, which the restore has committed.
        results = [result for result in results if not result.batch.committed_result]
        # 2. Journal what a replay needs besides the input.
        entries = []
        for batch in (result.batch for result in results):
            if batch.event:
                entries.append(JournalEntry(self.next_offset, *batch.event))
            elif batch.journal_entry:
                entries.append(batch.journal_entry)
        # 3. Advance the commit record past the input and those entries.
        record = msgspec.structs.replace(
            self.commit_record,
            offset=self.next_offset,
            event_count=self.commit_record.event_count + len(entries),
        )
        # 4. Store the outputs, the entries and the commit record in one transaction.
        await self._store_commit(record, entries, results)
        # 5. The engine now equals the stored state, so it may be checkpointed.
        self.commit_record = record
        self.has_uncommitted_batches = False
        self._work_s += sum(result.duration_s for result in results)

    @property
    def has_unsaved_input(self) -> bool:
        """Whether a checkpoint is possible now, and would shorten the next restore."""
        return not self.has_uncommitted_batches and self.commit_record.has_tail

    @property
    def is_checkpoint_due(self) -> bool:
        """Whether the last checkpoint is too old, or the tail would take too long to replay."""
        if time.time() > self.commit_record.checkpoint_time_s + self.durability.checkpoint_s:
            return self.has_unsaved_input
        return (
            self._work_s > MIN_WORK_S
            and self._work_s > self.engine.get_state_size_bytes() * WORK_S_PER_BYTE
            and self.has_unsaved_input
        )

    async def create_checkpoint(self, buffer_index: int | None = None, /) -> None:
        """Store the engine's state in `buffer_index`, by default the buffer that is not in use.

        Create no batches until it returns: the engine's arrays are read without a copy.
        """
        if buffer_index is None:
            buffer_index = 1 - self.commit_record.checkpoint_buffer
        snapshot = create_snapshot(self.engine)
        chunks = encode_chunks(snapshot._replace(settings=self.processing.serialize_values()))
        record = CommitRecord(
            source=self.source,
            source_id=self.source_id,
            offset=self.next_offset,
            checkpoint_offset=self.next_offset,
            checkpoint_buffer=buffer_index,
            location=await self._write_checkpoint(buffer_index, chunks),
            checkpoint_time_s=time.time(),
        )
        # One transaction discards the old tail and publishes its reissue, so that happens once.
        reissue = self._uncommitted_reissue
        await self._store_commit(record, [], [reissue] if reissue else [])
        self.commit_record = record
        self._work_s = 0.0
        if reissue:
            self._uncommitted_reissue = None
            self._unannounced_reissue = reissue.batch._replace(committed_result=reissue)

    def _create_periodic_events(self) -> list[ControlEvent]:
        return [ControlEvent.create_tick(time.time_ns())]

    def _create_initial_engine(self) -> Engine:
        if path := self.durability.load_state:
            return load_state_file(path, self.processing.engine)
        return Engine(self.processing.engine)

    async def _resume(self, record: CommitRecord, start_offset: int, end_offset: int, /) -> bool:
        """Recover the engine of `record`, with input from `start_offset` to `end_offset` retained.

        Returns whether the stored checkpoint can serve as the base of further commits.
        """
        if record.source != self.source:
            raise CheckpointError(
                f"the state was learned from --topic {record.source}, not {self.source}"
            )
        has_gap = start_offset > record.checkpoint_offset or record.offset > end_offset
        if has_gap:
            self._accept_gap(
                f"the state needs input from offset {record.checkpoint_offset} on, "
                f"but only offsets {start_offset} to {end_offset} exist"
            )
        if self.durability.load_state:
            log.info("Ignoring --load-state: %s has a state of its own.", self.description)
        snapshot, entries = await self._read_checkpoint(record)
        is_migrated = needs_migration(snapshot)
        self.commit_record = record
        is_retained = start_offset <= record.offset <= end_offset
        self.next_offset = record.offset if is_retained else start_offset
        tail_offset = min(max(record.checkpoint_offset, start_offset), self.next_offset)
        has_tail_input = tail_offset < self.next_offset
        tail = self.read_input(tail_offset, self.next_offset) if has_tail_input else None
        recovery = await recover_engine(
            snapshot, self.processing, entries, tail, self._create_tail_decoder
        )
        self.engine = recovery.engine
        self._work_s = recovery.replay_duration_s
        if recovery.reissue:
            batch = Batch(self.partition_id, self.engine, ())
            self._uncommitted_reissue = BatchResult(batch, *recovery.reissue)
        if is_migrated:
            await self._retain_checkpoint(record)
        return not (has_gap or is_migrated or recovery.has_changed_settings)

    def _accept_gap(self, cause: str, effect: str = "continues without the deleted input") -> None:
        """Log `cause` under `--accept-gaps`, and otherwise raise an error that names `effect`."""
        if not self.durability.accept_gaps:
            raise CheckpointError(f"{cause}; --accept-gaps {effect}")
        log.warning("Accepting a gap in %s: %s.", self.description, cause)

    def _create_tail_decoder(self, decode_messages: Decoder) -> TailDecoder:
        return TailDecoder(decode_messages)

    async def _retain_checkpoint(self, record: CommitRecord, /) -> None:  # noqa: B027
        """Keep the checkpoint that `record` names, which a migration is about to supersede."""

    @property
    @abstractmethod
    def description(self) -> str:
        """Where the state is stored, for error and log messages."""

    @abstractmethod
    async def get_input_range(self) -> tuple[int, int]:
        """Return the offset of the oldest retained message, and the offset after the newest."""

    @abstractmethod
    def read_input(self, start: int, stop: int, /) -> AsyncIterator[Sequence[Message]]:
        """Yield the messages from offset `start` up to offset `stop`, in order."""

    @abstractmethod
    async def _read_commit_record(self) -> CommitRecord | None:
        """Fence any earlier owner, then return the last commit record, if there is one."""

    @abstractmethod
    async def _read_checkpoint(
        self, record: CommitRecord, /
    ) -> tuple[Snapshot, list[JournalEntry]]:
        """Return the checkpoint that `record` names, and the journal entries after it."""

    @abstractmethod
    async def _write_checkpoint(
        self, buffer_index: int, chunks: Iterator[bytes], /
    ) -> tuple[int, ...]:
        """Store `chunks` in `buffer_index`, and return the `location` for the commit record."""

    @abstractmethod
    async def _store_commit(
        self, record: CommitRecord, entries: list[JournalEntry], results: Sequence[BatchResult], /
    ) -> None:
        """Store `record`, `entries` and the outputs of `results` atomically.

        `entries` are the last of the `record.event_count` entries after the checkpoint.
        """
