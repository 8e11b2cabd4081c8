"""A worker's memory and CPU time over a long run. `make bench` does not include it.

python -m benchmarks.soak [SERIES_COUNT [READING_COUNT]]
"""

import sys

from driftband.streams.runtime.journal import CommitRecord
from tools.workers import create_consumer

from .common import print_table
from .kafka_harness import PARTITION_COUNT, KafkaHarness, start_broker

BACKLOG_SIZE = 500_000
COMMIT_RECORD_KEY = b"head"


def run_soak(address, series_count=100_000, reading_count=20_000_000):
    """Yield a table row after each tenth of `reading_count`."""
    harness = KafkaHarness(address, "driftband", series_count)
    journal = create_consumer(address, f"{harness.prefix}.journal")
    checkpoint_times_s = set()
    with harness.run_workers():
        harness.send_readings(BACKLOG_SIZE)
        current = harness.wait_for_outputs(0)
        for tenth in range(1, 11):
            previous = current
            while (expected_count := harness.sent_count) <= reading_count * tenth // 10:
                harness.send_readings(BACKLOG_SIZE)
                current = harness.wait_for_outputs(expected_count)
                checkpoint_times_s |= {
                    CommitRecord.from_json(message.value()).checkpoint_time_s
                    for message in journal.consume(10**6, 0)
                    if message.key() == COMMIT_RECORD_KEY
                }
            if output_count := current.output_count - previous.output_count:
                yield (
                    f"{current.output_count:,}",
                    (current.cpu_s - previous.cpu_s) / output_count * 1e6,
                    harness.get_resident_bytes() // 2**20,
                    len(checkpoint_times_s) - PARTITION_COUNT,  # Less the initial checkpoints.
                )
    journal.close()


if __name__ == "__main__":
    with start_broker() as broker_address:
        print_table(
            "One worker under a backlog",
            ["Readings", "µs per reading", "Resident MB", "Checkpoints"],
            run_soak(broker_address, *map(int, sys.argv[1:])),
        )
