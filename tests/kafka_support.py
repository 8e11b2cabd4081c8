"""Administers Kafka with an independent client, and runs workers in this process."""

import asyncio
import json
import time
from collections import defaultdict
from contextlib import asynccontextmanager

import confluent_kafka
from confluent_kafka import admin
from support import wait_until

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.runtime.service import Service

TIMEOUT_S = 90


def create_admin_client(kafka):
    return admin.AdminClient({"bootstrap.servers": kafka.address, "log_level": 0})


def create_topic(kafka, topic, partitions=1, **config):
    client = create_admin_client(kafka)
    client.create_topics([admin.NewTopic(topic, partitions, config=config)])[topic].result()
    wait_until(lambda: topic in client.list_topics().topics)


def add_partitions(kafka, topic, total_count):
    client = create_admin_client(kafka)
    client.create_partitions([admin.NewPartitions(topic, total_count)])[topic].result()
    wait_until(lambda: len(client.list_topics().topics[topic].partitions) == total_count)


def delete_topic(kafka, topic):
    client = create_admin_client(kafka)
    client.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in client.list_topics().topics)


def get_topic_config(kafka, topic):
    """Return the settings that the topic overrides."""
    client = create_admin_client(kafka)
    [future] = client.describe_configs([admin.ConfigResource("topic", topic)]).values()
    source = admin.ConfigSource.DYNAMIC_TOPIC_CONFIG.value
    return {name: entry.value for name, entry in future.result().items() if entry.source == source}


def produce_messages(kafka, topic, pairs, partition=-1, **options):
    options |= {"bootstrap.servers": kafka.address, "log_level": 0}
    producer = confluent_kafka.Producer(options)
    for key, value in pairs:
        producer.produce(topic, value, key, partition)
    assert producer.flush(60) == 0


def produce_readings(kafka, topic, records):
    produce_messages(kafka, topic, [(record["series"], json.dumps(record)) for record in records])


class InProcessWorker:
    def __init__(self, settings):
        self.transport = create_transport(ServeSettings.from_flat(**settings))
        self.service = Service(self.transport)
        self.service.listeners.append(self._collect_outputs)
        self.outputs = defaultdict(list)
        self.task = asyncio.create_task(self._serve())

    async def wait_until(self, condition):
        """Raise the worker's error if it stops first."""
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert not self.task.done(), self.task.result()
            assert time.monotonic() < deadline, "timed out"
            await asyncio.sleep(0.02)

    async def wait_for_output(self, name, count):
        await self.wait_until(lambda: len(self.outputs[name]) >= count)

    async def _serve(self):
        async with self.transport:
            await self.service.run()

    def _collect_outputs(self, result):
        for name, messages in result.outputs.items():
            self.outputs[name] += map(json.loads, messages.values)


@asynccontextmanager
async def run_worker(**settings):
    """Yield a worker once it is ready. It must stop cleanly after the block."""
    worker = InProcessWorker(settings)
    try:
        await worker.wait_until(lambda: worker.transport.is_ready)
        yield worker
    finally:
        worker.service.stopping.set()
        await asyncio.wait_for(worker.task, TIMEOUT_S)


def serve_until(output, count, **settings):
    """Run a worker until it has published `count` messages on `output`. Return all outputs."""

    async def serve():
        async with run_worker(**settings) as worker:
            await worker.wait_for_output(output, count)
        return worker.outputs

    return asyncio.run(serve())
