"""Injects faults into workers on real Kafka, then compares their output with an unbroken run.

    python tools/chaos.py [--readings N] [--kills N] [--brokers 3] [--seed N] [SETTING=VALUE ...]

The unbroken run is one engine per partition, given the same routed input and the same events (clock
ticks, cohort summaries, models). Both come from the journal, which is read before it is compacted.
"""

import argparse
import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from broker import Broker, Cluster
from chaos_input import InputMessage, InputProducer, generate_steps
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from output_oracle import OutputDifferences, compare_outputs
from workers import (
    SERVE_COMMAND,
    WorkerProcess,
    create_consumer,
    format_flags,
    read_topic,
    wait_until,
)

from driftband.streams.runtime.journal import JournalEntry

_SEND_DURATION_S = 4
"""How long input is sent around each fault."""
_EAGER_COMPACTION = {
    "cleanup.policy": "compact",
    "segment.ms": "2000",
    "min.compaction.lag.ms": "3000",
    "min.cleanable.dirty.ratio": "0.01",
    "delete.retention.ms": "5000",
}


class ChaosConfig(NamedTuple):
    """The size of a run and its faults. The defaults are the long form."""

    readings: int = 1_000_000
    series: int = 1000
    partitions: int = 6
    workers: int = 2
    kills: int = 20
    """Every other one targets a worker that is writing a checkpoint."""
    freezes: int = 4
    joins: int = 3
    """Each is followed, some time later, by a worker leaving on SIGTERM."""
    broker_restarts: int = 1
    """Each kills a random broker. A cluster also loses one near the end, which stays down."""
    compaction: bool = True
    """Whether to continue until compaction has been observed, and to kill a worker after that."""
    expansions: int = 2
    """Each adds a partition to the input topic."""
    disorder: bool = True
    """Whether some series are reordered, backlogged, unkeyed or sent with two partitioners."""
    seed: int = 0
    tolerance: float = 0
    """For a forecaster whose last digits depend on how its input is batched."""


SHORT_CONFIG = ChaosConfig(
    readings=24_000, series=60, partitions=3, kills=2, freezes=1, joins=1, expansions=1
)


class ChaosReport(NamedTuple):
    """The outcome of `run_chaos`."""

    differences: OutputDifferences
    checkpoint_count: int
    interrupted_checkpoint_count: int
    compacted_count: int
    """Records that compaction removed from the checkpoints topic."""
    failover_times_s: list[float]
    """From a kill until each of its partitions was served again."""
    restore_times_s: list[float]


def run_chaos(
    kafka: Broker | Cluster,
    prefix: str,
    config: ChaosConfig = SHORT_CONFIG,
    settings: Mapping[str, Any] | None = None,
    serve_command: Sequence[str] = SERVE_COMMAND,
) -> ChaosReport:
    """Run the faults of `config`. `settings` are the workers', by their config-file names."""
    defaults = {"broker": kafka.address, "prefix": prefix, "port": 0, "session_s": 6}
    settings = defaults | {"checkpoint_s": 4} | dict(settings or {})
    topics = {"readings": {}, "journal": _EAGER_COMPACTION, "checkpoints": _EAGER_COMPACTION}
    is_replicated = isinstance(kafka, Cluster)
    replicas, durability = (3, {"min.insync.replicas": "2"}) if is_replicated else (1, {})
    new_topics = [
        NewTopic(f"{prefix}.{topic}", config.partitions, replicas, config=options | durability)
        for topic, options in topics.items()
    ]
    admin = _create_admin_client(kafka)
    for future in admin.create_topics(new_topics).values():
        future.result()
    del admin
    with ExitStack() as stack:
        runner = _ChaosRunner(
            kafka, prefix, config, [*serve_command, *format_flags(settings)], stack
        )
        runner.run()
        compacted_count = runner.count_compacted_records()
    journal = runner.journal
    journals = {index: journal.entries[index] for index in range(config.partitions)}
    return ChaosReport(
        compare_outputs(kafka.address, settings, journals, config.tolerance),
        len(journal.completed_checkpoints),
        len(journal.started_checkpoints - journal.completed_checkpoints),
        compacted_count,
        runner.failover_times_s,
        [restore.duration_s for worker in runner.all_workers for restore in worker.restores],
    )


def _create_admin_client(kafka: Broker | Cluster) -> AdminClient:
    return AdminClient({"bootstrap.servers": kafka.address, "log_level": 0})


