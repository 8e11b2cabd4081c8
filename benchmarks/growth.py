"""One worker's CPU time, memory and startup time by number of series, on real Kafka."""

from .common import print_table
from .kafka_harness import KafkaHarness, start_broker

READING_COUNT = 1_200_000
SERIES_COUNTS = (1, 100, 10_000, 100_000)


def main():
    with start_broker() as address:
        harness = KafkaHarness(address, "driftband", 0)
        with harness.run_workers():
            base_bytes = harness.get_resident_bytes()
        rows = [["0", "", base_bytes // 2**20, "", harness.startup_s, harness.startup_cpu_s]]
        for series_count in SERIES_COUNTS:
            harness = KafkaHarness(address, "driftband", series_count)
            result = harness.measure_backlog(READING_COUNT)
            bytes_per_series = (result.resident_bytes - base_bytes) // series_count
            rows.append(
                [
                    f"{series_count:,}",
                    result.cpu_s * 1e6,
                    result.resident_bytes // 2**20,
                    f"{bytes_per_series:,}" if series_count >= 10_000 else "",
                    harness.startup_s,
                    harness.startup_cpu_s,
                ]
            )
    print_table(
        "CPU time, memory, and the time to start and restore every partition",
        ["Series", "µs per reading", "Resident MB", "Bytes per series", "Start, s", "Start, CPU s"],
        rows,
    )
