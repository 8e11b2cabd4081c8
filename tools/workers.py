"""Runs workers as processes, and reads topics with an independent client."""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Message, TopicPartition

SERVE_COMMAND = (sys.executable, "-m", "driftband.streams.cli", "serve")


def wait_until[Result](condition: Callable[[], Result], timeout_s: float = 300) -> Result:
    """Return the first true result of `condition`, or raise `TimeoutError` after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {condition.__qualname__}")
        time.sleep(0.02)
    return result


def format_flags(settings: Mapping[str, Any]) -> list[str]:
    """Return the command-line flags for `settings`, which have their config-file names."""
    return [
        f"--{name.replace('_', '-')}" + ("" if item is True else f"={item}")
        for name, value in settings.items()
        for item in (value if isinstance(value, list | tuple) else [value])
    ]


class PartitionRestore(NamedTuple):
    """A worker's report that it has started to serve a partition."""

    monotonic_time_s: float
    partition: int
    duration_s: float


class WorkerProcess(subprocess.Popen[str]):
    """Runs `command`, and keeps its `log` and the `restores` that the log reports."""

    def __init__(self, command: Sequence[str]) -> None:
        super().__init__(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self.log: list[str] = []
        self.restores: list[PartitionRestore] = []
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def ready(self) -> bool:
        """Return whether it has become ready. Raises `RuntimeError` if it has exited."""
        if self.poll() is not None:
            self._log_reader.join()
            raise RuntimeError(
                f"a worker exited with status {self.returncode}:\n{''.join(self.log[-300:])}"
            )
        return "Ready.\n" in self.log

    def stop_gracefully(self) -> None:
        """Send SIGTERM. Raises `RuntimeError` unless it was running and exits with status 0."""
        self.ready()
        self.terminate()
        if self.wait(120):
            self.ready()

    def __exit__(self, *_: object) -> None:
        """Kill the process."""
        self.kill()
        self.wait()

    def _read_log(self) -> None:
        for line in self.stderr or ():
            self.log.append(line)
            if match := re.match(r"Serving partition (\d+) .* after (\S+) s", line):
                restore = PartitionRestore(time.monotonic(), int(match[1]), float(match[2]))
                self.restores.append(restore)


def create_consumer(address: str, *topics: str, **options: Any) -> Consumer:
    """Return a consumer at the start of `topics`. By default it reads committed messages only."""
    defaults = {
        "bootstrap.servers": address,
        "group.id": "unused",
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 50,
        "fetch.queue.backoff.ms": 5,
        "reconnect.backoff.max.ms": 500,
        "log_level": 0,
    }
    consumer = Consumer(defaults | options)
    metadata = consumer.list_topics(timeout=60).topics
    consumer.assign(
        [
            TopicPartition(topic, index, OFFSET_BEGINNING)
            for topic in topics
            for index in metadata[topic].partitions
        ]
    )
    return consumer


def read_topic(address: str, topic: str) -> Iterator[Message]:
    """Yield the messages that are committed in `topic` now."""
    consumer = create_consumer(address, topic, **{"enable.partition.eof": True})
    try:
        unread = {item.partition for item in consumer.assignment()}
        while unread:
            for message in consumer.consume(10_000, 0.05):
                if not (error := message.error()):
                    yield message
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
    finally:
        consumer.close()
