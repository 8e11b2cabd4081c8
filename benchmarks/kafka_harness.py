"""Runs a contender on real Kafka, with prepared topics, input and state."""

import asyncio
import re
import sys
import tempfile
import threading
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import urlopen

import aiokafka
import numpy as np
import psutil
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient

from driftband.streams.app.serve import ServeSettings
from driftband.streams.checkpoint.format import encode_chunks, write_chunks
from driftband.streams.checkpoint.restore import create_snapshot
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.schema.results import filter_rows
from driftband.streams.transports.kafka.clients import ClientFactory, send_messages
from driftband.streams.transports.kafka.partition import KafkaPartition
from driftband.streams.transports.kafka.settings import KafkaSettings
from driftband.streams.transports.kafka.shared_state import SharedState
from driftband.streams.transports.kafka.topics import prepare_topics
from tools.broker import Broker
from tools.workers import SERVE_COMMAND, WorkerProcess, format_flags, wait_until

from .load_generator import SERIES_COUNT, LoadGenerator, encode_table

PARTITION_COUNT = KafkaSettings().partitions
SEND_BATCH_SIZE = 50_000
TIMEOUT_S = 900


class Progress(NamedTuple):
    """The number of intervals written, with the workers' CPU time and the monotonic clock."""

    output_count: int
    cpu_s: float
    clock_s: float


class BacklogResult(NamedTuple):
    """CPU seconds per reading, readings per second, and the workers' final resident memory."""

    cpu_s: float
    rate: float
    resident_bytes: int


@contextmanager
def start_broker():
    """Run a broker on loopback, and yield its address."""
    with tempfile.TemporaryDirectory() as directory, Broker(Path(directory)) as broker:
        yield broker.address


