"""What all workers share outside transactions: the shared store, and the owner of each series.

A series is claimed for a partition by a write to the `series` topic. Every worker reads that topic
in the same order, and the first claim wins, so a series is never learned in two partitions.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
from aiokafka import AIOKafkaProducer, TopicPartition
from numpy.typing import NDArray

from ...runtime.background_task import run_background_task
from ...schema.messages import MessageBatch
from .clients import MAX_PRODUCER_RECORDS, ClientFactory, send_messages
from .errors import TRANSIENT_ERRORS, PermanentKafkaError, enforce_deadline

INITIAL_READ_TIMEOUT_S = 300
CLAIM_GRACE_S = 600
"""How long a series may have an owner but no state, because its first records are forwarded."""
_RETRY_INTERVAL_S = 5
_CLAIM_VALUE = b"1"

log = logging.getLogger(__name__)


class SharedState:
    """Mirrors the `board` and `series` topics, and writes to them.

    Parameters
    ----------
    clients : ClientFactory
        Creates its consumer and its producer.
    shared_store : dict of str to bytes
        Kept equal to the contents of `board`.
    """

    def __init__(self, clients: ClientFactory, shared_store: dict[str, bytes]) -> None:
        self.owned_series: defaultdict[int, set[str]] = defaultdict(set)
        """By partition, the series that it owns."""
        self.permanent_error: PermanentKafkaError | None = None
        """From any write. The transport raises it, since a writer may retry on every `OSError`."""
        self._claims: dict[str, list[int]] = {}
        self._stateless_series: dict[int, tuple[float, set[str]]] = {}
        """By partition, when it last looked for series with no state, and those that it found."""
        self._clients = clients
        self._shared_store = shared_store
        self._store_partition = TopicPartition(clients.settings.get_topic_name("board"), 0)
        self._series_partition = TopicPartition(clients.settings.get_topic_name("series"), 0)
        self._read_offsets = {self._store_partition: 0, self._series_partition: 0}
        self._offsets_changed = asyncio.Condition()
        self._producer: AIOKafkaProducer | None = None
        self._producer_lock = asyncio.Lock()
        self._sent_count = 0

    @asynccontextmanager
    async def mirror_topics(self) -> AsyncIterator[None]:
        """Follow both topics during the block, which starts once their contents are read."""
        ranges = await self._clients.get_offset_ranges(list(self._read_offsets))
        try:
            async with run_background_task(self._read_continuously()):
                async with enforce_deadline(INITIAL_READ_TIMEOUT_S):
                    for topic_partition, (_, end_offset) in ranges.items():
                        await self._wait_for_offset(topic_partition, end_offset)
                yield
        finally:
            if self._producer:
                self._clients.discard_client(self._producer)

    def get_owner(self, series: str) -> int | None:
        """Return the partition that owns `series`, if any does."""
        return self._claims[series][0] if series in self._claims else None

    def get_owners(self, series: Sequence[str], default: int) -> NDArray[np.int64]:
        """Return the owner of each of `series`, or `default` where there is none."""
        get_claims, unclaimed = self._claims.get, [default]
        return np.array([get_claims(name, unclaimed)[0] for name in series], np.int64)

    def find_unowned_series(self, series: Iterable[str]) -> set[str]:
        """Return those of `series` that have no owner."""
        return set(series).difference(self._claims)

    async def claim_series(self, owners: Mapping[str, int]) -> None:
        """Propose `owners` for the series that have none. Another worker's claim may win."""
        keys = [f"{owner} {name}" for name, owner in owners.items() if name not in self._claims]
        await self._write_and_wait(self._series_partition, keys, _CLAIM_VALUE)

    async def release_series(self, partition_id: int, retained: Collection[str]) -> None:
        """Withdraw the claims of `partition_id` on all series but the `retained` ones."""
        names = [name for name in self.owned_series[partition_id] if name not in retained]
        keys = [f"{partition_id} {name}" for name in names]
        await self._write_and_wait(self._series_partition, keys, None)

    async def release_expired_series(self, partition_id: int, retained: Collection[str]) -> None:
        """Withdraw the claims that were not `retained` both now and `CLAIM_GRACE_S` ago."""
        owned = self.owned_series[partition_id]
        check_time_s, stateless = self._stateless_series.get(partition_id, (-math.inf, set()))
        if time.monotonic() > check_time_s + CLAIM_GRACE_S:
            now_stateless = owned.difference(retained)
            self._stateless_series[partition_id] = time.monotonic(), now_stateless - stateless
            await self.release_series(partition_id, owned - (now_stateless & stateless))

    async def put_value(self, key: str, value: bytes | None) -> None:
        """Set `key` in every worker's shared store. None deletes it."""
        await self._write_and_wait(self._store_partition, [key], value)

    async def write_messages(self, batches: Sequence[tuple[TopicPartition, MessageBatch]]) -> Any:
        """Store `batches` with no transaction, and return the receipts of the record batches."""
        async with self._producer_lock:
            if self._producer is None:
                self._producer = await self._clients.create_producer()
                self._sent_count = 0
            producer = self._producer
        self._sent_count += sum(len(batch.keys) for _, batch in batches)
        should_replace = self._sent_count > MAX_PRODUCER_RECORDS
        try:
            async with enforce_deadline():
                return await send_messages(producer, batches, False, self._clients.batch_limits)
        except OSError as error:
            if isinstance(error, PermanentKafkaError):
                self.permanent_error = error
            should_replace = True
            raise
        finally:
            if should_replace and self._producer is producer:
                self._clients.discard_client(producer)
                self._producer = None

    async def _write_and_wait(
        self, topic_partition: TopicPartition, keys: list[str], value: Any
    ) -> None:
        """Write `value` under each of `keys`, and wait until the mirror has read them."""
        if not keys:
            return
        *first_keys, last_key = map(str.encode, keys)
        if first_keys:
            batch = MessageBatch(first_keys, [value] * len(first_keys))
            await self.write_messages([(topic_partition, batch)])
        # The last key is written alone, so that its receipt gives its offset.
        [receipt] = await self.write_messages(
            [(topic_partition, MessageBatch([last_key], [value]))]
        )
        async with enforce_deadline():
            await self._wait_for_offset(topic_partition, receipt.offset + 1)

    async def _wait_for_offset(self, topic_partition: TopicPartition, offset: int) -> None:
        async with self._offsets_changed:
            await self._offsets_changed.wait_for(
                lambda: self._read_offsets[topic_partition] >= offset
            )

    async def _read_continuously(self) -> None:
        while True:
            try:
                await self._read_topics()
            except TRANSIENT_ERRORS as error:
                log.warning("Cannot read the board and series topics: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL_S)

    async def _read_topics(self) -> None:
        consumer = await self._clients.create_consumer(
            auto_offset_reset="earliest", fetch_max_wait_ms=2000
        )
        try:
            consumer.assign(list(self._read_offsets))
            for topic_partition, offset in self._read_offsets.items():
                consumer.seek(topic_partition, offset)
            while True:
                async with enforce_deadline():
                    fetched = await consumer.getmany(timeout_ms=1000)
                    for message in fetched.get(self._store_partition, ()):
                        self._apply_store_update((message.key or b"").decode(), message.value)
                    for message in fetched.get(self._series_partition, ()):
                        self._apply_claim((message.key or b"").decode(), message.value)
                    for item in self._read_offsets:
                        self._read_offsets[item] = await consumer.position(item)
                async with self._offsets_changed:
                    self._offsets_changed.notify_all()
        finally:
            self._clients.discard_client(consumer)

    def _apply_store_update(self, key: str, value: bytes | None) -> None:
        if value is None:
            self._shared_store.pop(key, None)
        else:
            self._shared_store[key] = value

    def _apply_claim(self, key: str, value: bytes | None) -> None:
        index, _, series = key.partition(" ")
        partition_id = int(index)
        claims = self._claims.pop(series, [])
        if value is None:
            self.owned_series[partition_id].discard(series)
            claims = [other for other in claims if other != partition_id]
        elif partition_id not in claims:
            claims = [*claims, partition_id]
        if claims:
            self._claims[series] = claims
            self.owned_series[claims[0]].add(series)
