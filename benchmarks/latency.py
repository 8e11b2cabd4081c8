"""The time from a reading to its visible interval on real Kafka, and that of a pass-through."""

import threading
import time

import numpy as np
from confluent_kafka import Producer

from tools.workers import create_consumer

from .common import print_table
from .kafka_harness import KafkaHarness, start_broker

LOADS = ((10, 60), (20_000, 20))
"""Pairs of readings per second and duration in seconds."""
WARMUP_LOAD = (10_000, 3)
"""Reaches every series, and warms up the broker."""
PERCENTILES = (50, 99)


def measure_latency(harness, producer, consumer, rate, duration_s):
    """Return `PERCENTILES` of the milliseconds until `consumer` receives a reading's interval.

    Readings are sent as a Poisson process. The first tenth is excluded.
    """
    count = rate * duration_s
    messages = harness.load.generate_messages(count)[:count]
    schedule_s = np.random.default_rng(0).exponential(1 / rate, count).cumsum()
    send_times_s = np.zeros(count)

    def send_messages():
        start_s = time.monotonic()
        sent_count = 0
        while sent_count < count:
            time.sleep(max(start_s + schedule_s[sent_count] - time.monotonic(), 0.005))
            now_s = time.monotonic()
            due_count = np.searchsorted(schedule_s, now_s - start_s)
            for key, value in messages[sent_count:due_count]:
                producer.produce(f"{harness.prefix}.readings", value, key)
            producer.poll(0)
            send_times_s[sent_count:due_count] = now_s
            sent_count = due_count

    sender = threading.Thread(target=send_messages)
    sender.start()
    receipts = []
    while len(receipts) < count:
        if (first_message := consumer.poll(1)) is not None:
            received = [first_message, *consumer.consume(10_000, 0)]
            now_s = time.monotonic()
            receipts += [(message.partition(), now_s) for message in received]
        harness.check_workers_ready()
    sender.join()
    producer.flush()

    # Within a partition, the nth interval belongs to the nth reading.
    output_partitions, output_times_s = np.array(receipts).T
    input_order = np.resize(harness.series_partitions, count).argsort(kind="stable")
    receive_times_s = np.empty(count)
    receive_times_s[input_order] = output_times_s[output_partitions.argsort(kind="stable")]
    return np.percentile((receive_times_s - send_times_s)[count // 10 :], PERCENTILES) * 1000


def measure_contender(address, contender):
    """Return the latency percentiles for each of `LOADS`, concatenated."""
    harness = KafkaHarness(address, contender)
    producer = Producer({"bootstrap.servers": address, "linger.ms": 1})
    consumer = create_consumer(address, f"{harness.prefix}.intervals", **{"fetch.wait.max.ms": 500})
    with harness.run_workers():
        measure_latency(harness, producer, consumer, *WARMUP_LOAD)
        latencies_ms = [measure_latency(harness, producer, consumer, *load) for load in LOADS]
    consumer.close()
    harness.delete_topics()
    return np.concatenate(latencies_ms)


def main():
    with start_broker() as address:
        baseline_ms = measure_contender(address, "pass-through")
        driftband_ms = measure_contender(address, "driftband")
    print_table(
        "Milliseconds from a reading to its visible interval",
        ["Contender", *(f"p{p} at {rate:,}/s" for rate, _ in LOADS for p in PERCENTILES)],
        [
            ["Driftband", *driftband_ms],
            ["Pass-through", *baseline_ms],
            ["Ratio", *(driftband_ms / baseline_ms)],
        ],
    )