class KafkaHarness:
    """Creates topics under a new prefix, sends readings, and runs a contender's workers.

    Parameters
    ----------
    address : str
        The broker's HOST:PORT.
    contender : str
        "driftband", or a name in `benchmarks.contenders`.
    series_count : int
        The number of interleaved series.
    is_keyed : bool
        If False, readings have no key, and each series moves to the next partition at each step.
    """

    def __init__(self, address, contender, series_count=SERIES_COUNT, is_keyed=True):
        self.address = address
        self.prefix = f"bench-{uuid.uuid4().hex[:8]}"
        self.load = LoadGenerator(series_count)
        self.sent_count = 0
        self.series_partitions = np.array(
            [zlib.crc32(name.encode()) % PARTITION_COUNT for name in self.load.series_names], int
        )
        """The partition to which librdkafka's default partitioner assigns each series."""
        self._is_keyed = is_keyed
        self._offset_reader = Consumer(
            {"bootstrap.servers": address, "group.id": "unused", "log_level": 0}
        )
        self._settings = KafkaSettings(broker=address, prefix=self.prefix)
        if contender == "driftband":
            flags = format_flags({"broker": address, "prefix": self.prefix, "port": 0})
            self._command = [*SERVE_COMMAND, *flags]
        else:
            arguments = [contender, address, self.prefix]
            self._command = [sys.executable, "-m", "benchmarks.contenders", *arguments]
        asyncio.run(self._prepare_topics(with_state=contender == "driftband"))

    @contextmanager
    def run_workers(self, worker_count=1):
        """Run workers during the block, which starts when all are ready."""
        start_s = time.monotonic()
        with ExitStack() as stack:
            self._workers = [
                stack.enter_context(WorkerProcess(self._command)) for _ in range(worker_count)
            ]
            wait_until(self.check_workers_ready, TIMEOUT_S)
            self.startup_s = time.monotonic() - start_s
            self._processes = [psutil.Process(worker.pid) for worker in self._workers]
            self.startup_cpu_s = self.get_cpu_seconds()
            yield

    def check_workers_ready(self):
        """Return whether every worker is ready. Raise `RuntimeError` if one has exited."""
        return all(worker.ready() for worker in self._workers)

    def get_resident_bytes(self):
        return sum(process.memory_info().rss for process in self._processes)

    def get_cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)

    def get_output_count(self):
        """Return the number of intervals plus commit markers, under 0.1% of a backlog's output."""
        topic = f"{self.prefix}.intervals"
        return sum(
            self._offset_reader.get_watermark_offsets(TopicPartition(topic, partition_id))[1]
            for partition_id in range(PARTITION_COUNT)
        )

    def send_readings(self, reading_count):
        asyncio.run(self._send_readings(self.sent_count + reading_count))

    def wait_for_outputs(self, min_count):
        """Wait until `min_count` intervals have been written, and return the `Progress`."""
        deadline_s = time.monotonic() + TIMEOUT_S
        while (output_count := self.get_output_count()) < min_count:
            self.check_workers_ready()
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"{output_count} of {min_count} intervals in {TIMEOUT_S} s")
            time.sleep(0.05)
        return Progress(output_count, self.get_cpu_seconds(), time.monotonic())

    def measure_backlog(self, reading_count, worker_count=1):
        """Process a backlog, excluding its first fifth from the timing, then delete the topics."""
        self.send_readings(reading_count)
        with self.run_workers(worker_count), self._poll_dashboard():
            start = self.wait_for_outputs(reading_count // 5)
            end = self.wait_for_outputs(reading_count)
            resident_bytes = self.get_resident_bytes()
        self.delete_topics()
        output_count, cpu_s, elapsed_s = np.subtract(end, start)
        return BacklogResult(cpu_s / output_count, output_count / elapsed_s, resident_bytes)

    def delete_topics(self):
        admin = AdminClient({"bootstrap.servers": self.address})
        topics = [name for name in admin.list_topics().topics if name.startswith(self.prefix)]
        for deletion in admin.delete_topics(topics).values():
            deletion.result()
        self._offset_reader.close()

    @contextmanager
    def _poll_dashboard(self):
        """Send the requests of an open dashboard each second, if the contender has one."""
        paths = ("api/overview", f"api/series?name={self.load.series_names[0]}", "metrics")
        stop_event = threading.Event()

        def send_requests(url):
            while not stop_event.wait(1):
                for path in paths:
                    with suppress(HTTPError):  # The series may not have been processed yet.
                        urlopen(f"{url}/{path}").read()

        with ThreadPoolExecutor() as executor:
            urls = re.findall(r"Dashboard: (\S+)", "".join(self._workers[0].log))
            futures = [executor.submit(send_requests, url) for url in urls]
            try:
                yield
            finally:
                stop_event.set()
            for future in futures:
                future.result()

    async def _send_readings(self, total_count):
        topic = self._settings.get_topic_name("readings")
        series_count = len(self.series_partitions)
        # Unkeyed readings are merged by Kafka timestamp, so those are sent one step at a time.
        batch_size = SEND_BATCH_SIZE if self._is_keyed else series_count
        async with AsyncExitStack() as stack:
            producer = await ClientFactory(self._settings).create_producer()
            stack.push_async_callback(producer.stop)
            while self.sent_count < total_count:
                table = self.load.generate_table(min(total_count - self.sent_count, batch_size))
                partitions = np.resize(self.series_partitions, len(table["time"]))
                if not self._is_keyed:
                    partitions = (partitions + self.sent_count // series_count) % PARTITION_COUNT
                batches = []
                for partition_id in range(PARTITION_COUNT):
                    batch = encode_table(filter_rows(table, partitions == partition_id))
                    if not self._is_keyed:
                        batch = batch._replace(keys=[None] * len(batch.keys))
                    batches.append((aiokafka.TopicPartition(topic, partition_id), batch))
                await send_messages(producer, batches, transactional=False)
                self.sent_count += len(partitions)

    async def _prepare_topics(self, with_state):
        """Create the topics and, if `with_state`, each partition's claims and checkpoint."""
        clients = ClientFactory(self._settings)
        topic_sizes = await prepare_topics(clients)
        if with_state:
            shared = SharedState(clients, {})
            owners = zip(self.load.series_names, self.series_partitions.tolist(), strict=True)
            async with shared.mirror_topics():
                await shared.claim_series(dict(owners))
                for partition_id in np.unique(self.series_partitions).tolist():
                    await self._write_checkpoint(partition_id, clients, shared, topic_sizes)
        await clients.close()

    async def _write_checkpoint(self, partition_id, clients, shared, topic_sizes):
        series_indices = np.flatnonzero(self.series_partitions == partition_id)
        engine = self.load.create_engine(EngineSettings(), series_indices)
        with tempfile.TemporaryDirectory() as directory:
            state_path = Path(directory, "state")
            write_chunks(state_path, encode_chunks(create_snapshot(engine)))
            settings = ServeSettings.from_flat(load_state=state_path)
            partition = KafkaPartition(
                partition_id,
                clients,
                shared,
                topic_sizes,
                asyncio.Lock(),
                settings.processing,
                settings.durability,
            )
            await partition.restore_state()
            partition.close()
