"""Tells the owners of forwarded messages how far all input partitions have been routed.

Workers commit each input partition's routed offset as the group's offset, with the timestamp at
that offset as its metadata. This only decides how long messages wait to be put in order: no
delivery guarantee depends on it.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from .clients import ClientFactory
from .errors import TRANSIENT_ERRORS, enforce_deadline

SAMPLE_INTERVAL_S = 0.1
UNKNOWN_TIMESTAMP_MS = -1
_MAX_SAMPLE_COUNT = 300
"""Derived: the samples taken during `MAX_HOLD_S`, after which a message is released anyway."""
_RETRY_INTERVAL_S = 2

type Offsets = dict[TopicPartition, int]

log = logging.getLogger(__name__)


class _EndOffsets(NamedTuple):
    forwarded: Offsets
    input: Offsets
    """Sampled after `forwarded`."""


class _Watermark(NamedTuple):
    timestamp_ms: int
    """The lowest timestamp that an input partition with unrouted messages has reached."""
    due_offsets: Offsets
    """All input that was stored before these offsets of `forwarded` has been routed."""
    required_offsets: Offsets
    """The watermark holds for an owner once it has read `forwarded` up to these."""


class WatermarkTracker:
    """Samples routing progress while this worker holds forwarded messages.

    Parameters
    ----------
    clients : ClientFactory
        Creates the clients that query offsets.
    sizes : dict of str to int
        The current partition count of each topic.
    """

    def __init__(self, clients: ClientFactory, sizes: dict[str, int]) -> None:
        self._clients = clients
        self._sizes = sizes
        self._due_offsets: Offsets = {}
        self._end_offsets: deque[_EndOffsets] = deque(maxlen=_MAX_SAMPLE_COUNT)
        self._watermarks: deque[_Watermark] = deque(maxlen=_MAX_SAMPLE_COUNT)

    def get_watermark(self, partition: TopicPartition, next_offset: int) -> tuple[int, int]:
        """Return the watermark and due offset for `partition`, read up to `next_offset`."""
        for watermark in reversed(self._watermarks):
            if next_offset >= watermark.required_offsets[partition]:
                return watermark.timestamp_ms, watermark.due_offsets.get(partition, 0)
        return UNKNOWN_TIMESTAMP_MS, 0

    def is_ahead(self, timestamp_ms: int) -> bool:
        """Return whether some input partition has yet to be routed up to `timestamp_ms`."""
        return bool(self._watermarks) and timestamp_ms > self._watermarks[-1].timestamp_ms

    async def run(self, is_needed: Callable[[], bool]) -> None:
        """Sample every `SAMPLE_INTERVAL_S` while `is_needed()` is true, until cancelled."""
        while not is_needed():
            await asyncio.sleep(SAMPLE_INTERVAL_S)
        while True:
            try:
                await self._sample_continuously(is_needed)
            except TRANSIENT_ERRORS as error:
                log.warning("Cannot read the routing progress of the other workers: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL_S)

    async def _sample_continuously(self, is_needed: Callable[[], bool]) -> None:
        async with AsyncExitStack() as stack:
            consumers = []
            for level in ("read_committed", "read_uncommitted"):
                consumers.append(await self._clients.create_consumer(isolation_level=level))
                stack.callback(self._clients.discard_client, consumers[-1])
            admin = await self._clients.create_admin_client()
            stack.callback(self._clients.discard_client, admin)
            while True:
                if is_needed():
                    async with enforce_deadline():
                        await self._take_sample(admin, *consumers)
                else:
                    self._watermarks.clear()
                await asyncio.sleep(SAMPLE_INTERVAL_S)

    async def _take_sample(
        self,
        admin: AIOKafkaAdminClient,
        committed_consumer: AIOKafkaConsumer,
        uncommitted_consumer: AIOKafkaConsumer,
    ) -> None:
        # A committed envelope can lie behind another open transaction, so count uncommitted ones.
        forwarded = self._list_partitions("forwarded")
        latest = _EndOffsets(
            await uncommitted_consumer.end_offsets(forwarded),
            await committed_consumer.end_offsets(self._list_partitions("readings")),
        )
        self._end_offsets.append(latest)
        progress = await admin.list_consumer_group_offsets(self._clients.settings.prefix)
        routed_offsets = {partition: item.offset for partition, item in progress.items()}

        def find_unrouted(ends: Offsets) -> Iterable[TopicPartition]:
            return (item for item, end in ends.items() if routed_offsets.get(item, 0) < end)

        while self._end_offsets and not any(find_unrouted(self._end_offsets[0].input)):
            self._due_offsets = self._end_offsets.popleft().forwarded
        timestamps_ms = [
            _parse_timestamp(progress[partition].metadata if partition in progress else "")
            for partition in find_unrouted(latest.input)
        ]
        timestamp_ms = min(timestamps_ms, default=UNKNOWN_TIMESTAMP_MS)
        required_offsets = await uncommitted_consumer.end_offsets(forwarded)
        self._watermarks.append(_Watermark(timestamp_ms, self._due_offsets, required_offsets))

    def _list_partitions(self, topic: str) -> list[TopicPartition]:
        name = self._clients.settings.get_topic_name(topic)
        return [TopicPartition(name, index) for index in range(self._sizes[topic])]


def _parse_timestamp(metadata: str | None) -> int:
    return int(metadata) if metadata and metadata.isdecimal() else UNKNOWN_TIMESTAMP_MS
