"""The input of the chaos run: random walks, delivered in all the ways that real producers do."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Producer

MAX_DISPLACEMENT_STEPS = 3
_MAX_QUEUED_MESSAGES = 50_000


class Delivery(IntEnum):
    """How a series is sent. With disorder, series i has the member i modulo their count."""

    KEYED = 0
    MIXED_PARTITIONERS = 1
    UNKEYED = 2
    REORDERED = 3
    BACKLOG = 4


class InputMessage(NamedTuple):
    """A message, and the librdkafka partitioner that sends it."""

    key: str | None
    value: str | None
    partitioner: str = "consistent_random"


def generate_steps(
    series_count: int, step_count: int, seed: int, has_disorder: bool
) -> Iterator[list[InputMessage]]:
    """Yield the messages of each step: a reading per series, and one invalid or repeated message.

    The series are in three cohorts, and the noise of every tenth grows in the last quarter.
    """
    random = np.random.default_rng(seed)
    levels = np.zeros(series_count)
    outage = range(step_count // 3, step_count // 2)
    scheduled = defaultdict(list)
    for step in range(step_count):
        noise = random.normal(size=series_count)
        noise[::10] *= 1.5 ** np.clip(step - step_count * 3 // 4, 0, 30)
        levels += noise
        displacements = random.integers(MAX_DISPLACEMENT_STEPS + 1, size=series_count).tolist()
        for index, value in enumerate(levels.round(4).tolist()):
            record = {"series": f"s{index}", "time": 1_750_000_000 + 60 * step, "value": value}
            message = InputMessage(f"s{index}", json.dumps(record | {"cohort": f"c{index % 3}"}))
            send_step = step
            match index % len(Delivery) if has_disorder else Delivery.KEYED:
                case Delivery.MIXED_PARTITIONERS if step % 2:
                    message = message._replace(partitioner="murmur2_random")
                case Delivery.UNKEYED:
                    message = message._replace(key=None)
                case Delivery.REORDERED:
                    send_step += displacements[index]
                case Delivery.BACKLOG if step in outage:
                    send_step = outage.stop + 10
            scheduled[min(send_step, step_count - 1)].append(message)
        messages = scheduled.pop(step, [])
        if step and messages:
            repeated = messages[step % len(messages)]
            invalid_values = repeated.value, None, '{"value":'
            messages.append(repeated._replace(value=invalid_values[step % 3]))
        yield messages


class InputProducer:
    """Sends `InputMessage`s to `topic` at the broker `address`."""

    def __init__(self, address: str, topic: str) -> None:
        self.end_offsets: Counter[int] = Counter()
        """By partition, the offset after the last message that was acknowledged."""
        self._topic = topic
        options = {
            "bootstrap.servers": address,
            "enable.idempotence": True,
            "topic.metadata.refresh.interval.ms": 1000,
            "sticky.partitioning.linger.ms": 0,
            "log_level": 0,
        }
        self._producers = {
            partitioner: Producer(options | {"partitioner": partitioner})
            for partitioner in ("consistent_random", "murmur2_random")
        }

    def send_messages(self, messages: list[InputMessage]) -> None:
        """Queue `messages`, and wait while too many are unacknowledged."""
        for key, value, partitioner in messages:
            producer = self._producers[partitioner]
            producer.produce(self._topic, value, key, on_delivery=self._on_delivery)
        for producer in self._producers.values():
            producer.poll(0)
            while len(producer) > _MAX_QUEUED_MESSAGES:
                producer.poll(0.1)

    def flush(self) -> None:
        """Wait until every message is acknowledged."""
        for producer in self._producers.values():
            producer.flush()

    def _on_delivery(self, error: object, message: Any) -> None:
        if error:
            raise RuntimeError(f"a reading was not stored: {error}")
        partition = message.partition()
        self.end_offsets[partition] = max(self.end_offsets[partition], message.offset() + 1)
