"""Replaces two released workers one at a time under load, on real Kafka, and checks the output.

    python tools/rolling_upgrade.py PATH/TO/RELEASED/driftband [--foreign-topic] [--kill]

Afterwards it rolls the state back, and checks that the release continues from it.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from broker import Broker
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from workers import SERVE_COMMAND, WorkerProcess, format_flags, read_topic, wait_until

from driftband.streams.transports.kafka.rollback import roll_back_state
from driftband.streams.transports.kafka.settings import KafkaSettings

PARTITION_COUNT = 4
DEVICE_COUNT = 20
FIELDS = ("pressure", "temperature")
SERIES_COUNT = DEVICE_COUNT * len(FIELDS)
STEPS_PER_S = 10
WARMUP_STEP_COUNT = 200
"""Sent at once at the start, so that every series is calibrated before the upgrade."""
PHASE_DURATION_S = 3
START_TIME_S = 1_750_000_000
STEP_S = 60
START_TIMEOUT_S = 900

type Row = dict[str, Any]


class LoadThread(threading.Thread):
    """Sends random walks to `topic`: native records, or with `is_foreign` a message per device."""

    def __init__(self, address: str, topic: str, is_foreign: bool) -> None:
        super().__init__(daemon=True)
        self.step_count = 0
        self._topic = topic
        self._is_foreign = is_foreign
        self._stopping = threading.Event()
        self._producer = Producer({"bootstrap.servers": address, "enable.idempotence": True})

    def run(self) -> None:
        """Send a step at a time until `stop` is called."""
        random = np.random.default_rng(0)
        levels = np.zeros((DEVICE_COUNT, len(FIELDS)))
        while self.step_count < WARMUP_STEP_COUNT or not self._stopping.wait(1 / STEPS_PER_S):
            levels += random.normal(size=levels.shape)
            for device, values in enumerate(levels.round(4).tolist()):
                self._send_readings(f"pump-{device}", dict(zip(FIELDS, values, strict=True)))
            self.step_count += 1
        self._producer.flush()

    def stop(self) -> None:
        """Stop sending, and wait until all is stored."""
        self._stopping.set()
        self.join()

    def _send_readings(self, device: str, values: dict[str, float]) -> None:
        timestamp = {"time": START_TIME_S + STEP_S * self.step_count}
        if self._is_foreign:
            self._producer.produce(
                self._topic, json.dumps({"id": device} | timestamp | values), device
            )
            return
        for field, value in values.items():
            record = {"series": f"{device}/{field}", "value": value} | timestamp
            self._producer.produce(self._topic, json.dumps(record), f"{device}/{field}")


def find_faults(
    intervals: list[Row], adjustments: list[Row], rejects: list[Row], step_count: int
) -> list[str]:
    """Describe each way in which the output for `step_count` readings per series is wrong."""
    faults = [f"a reading was rejected: {row}" for row in rejects]
    published_bounds = {(row["series"], row["lower"], row["upper"]) for row in intervals}
    interval_counts = Counter(row["series"] for row in intervals if not row.get("reissued"))
    by_series = defaultdict(list)
    for row in adjustments:
        by_series[row["series"]].append(row)
    if len(by_series) != SERIES_COUNT:
        faults.append(f"{len(by_series)} series have adjustments, expected {SERIES_COUNT}")
    # A series' first reading has no adjustment, because no interval preceded it.
    expected_times_s = [START_TIME_S + STEP_S * step for step in range(1, step_count)]
    for series, rows in by_series.items():
        if interval_counts[series] != step_count:
            faults.append(f"{series}: {interval_counts[series]} intervals, expected {step_count}")
        if [datetime.fromisoformat(row["time"]).timestamp() for row in rows] != expected_times_s:
            faults.append(f"{series}: {len(rows)} adjustments, not one per reading in order")
        if any(row["status"] != "calibrated" for row in rows[WARMUP_STEP_COUNT - 2 :]):
            faults.append(f"{series}: warming after its first {WARMUP_STEP_COUNT} readings")
        faults += [
            f"{series}: the bounds for {row['time']} were never published"
            for row in rows
            if (series, row["lower"], row["upper"]) not in published_bounds
        ]
    return faults


def run_upgrade(
    address: str, prefix: str, executable: Path, is_foreign: bool, should_kill: bool
) -> list[str]:
    """Upgrade from the release at `executable`, roll back, and return the faults found.

    Parameters
    ----------
    is_foreign : bool
        Whether the input is another application's topic, read with `--topic`.
    should_kill : bool
        Whether released workers get SIGKILL instead of SIGTERM, so that they leave no checkpoint.
    """
    topic = f"plant.{prefix}" if is_foreign else f"{prefix}.readings"
    settings = {"broker": address, "prefix": prefix, "port": 0}
    if is_foreign:
        settings |= {"topic": topic, "name_path": "id"}
    admin = AdminClient({"bootstrap.servers": address})
    admin.create_topics([NewTopic(topic, PARTITION_COUNT)])[topic].result()
    released_command = [str(executable), "serve", *format_flags(settings)]
    load = LoadThread(address, topic, is_foreign)

    def read_output(name: str) -> list[Row]:
        return [json.loads(item.value() or "") for item in read_topic(address, f"{prefix}.{name}")]

    def wait_for_adjustments(workers: list[WorkerProcess], count: int) -> None:
        def is_complete() -> bool:
            time.sleep(1)
            return (
                all(item.ready() for item in workers) and len(read_output("adjustments")) >= count
            )

        wait_until(is_complete)

    with ExitStack() as stack:

        def start_worker(command: list[str]) -> WorkerProcess:
            worker = stack.enter_context(WorkerProcess(command))
            wait_until(worker.ready, START_TIMEOUT_S)
            return worker

        workers = [start_worker(released_command) for _ in range(2)]
        load.start()
        wait_for_adjustments(workers, SERIES_COUNT * WARMUP_STEP_COUNT)
        for index, worker in enumerate(workers):
            if should_kill:
                worker.kill()
            else:
                worker.stop_gracefully()
            workers[index] = start_worker([*SERVE_COMMAND, *format_flags(settings)])
            time.sleep(PHASE_DURATION_S)
            wait_for_adjustments(workers, SERIES_COUNT * load.step_count)
        load.stop()
        wait_for_adjustments(workers, SERIES_COUNT * (load.step_count - 1))
        for worker in workers:
            worker.stop_gracefully()
        intervals, adjustments, rejects = map(read_output, ("intervals", "adjustments", "rejects"))
        reissued_count = sum("reissued" in row for row in intervals)
        print(f"{SERIES_COUNT * load.step_count} readings; {reissued_count} intervals reissued.")
        faults = find_faults(intervals, adjustments, rejects, load.step_count)

        asyncio.run(roll_back_state(KafkaSettings(broker=address, prefix=prefix)))
        worker = start_worker(released_command)

        def has_repeated_last_step() -> bool:
            time.sleep(1)
            counts = Counter(row["time"] for row in read_output("adjustments"))
            return worker.ready() and counts[max(counts)] == 2 * SERIES_COUNT

        wait_until(has_repeated_last_step)
        repeated_count = len(read_output("adjustments")) - len(adjustments)
        print(f"After the rollback, the release served {repeated_count} readings again.")
        if sum(row["status"] == "warming" for row in read_output("adjustments")) != sum(
            row["status"] == "warming" for row in adjustments
        ):
            faults.append("a series was warming after the rollback")
    return faults


def main() -> None:
    """Run the upgrade on a new broker, and exit with status 1 if there are faults."""
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("executable", type=Path, help="the released driftband command")
    parser.add_argument("--foreign-topic", action="store_true", help="read input with --topic")
    parser.add_argument("--kill", action="store_true", help="stop released workers with SIGKILL")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Broker(Path(directory)) as kafka:
        faults = run_upgrade(
            kafka.address, "upgrade", arguments.executable, arguments.foreign_topic, arguments.kill
        )
    print("\n".join(faults[:20]) or "Nothing was lost, repeated or scored on unpublished bounds.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