class _JournalReader(ExitStack):
    """Follows what the workers commit, and the checkpoints that they start to write."""

    def __init__(self, address: str, prefix: str) -> None:
        super().__init__()
        self.entries: dict[int, list[JournalEntry]] = defaultdict(list)
        self.input_offsets: Counter[int] = Counter()
        self.forwarded_offsets: Counter[int] = Counter()
        # These sets hold pairs of a partition and an offset in the checkpoints topic.
        self.started_checkpoints: set[tuple[int, int]] = set()
        self.completed_checkpoints: set[tuple[int, int]] = set()
        self.stored_records: set[tuple[int, int]] = set()
        self.checkpointing_partition: int | None = None
        """The partition that last started a checkpoint."""
        self.checkpoint_started = threading.Event()
        self._stopping = threading.Event()
        checkpoints = f"{prefix}.checkpoints"
        uncommitted = {"isolation.level": "read_uncommitted"}
        self._start_thread(
            create_consumer(address, f"{prefix}.journal", checkpoints), self._on_commit
        )
        self._start_thread(create_consumer(address, checkpoints, **uncommitted), self._on_write)
        self.callback(self._stopping.set)

    def _start_thread(self, consumer: Any, handle_message: Callable[[Any], None]) -> None:
        def read_messages() -> None:
            while (message := consumer.poll(1)) is not None or not self._stopping.is_set():
                if message is not None and not message.error() and message.value():
                    handle_message(message)
            consumer.close()

        thread = threading.Thread(target=read_messages, daemon=True)
        thread.start()
        self.callback(thread.join)

    def _on_commit(self, message: Any) -> None:
        partition = message.partition()
        if message.key() == b"head":
            record = json.loads(message.value())
            for index, offset in {partition: record["offset"], **record["added_offsets"]}.items():
                self.input_offsets[int(index)] = offset
            self.forwarded_offsets[partition] = record["buffer_position"].get("offset", 0)
            self.completed_checkpoints.add((partition, record["location"][0]))
            return
        self.stored_records.add((partition, message.offset()))
        if message.key().startswith(b"fact"):
            entry = msgspec.msgpack.decode(message.value(), type=JournalEntry)
            self.entries[partition].append(entry)

    def _on_write(self, message: Any) -> None:
        if message.key() in (b"chunk 0 0", b"chunk 1 0"):
            self.started_checkpoints.add((message.partition(), message.offset()))
            self.checkpointing_partition = message.partition()
            self.checkpoint_started.set()


