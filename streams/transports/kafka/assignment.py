"""The lifecycle of the partitions that the consumer group assigns to this worker.

The group only says which partitions to try for. Safety comes from fencing: a worker that has lost
a partition, knowingly or not, fails its next commit. So an engine is kept across a rebalance.
Only an `ACTIVE` partition is fetched; in every other status a task runs for it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from aiokafka import ConsumerRebalanceListener, TopicPartition

from ...runtime.transport import Transport
from .errors import TRANSIENT_ERRORS
from .group_consumer import select_state_partitions
from .partition import KafkaPartition
from .settings import KafkaSettings

BACKOFF_S = 2
"""Longer than a heartbeat, so that an evicted worker finds out before it fences its successor."""

log = logging.getLogger(__name__)


class PartitionStatus(Enum):
    """The states of a partition on this worker."""

    UNASSIGNED = auto()
    RESTORING = auto()
    ACTIVE = auto()
    CHECKPOINTING = auto()
    BACKOFF = auto()


class PartitionEvent(Enum):
    """What changes a `PartitionStatus`."""

    ASSIGNED = auto()
    CHECKPOINT_DUE = auto()
    TASK_COMPLETED = auto()
    FAILED = auto()
    REVOKED = auto()


TRANSITIONS = {
    (PartitionStatus.UNASSIGNED, PartitionEvent.ASSIGNED): PartitionStatus.RESTORING,
    (PartitionStatus.RESTORING, PartitionEvent.TASK_COMPLETED): PartitionStatus.ACTIVE,
    (PartitionStatus.RESTORING, PartitionEvent.FAILED): PartitionStatus.BACKOFF,
    (PartitionStatus.ACTIVE, PartitionEvent.CHECKPOINT_DUE): PartitionStatus.CHECKPOINTING,
    (PartitionStatus.ACTIVE, PartitionEvent.FAILED): PartitionStatus.BACKOFF,
    (PartitionStatus.CHECKPOINTING, PartitionEvent.TASK_COMPLETED): PartitionStatus.ACTIVE,
    (PartitionStatus.CHECKPOINTING, PartitionEvent.FAILED): PartitionStatus.BACKOFF,
    (PartitionStatus.BACKOFF, PartitionEvent.TASK_COMPLETED): PartitionStatus.UNASSIGNED,
    **{(status, PartitionEvent.REVOKED): PartitionStatus.UNASSIGNED for status in PartitionStatus},
}


@dataclass
class _PartitionState:
    status: PartitionStatus = PartitionStatus.UNASSIGNED
    task: asyncio.Task[None] | None = None
    last_error: str | None = None


class PartitionAssignment(ConsumerRebalanceListener):
    """Moves each partition through `TRANSITIONS`.

    Parameters
    ----------
    transport : Transport
        Its `engines`, `checkpoint_times_s`, `lag` and `failures` are kept up to date.
    settings : KafkaSettings
        Gives the name of the input topic, and the rebalance timeout.
    create_partition : callable
        Returns a partition, not yet restored, given its id.
    seek : callable
        Makes the consumer fetch a partition's input from given offsets, or pause it given None.
    """

    def __init__(
        self,
        transport: Transport,
        settings: KafkaSettings,
        create_partition: Callable[[int], KafkaPartition],
        seek: Callable[[int, dict[TopicPartition, int] | None], None],
    ) -> None:
        self.assigned: set[int] | None = None
        """The state partitions of the latest assignment, or None before joining the group."""
        self.topic_partitions: set[TopicPartition] = set()
        """The latest assignment, with the partitions of `forwarded` and added input partitions."""
        self.is_rebalancing = False
        self.loaded: dict[int, KafkaPartition] = {}
        """The partitions that are `ACTIVE` or `CHECKPOINTING`."""
        self._transport = transport
        self._create_partition = create_partition
        self._seek = seek
        self._input_topic = settings.get_topic_name("readings")
        # The other half of the rebalance timeout is for noticing the rebalance and rejoining.
        self._revoke_timeout_s = settings.session_s / 2
        self._states: dict[int, _PartitionState] = {}
        self._all_saved = asyncio.Event()

    def get_active_partitions(self) -> list[KafkaPartition]:
        """Return the partitions that may be fetched."""
        return [
            self.loaded[partition_id]
            for partition_id in self._select_partition_ids(PartitionStatus.ACTIVE)
            if partition_id in (self.assigned or ())
        ]

    async def on_partitions_revoked(self, revoked: object) -> None:  # pyright: ignore
        """Delay the rebalance until all is checkpointed, so that a new owner replays nothing.

        The protocol revokes every partition, and does not say which of them will move.
        """
        self.is_rebalancing = True
        if self._has_unsaved_work():
            self._all_saved.clear()
            try:
                await asyncio.wait_for(self._all_saved.wait(), self._revoke_timeout_s)
            except TimeoutError:
                log.warning("Rebalancing before every partition has been checkpointed.")

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        """Set positions and pauses again, since every assignment resets the consumer's."""
        partition_count = self._transport.partition_count
        self.topic_partitions = set(assigned)
        self.assigned = select_state_partitions(
            self.topic_partitions, self._input_topic, partition_count
        )
        self.is_rebalancing = False
        for partition_id in {item.partition % partition_count for item in self.topic_partitions}:
            self.update_fetch_position(partition_id)

    def apply_due_events(self) -> None:
        """Apply the events that are due. Call it between cycles; it raises a task's error."""
        assigned = self.assigned or set()
        for partition_id, state in list(self._states.items()):
            if state.task and state.task.done():
                state.task.result()
            if partition_id not in assigned:
                self._apply_event(partition_id, PartitionEvent.REVOKED)
        if not self.is_rebalancing:
            for partition_id in assigned:
                state = self._states.setdefault(partition_id, _PartitionState())
                if state.status is PartitionStatus.UNASSIGNED:
                    self._apply_event(partition_id, PartitionEvent.ASSIGNED)
        # Routine checkpoints run one at a time, so that the other partitions keep being served.
        is_idle = not any(state.task for state in self._states.values())
        for partition in self.get_active_partitions():
            is_urgent = partition.restore_reason or (
                self.is_rebalancing and partition.has_unsaved_input
            )
            if is_urgent or (is_idle and partition.is_checkpoint_due):
                self._apply_event(partition.partition_id, PartitionEvent.CHECKPOINT_DUE)
                is_idle = False
        if not self._has_unsaved_work():
            self._all_saved.set()

    def update_fetch_position(self, partition_id: int) -> None:
        """Seek the consumer to where `partition_id` continues, or pause it unless it is active."""
        state = self._states.get(partition_id)
        is_active = state is not None and state.status is PartitionStatus.ACTIVE
        is_fetched = is_active and partition_id in (self.assigned or ())
        self._seek(partition_id, self.loaded[partition_id].fetch_offsets if is_fetched else None)

    def fail_partition(self, partition_id: int, cause: str) -> None:
        """Discard the partition's engine, and restore it after `BACKOFF_S`."""
        log.warning("Partition %d will be restored: %s.", partition_id, cause)
        self._states[partition_id].last_error = cause
        self._apply_event(partition_id, PartitionEvent.FAILED)

    def revoke_all(self) -> None:
        """Discard every partition, with no checkpoint."""
        self.assigned = None
        self.is_rebalancing = False
        for partition_id in list(self._states):
            self._apply_event(partition_id, PartitionEvent.REVOKED)

    async def checkpoint_all(self) -> None:
        """Checkpoint every partition that has unsaved work, and log those that fail."""
        for partition_id in self._states.keys() - self.loaded.keys():
            self._apply_event(partition_id, PartitionEvent.REVOKED)
        for partition in self.get_active_partitions():
            if partition.has_unsaved_input:
                self._apply_event(partition.partition_id, PartitionEvent.CHECKPOINT_DUE)
        await self.wait_for_checkpoints()

    async def wait_for_checkpoints(self) -> None:
        """Wait for the checkpoints in progress, and log those that fail."""
        partition_ids = self._select_partition_ids(PartitionStatus.CHECKPOINTING)
        tasks = {
            partition_id: task
            for partition_id in partition_ids
            if (task := self._states[partition_id].task)
        }
        outcomes = await asyncio.gather(*tasks.values(), return_exceptions=True)
        for partition_id, outcome in zip(tasks, outcomes, strict=True):
            if outcome is not None:
                log.warning("Partition %d: the checkpoint failed: %s.", partition_id, outcome)

    def _select_partition_ids(self, status: PartitionStatus) -> list[int]:
        return [
            partition_id for partition_id, state in self._states.items() if state.status is status
        ]

    def _has_unsaved_work(self) -> bool:
        return bool(self._select_partition_ids(PartitionStatus.CHECKPOINTING)) or any(
            partition.has_uncommitted_batches or partition.has_unsaved_input
            for partition in self.loaded.values()
        )

    def _apply_event(self, partition_id: int, event: PartitionEvent) -> None:
        """Change the partition's status, and perform the entry actions of the new one."""
        state = self._states[partition_id]
        transport = self._transport
        state.status = TRANSITIONS[state.status, event]
        if state.task and state.task is not asyncio.current_task():
            state.task.cancel()
        run_task = {
            PartitionStatus.RESTORING: self._restore_partition,
            PartitionStatus.CHECKPOINTING: self._checkpoint_partition,
            PartitionStatus.BACKOFF: self._back_off,
        }.get(state.status)
        state.task = asyncio.create_task(run_task(partition_id)) if run_task else None
        component = f"partition {partition_id}"
        if state.status in (PartitionStatus.ACTIVE, PartitionStatus.CHECKPOINTING):
            partition = self.loaded[partition_id]
            state.last_error = None
            transport.engines[partition_id] = partition.engine
            transport.checkpoint_times_s[partition_id] = partition.commit_record.checkpoint_time_s
            transport.failures.pop(component, None)
        else:
            if partition := self.loaded.pop(partition_id, None):
                partition.close()
            for gauge in (transport.engines, transport.lag, transport.checkpoint_times_s):
                gauge.pop(partition_id, None)
            transport.failures[component] = state.last_error or "restoring its state"
        if event is PartitionEvent.REVOKED:
            del self._states[partition_id], transport.failures[component]
        self.update_fetch_position(partition_id)

    async def _restore_partition(self, partition_id: int) -> None:
        start_time = time.monotonic()
        partition = self._create_partition(partition_id)
        try:
            await partition.restore_state()
        except BaseException as error:
            partition.close()
            if not isinstance(error, TRANSIENT_ERRORS):
                raise
            self.fail_partition(partition_id, f"the restore failed: {error}")
            return
        self.loaded[partition_id] = partition
        self._apply_event(partition_id, PartitionEvent.TASK_COMPLETED)
        duration_s = time.monotonic() - start_time
        offset = partition.next_offset
        log.info(
            "Serving partition %d from offset %d, after %.2f s.", partition_id, offset, duration_s
        )

    async def _checkpoint_partition(self, partition_id: int) -> None:
        partition = self.loaded[partition_id]
        try:
            await partition.create_checkpoint()
        except TRANSIENT_ERRORS as error:
            self.fail_partition(partition_id, f"the checkpoint failed: {error}")
            return
        if partition.restore_reason:
            self.fail_partition(partition_id, partition.restore_reason)
        else:
            self._apply_event(partition_id, PartitionEvent.TASK_COMPLETED)

    async def _back_off(self, partition_id: int) -> None:
        await asyncio.sleep(BACKOFF_S)
        self._apply_event(partition_id, PartitionEvent.TASK_COMPLETED)
