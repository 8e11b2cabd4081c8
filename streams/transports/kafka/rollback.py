"""Makes the state from before a migration current again, so that the previous release can run."""

import asyncio
import time
from typing import Any

import msgspec
from aiokafka import TopicPartition, errors

from ...runtime.journal import CommitRecord
from ...schema.errors import CheckpointError
from ...schema.messages import MessageBatch
from .aiokafka_internals import install_patches
from .clients import ClientFactory, send_messages
from .errors import enforce_deadline
from .partition import COMMIT_RECORD_KEY, copy_messages
from .settings import KafkaSettings
from .topics import BACKUP_TOPIC

_GROUP_POLL_INTERVAL_S = 0.5


async def roll_back_state(settings: KafkaSettings) -> list[int]:
    """Copy each partition's backup to the state topics, and return the partitions that had one.

    Input that was processed after the migration is then processed again. Repeating the call is
    safe, also after an interruption.

    Raises
    ------
    CheckpointError
        If a worker is running, or there is no backup.
    """
    install_patches()
    clients = ClientFactory(settings)
    backup_topic = settings.get_topic_name(BACKUP_TOPIC)
    forwarded_topic = settings.get_topic_name("forwarded")
    admin = await clients.create_admin_client()
    try:
        await clients.metadata.connect()
        topics = await clients.metadata.describe_topics([backup_topic, forwarded_topic])
        await _wait_for_empty_group(admin, settings)
        indices = sorted(topics[backup_topic].leaders) if backup_topic in topics else []
        records = {index: await _restore_backup(clients, index) for index in indices}
        versions = {index: record.version for index, record in records.items() if record}
        if not versions:
            raise CheckpointError(f"the topic {backup_topic} is missing or empty")
        # Version 1 predates forwarding, so a later upgrade would forward the same input again.
        if set(versions.values()) == {1} and forwarded_topic in topics:
            async with enforce_deadline():
                deletion: Any = await admin.delete_topics([forwarded_topic])
                [(_, code)] = deletion.topic_error_codes
                if code:
                    raise errors.for_code(code)(forwarded_topic)
        return list(versions)
    finally:
        clients.discard_client(admin)
        await clients.close()


async def _wait_for_empty_group(admin: Any, settings: KafkaSettings) -> None:
    """Wait for the members to go: a worker that was killed stays one until its session expires."""
    deadline = time.monotonic() + 2 * settings.session_s
    while time.monotonic() < deadline:
        async with enforce_deadline():
            [response] = await admin.describe_consumer_groups([settings.prefix])
        if not response.to_object()["groups"][0]["members"]:
            return
        await asyncio.sleep(_GROUP_POLL_INTERVAL_S)
    raise CheckpointError(f"stop all workers with --prefix {settings.prefix} first")


async def _restore_backup(clients: ClientFactory, partition_id: int) -> CommitRecord | None:
    backup, checkpoints, journal = (
        TopicPartition(clients.settings.get_topic_name(topic), partition_id)
        for topic in (BACKUP_TOPIC, "checkpoints", "journal")
    )
    start, stop = (await clients.get_offset_ranges([backup]))[backup]
    # A backup ends with its commit record. Use the last one that is complete.
    record_offsets = [start - 1]
    stored_record = None
    async for messages in clients.read_messages(backup, start, stop):
        for message in messages:
            if message.key == COMMIT_RECORD_KEY:
                record_offsets.append(message.offset)
                stored_record = message.value
    if stored_record is None:
        return None
    transactional_id = clients.settings.get_transactional_id(partition_id)
    producer = await clients.create_producer(transactional_id=transactional_id)

    async def commit_batch(partition: TopicPartition, batch: MessageBatch) -> int:
        async with enforce_deadline(), producer.transaction():
            return (await send_messages(producer, [(partition, batch)], True))[0].offset

    try:
        offsets = [
            await commit_batch(checkpoints, copy_messages(messages))
            async for messages in clients.read_messages(
                backup, record_offsets[-2] + 1, record_offsets[-1]
            )
            if messages
        ]
        fields = msgspec.json.decode(stored_record)
        fields["location"][0] = offsets[0]
        await commit_batch(
            journal, MessageBatch([COMMIT_RECORD_KEY], [msgspec.json.encode(fields)])
        )
    finally:
        clients.discard_client(producer)
    return CommitRecord.from_json(stored_record)
