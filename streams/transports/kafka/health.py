"""Decides whether a Kafka worker is ready, and watches its input topic."""

import asyncio
import logging
import time

from ...runtime.transport import Transport
from .assignment import PartitionAssignment
from .clients import ClientFactory
from .errors import TRANSIENT_ERRORS
from .metadata import NO_LEADER
from .topics import describe_missing_partitions

CONTACT_TIMEOUT_S = 3
"""A worker that has had no response from Kafka for so long is not ready."""
CHECK_INTERVAL_S = 1

log = logging.getLogger(__name__)


class HealthMonitor:
    """Keeps `transport.is_ready` and `transport.failures` up to date.

    Parameters
    ----------
    transport : Transport
        The transport to update.
    assignment : PartitionAssignment
        The partitions that must be restored.
    clients : ClientFactory
        Its metadata client describes the input topic.
    sizes : dict of str to int
        The partition count of each topic. That of the input is updated when it changes.
    """

    def __init__(
        self,
        transport: Transport,
        assignment: PartitionAssignment,
        clients: ClientFactory,
        sizes: dict[str, int],
    ) -> None:
        self._transport = transport
        self._assignment = assignment
        self._clients = clients
        self._sizes = sizes
        self._last_progress_time_s = self._last_metadata_time_s = time.time()

    @property
    def is_connected(self) -> bool:
        """Whether Kafka has responded within `CONTACT_TIMEOUT_S`."""
        last_contact_time_s = max(self._last_progress_time_s, self._last_metadata_time_s)
        return time.time() < last_contact_time_s + CONTACT_TIMEOUT_S

    def record_progress(self, time_s: float) -> None:
        """Note that a fetch or a commit succeeded at `time_s`, in seconds since 1970."""
        self._last_progress_time_s = max(self._last_progress_time_s, time_s)

    async def run(self) -> None:
        """Check the input topic every `CHECK_INTERVAL_S`, until cancelled."""
        while True:
            await self.check_input_topic()
            if not self._assignment.get_active_partitions():  # No fetch is expected.
                self.record_progress(self._last_metadata_time_s)
            await asyncio.sleep(CHECK_INTERVAL_S)

    def update_readiness(self) -> None:
        """Set `is_ready` if the worker is connected and reads all of its share of the input."""
        assignment, failures = self._assignment, self._transport.failures
        cause = None
        if not self.is_connected:
            cause = f"no answer from Kafka at {self._clients.settings.broker}"
        elif time.time() > self._last_progress_time_s + CONTACT_TIMEOUT_S:
            cause = "rebalancing" if assignment.is_rebalancing else "fetches or commits are stalled"
        self._set_failure("kafka", cause)
        if assignment.assigned is None:
            failures.setdefault("consumer group", "joining")
            self._transport.is_ready = False
            return
        unassigned = sorted(
            item.partition
            for partition_id, partition in assignment.loaded.items()
            for item in partition.list_input_partitions()
            if partition_id in assignment.assigned and item not in assignment.topic_partitions
        )
        cause = (
            f"the new input partitions {unassigned} are not assigned yet" if unassigned else None
        )
        self._set_failure("consumer group", cause)
        self._transport.is_ready = assignment.assigned <= assignment.loaded.keys() and (
            failures.keys().isdisjoint(("kafka", "consumer group", "input topic"))
        )

    async def check_input_topic(self) -> bool:
        """Return whether the input topic is known to exist with the id that was restored."""
        settings = self._clients.settings
        name = settings.get_topic_name("readings")
        partitions = list(self._assignment.loaded.values())
        try:
            topic = (await self._clients.metadata.describe_topics([name])).get(name)
        except TRANSIENT_ERRORS:
            return False
        self._last_metadata_time_s = time.time()
        if topic is None:
            self._set_failure("input topic", f"there is no topic {name}")
            return False
        self._sizes["readings"] = len(topic.leaders)
        offline = sorted(
            item.partition
            for partition in partitions
            for item in partition.list_input_partitions()
            if topic.leaders[item.partition] == NO_LEADER
        )
        cause = f"partitions {offline} of {name} have no leader" if offline else None
        self._set_failure(
            "input topic", cause or describe_missing_partitions(settings, self._sizes)
        )
        stale = [partition for partition in partitions if partition.source_id != topic.topic_id]
        for partition in stale:
            partition.restore_reason = f"{name} was deleted and created again"
        return not stale

    def _set_failure(self, component: str, cause: str | None) -> None:
        if cause is None:
            self._transport.failures.pop(component, None)
        elif self._transport.failures.get(component) != cause:
            log.warning("Input is not being served: %s.", cause)
            self._transport.failures[component] = cause