class _ChaosRunner:
    def __init__(
        self,
        kafka: Broker | Cluster,
        prefix: str,
        config: ChaosConfig,
        command: list[str],
        stack: ExitStack,
    ) -> None:
        self.journal = stack.enter_context(_JournalReader(kafka.address, prefix))
        self.all_workers: list[WorkerProcess] = []
        self.failover_times_s: list[float] = []
        self._kafka = kafka
        self._prefix = prefix
        self._config = config
        self._command = command
        self._stack = stack
        self._random = random.Random(config.seed)
        self._live_workers: list[WorkerProcess] = []
        self._input_partition_count = config.partitions
        self._producer = InputProducer(kafka.address, f"{prefix}.readings")

    def run(self) -> None:
        config = self._config
        kills = [
            (self.kill_worker, self.kill_during_checkpoint)[i % 2] for i in range(config.kills)
        ]
        faults = [
            *kills[1:],
            *[self.freeze_worker] * config.freezes,
            *[self.add_or_remove_worker] * 2 * config.joins,
            *[self.restart_broker] * config.broker_restarts,
            *[self.add_input_partition] * config.expansions,
        ]
        self._random.shuffle(faults)
        if isinstance(self._kafka, Cluster):
            faults.append(self.kill_cluster_node)
        if config.compaction:
            faults.append(self.wait_for_compaction)
        faults += kills[:1]
        for _ in range(config.workers):
            self.start_worker()
        step_count = -(-config.readings // config.series)
        steps = generate_steps(config.series, step_count, config.seed, config.disorder)
        for inject_fault in faults:
            arguments = steps, step_count // (len(faults) + 1)
            sender = threading.Thread(target=self._send_steps, args=arguments)
            sender.start()
            time.sleep(self._random.uniform(0.2, 1.5))
            inject_fault()
            sender.join()
        for messages in steps:
            self._producer.send_messages(messages)
        self.wait_until_routed()
        self.wait_until_released()
        for worker in list(self._live_workers):
            self.stop_worker(worker)

    def start_worker(self) -> None:
        worker = self._stack.enter_context(WorkerProcess(self._command))
        self._live_workers.append(worker)
        self.all_workers.append(worker)
        wait_until(worker.ready, 900)

    def stop_worker(self, worker: WorkerProcess) -> None:
        self._live_workers.remove(worker)
        worker.stop_gracefully()

    def add_or_remove_worker(self) -> None:
        if len(self._live_workers) > self._config.workers:
            self.stop_worker(self._random.choice(self._live_workers))
        else:
            self.start_worker()

    def kill_worker(self, partition: int | None = None) -> None:
        """Kill the owner of `partition`, by default a random one, and wait for the failover."""
        owners = self._wait_for_owners()
        kill_time_s = time.monotonic()
        worker = owners[self._random.randrange(len(owners)) if partition is None else partition]
        worker.kill()
        self._live_workers.remove(worker)
        if not self._live_workers:
            self.start_worker()
        orphans = {index for index, owner in owners.items() if owner is worker}
        wait_until(
            lambda: self._are_ready() and orphans <= self._get_restore_delays(kill_time_s).keys()
        )
        self.failover_times_s += map(self._get_restore_delays(kill_time_s).__getitem__, orphans)
        if len(self._live_workers) < self._config.workers:
            self.start_worker()

    def kill_during_checkpoint(self) -> None:
        self._wait_for_owners()
        self.journal.checkpoint_started.clear()
        self.journal.checkpoint_started.wait(60)
        self.kill_worker(self.journal.checkpointing_partition)

    def freeze_worker(self) -> None:
        """Stop a worker until its partitions have moved, so that it resumes as a stale owner."""
        worker = self._random.choice(list(self._wait_for_owners().values()))
        freeze_time_s = time.monotonic()
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: self._get_restore_delays(freeze_time_s))
        time.sleep(self._random.uniform(0, 1))
        worker.send_signal(signal.SIGCONT)

    def add_input_partition(self) -> None:
        self._input_partition_count += 1
        admin = _create_admin_client(self._kafka)
        request = NewPartitions(f"{self._prefix}.readings", self._input_partition_count)
        for future in admin.create_partitions([request]).values():
            future.result()

    def restart_broker(self) -> None:
        if isinstance(self._kafka, Broker):
            self._kafka.stop()
            self._kafka.start()
            return
        self.kill_cluster_node().start()
        admin = _create_admin_client(self._kafka)

        def is_fully_replicated() -> bool:
            time.sleep(0.5)
            topics = admin.list_topics(timeout=60).topics.values()
            return all(len(p.isrs) == 3 for topic in topics for p in topic.partitions.values())

        wait_until(is_fully_replicated)

    def kill_cluster_node(self) -> Broker:
        """Kill a random broker, and wait until the workers have caught up without it."""
        assert isinstance(self._kafka, Cluster)
        broker = self._random.choice(self._kafka.brokers)
        broker.stop()
        self.wait_until_routed()
        return broker

    def wait_for_compaction(self) -> None:
        wait_until(lambda: time.sleep(0.5) or self.count_compacted_records())

    def count_compacted_records(self) -> int:
        stored_records = self.journal.stored_records.copy()
        remaining = read_topic(self._kafka.address, f"{self._prefix}.checkpoints")
        return len(stored_records - {(item.partition(), item.offset()) for item in remaining})

    def wait_until_routed(self) -> None:
        self._producer.flush()
        end_offsets = self._producer.end_offsets
        wait_until(lambda: self._are_ready() and self.journal.input_offsets >= end_offsets)

    def wait_until_released(self) -> None:
        def is_released() -> bool:
            time.sleep(1)  # For the markers of the last transactions.
            fragments = read_topic(self._kafka.address, f"{self._prefix}.forwarded")
            end_offsets = Counter({item.partition(): item.offset() + 1 for item in fragments})
            return self._are_ready() and self.journal.forwarded_offsets >= end_offsets

        wait_until(is_released)

    def _are_ready(self) -> bool:
        return all(worker.ready() for worker in self._live_workers)

    def _wait_for_owners(self) -> dict[int, WorkerProcess]:
        """Return the worker that last restored each partition, once all of those are running."""

        def find_owners() -> dict[int, WorkerProcess]:
            restores = [(item, worker) for worker in self.all_workers for item in worker.restores]
            restores.sort(key=lambda pair: pair[0])
            owners = {item.partition: worker for item, worker in restores}
            is_complete = len(owners) == self._config.partitions and self._are_ready()
            return owners if is_complete and set(owners.values()) <= set(self._live_workers) else {}

        return wait_until(find_owners)

    def _get_restore_delays(self, start_time_s: float) -> dict[int, float]:
        """Return the seconds from `start_time_s` until each partition was first restored."""
        restores = [item for worker in self._live_workers for item in worker.restores]
        return {
            partition: time_s - start_time_s
            for time_s, partition, _ in sorted(restores, reverse=True)
            if time_s > start_time_s
        }

    def _send_steps(self, steps: Iterator[list[InputMessage]], step_count: int) -> None:
        for _ in range(step_count):
            self._producer.send_messages(next(steps))
            time.sleep(_SEND_DURATION_S / step_count)


def main() -> None:
    """Run the long form on a new broker, and exit with status 1 if the output differs."""
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    for name, default in ChaosConfig._field_defaults.items():
        value_type = float if name == "tolerance" else int
        parser.add_argument(f"--{name.replace('_', '-')}", type=value_type, default=default)
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=1)
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE", help="for the workers")
    arguments = vars(parser.parse_args())
    settings = {"session_s": 10} | dict(pair.split("=", 1) for pair in arguments.pop("settings"))
    create_kafka = Cluster if arguments.pop("brokers") == 3 else Broker
    with tempfile.TemporaryDirectory() as directory, create_kafka(Path(directory)) as kafka:
        report = run_chaos(kafka, "chaos", ChaosConfig(**arguments), settings)
    print(report.differences)
    print(
        f"{report.checkpoint_count} checkpoints; {report.interrupted_checkpoint_count} interrupted."
    )
    print(f"Compaction removed {report.compacted_count} chunks and journal entries.")
    for name, times_s in ("Failover", report.failover_times_s), ("Restore", report.restore_times_s):
        print(f"{name}: median {statistics.median(times_s):.1f} s, longest {max(times_s):.1f} s.")
    sys.exit(not report.differences.is_empty)


if __name__ == "__main__":
    main()
