"""Creates aiokafka's clients, and sends and reads whole batches through them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from itertools import chain, zip_longest
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError, MessageSizeTooLargeError, RecordListTooLargeError

from ...schema.messages import MessageBatch
from ...tls import create_tls_context
from .errors import PermanentKafkaError, describe_permanent_error, enforce_deadline
from .metadata import MetadataClient
from .record_batch import BATCH_BYTES, build_record_batches
from .settings import KafkaSettings

CLOSE_TIMEOUT_S = 3
MAX_PRODUCER_RECORDS = 2**30
"""Records that one producer may send: aiokafka's sequence numbers go negative at twice this."""


class ClientFactory:
    """Creates clients with the address and credentials in `settings`, and closes them."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self._closing_tasks: set[asyncio.Task[Any]] = set()
        tls = None
        if settings.kafka_tls or settings.kafka_ca or settings.kafka_cert:
            paths = settings.kafka_ca, settings.kafka_cert, settings.kafka_key
            tls = create_tls_context("--kafka", *paths)
        password = settings.kafka_password
        self.options: dict[str, Any] = {
            "bootstrap_servers": settings.broker,
            "client_id": settings.prefix,
            "security_protocol": ("SASL_" if password else "") + ("SSL" if tls else "PLAINTEXT"),
            "ssl_context": tls,
            "sasl_mechanism": settings.kafka_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": password and password.get_secret_value(),
        }
        self.metadata = MetadataClient(self.options)
        self.batch_limits: dict[str, int] = {}
        """By topic name, the largest batch in bytes that it is known to accept."""

    async def create_consumer(self, **options: Any) -> AIOKafkaConsumer:
        """Return a started consumer. By default it reads committed messages only."""
        defaults = {
            "isolation_level": "read_committed",
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "fetch_max_wait_ms": 100,
        }
        return await self._start_client(AIOKafkaConsumer(**self.options, **defaults | options))

    async def create_producer(self, **options: Any) -> AIOKafkaProducer:
        """Return a started idempotent producer."""
        defaults = {"enable_idempotence": True, "retry_backoff_ms": 20}
        return await self._start_client(AIOKafkaProducer(**self.options, **defaults | options))

    async def create_admin_client(self) -> AIOKafkaAdminClient:
        """Return a started admin client."""
        return await self._start_client(AIOKafkaAdminClient(**self.options))

    def discard_client(
        self, client: AIOKafkaConsumer | AIOKafkaProducer | AIOKafkaAdminClient
    ) -> None:
        """Stop `client` in the background, since that blocks while the broker is unreachable."""
        stopping = client.close() if isinstance(client, AIOKafkaAdminClient) else client.stop()
        task = asyncio.create_task(_ignore_errors(stopping))
        self._closing_tasks.add(task)
        task.add_done_callback(self._closing_tasks.discard)

    async def close(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_S` for all discarded clients to stop."""
        self._closing_tasks.add(asyncio.create_task(_ignore_errors(self.metadata.close())))
        await asyncio.wait(self._closing_tasks, timeout=CLOSE_TIMEOUT_S)

    async def get_offset_ranges(
        self, partitions: list[TopicPartition], isolation_level: str = "read_committed"
    ) -> dict[TopicPartition, tuple[int, int]]:
        """Return the first retained offset and the end offset of each of `partitions`."""
        consumer = await self.create_consumer(isolation_level=isolation_level)
        try:
            async with enforce_deadline():
                starts = await consumer.beginning_offsets(partitions)
                ends = await consumer.end_offsets(partitions)
        finally:
            self.discard_client(consumer)
        return {partition: (starts[partition], ends[partition]) for partition in partitions}

    @asynccontextmanager
    async def open_reader(self, partition: TopicPartition) -> AsyncIterator[AIOKafkaConsumer]:
        """Yield a paused consumer of `partition`, for `read_offset_range`."""
        consumer = await self.create_consumer(fetch_max_wait_ms=10)
        try:
            consumer.assign([partition])
            consumer.seek(partition, 0)
            consumer.pause(partition)
            yield consumer
        finally:
            self.discard_client(consumer)

    async def read_messages(
        self, partition: TopicPartition, start: int, stop: int | None = None
    ) -> AsyncGenerator[list[Any]]:
        """Yield the committed messages from offset `start` to `stop`, by default to the end."""
        async with self.open_reader(partition) as consumer:
            if stop is None:
                async with enforce_deadline():
                    stop = int((await consumer.end_offsets([partition]))[partition])
            async for messages in read_offset_range(consumer, partition, start, stop):
                yield messages

    async def _start_client(self, client: Any) -> Any:
        try:
            async with enforce_deadline():
                await client.start()
        except BaseException:
            self.discard_client(client)
            raise
        return client


async def send_messages(
    producer: AIOKafkaProducer,
    messages: Iterable[tuple[TopicPartition, MessageBatch]],
    transactional: bool,
    batch_limits: dict[str, int] | None = None,
) -> list[Any]:
    """Store `messages` in record batches, and return their receipts, the first batch's first.

    Parameters
    ----------
    producer : AIOKafkaProducer
        An idempotent producer.
    messages : iterable of tuple
        Each destination with its messages.
    transactional : bool
        Whether `producer` is in a transaction.
    batch_limits : dict of str to int, optional
        By topic name, the largest batch in bytes. If a topic rejects a batch of several records
        as too large, its limit is halved and the error is transient.
    """
    limits = {} if batch_limits is None else batch_limits
    queues = defaultdict(list)
    for partition, message_batch in messages:
        if message_batch.values:
            max_bytes = limits.get(partition.topic, BATCH_BYTES)
            batches = build_record_batches(*message_batch, transactional, max_bytes)
            queues[partition] += [(partition, batch) for batch in batches]
    # A batch waits for the previous one of its partition, so send to the partitions round-robin.
    sends = list(filter(None, chain.from_iterable(zip_longest(*queues.values()))))
    futures = []
    try:
        for (topic, index), batch in sends:
            futures.append(await producer.send_batch(batch, topic, partition=index))
        return await asyncio.shield(asyncio.gather(*futures))
    except KafkaError:
        for ((topic, _), batch), future in zip(sends, futures, strict=False):
            error = future.exception() if future.done() and not future.cancelled() else None
            is_too_large = isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError)
            if is_too_large and batch.record_count() > 1:
                limits[topic] = batch.size() // 2
                raise ConnectionError(f"{topic} needs smaller batches") from error
            if cause := describe_permanent_error(error):
                raise PermanentKafkaError(f"cannot write to {topic}: {cause}") from error
        raise


async def read_offset_range(
    consumer: AIOKafkaConsumer, partition: TopicPartition, start: int, stop: int
) -> AsyncIterator[list[Any]]:
    """Yield the committed messages from offset `start` to `stop`, in lists that may be empty."""
    consumer.seek(partition, start)
    consumer.resume(partition)
    position = start
    while position < stop:
        previous_position = position
        messages = []
        async with enforce_deadline():
            while position == previous_position:
                messages = (await consumer.getmany(partition, timeout_ms=10)).get(partition, [])
                position = await consumer.position(partition)
        yield messages if position <= stop else [item for item in messages if item.offset < stop]
    consumer.pause(partition)


async def _ignore_errors(stopping: Coroutine[Any, Any, None]) -> None:
    await asyncio.gather(stopping, return_exceptions=True)
