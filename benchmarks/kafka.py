"""CPU time per reading on real Kafka, for default Driftband workers and for the baselines."""

from typing import NamedTuple

from .common import print_table
from .kafka_harness import KafkaHarness, start_broker
from .load_generator import SERIES_COUNT


class Scenario(NamedTuple):
    contender: str
    reading_count: int
    worker_count: int = 1
    is_keyed: bool = True


SCENARIOS = {
    "Driftband, with a dashboard open": Scenario("driftband", 1_200_000),
    "Driftband, two workers": Scenario("driftband", 1_200_000, worker_count=2),
    "Driftband, records with no key": Scenario("driftband", 1_200_000, is_keyed=False),
    "Tuned river pipeline": Scenario("tuned", 400_000),
    "Plain Faust agent": Scenario("plain", 30_000),
    "Transactional pass-through, no model": Scenario("pass-through", 1_200_000),
}


def measure_scenario(address, scenario):
    harness = KafkaHarness(address, scenario.contender, is_keyed=scenario.is_keyed)
    return harness.measure_backlog(scenario.reading_count, scenario.worker_count)


def main():
    with start_broker() as address:
        results = [measure_scenario(address, scenario) for scenario in SCENARIOS.values()]
    print_table(
        f"Worker CPU time per reading under a backlog, {SERIES_COUNT:,} series with full buffers",
        ["Contender", "µs", "Readings/s", "Relative to Driftband"],
        [
            [name, result.cpu_s * 1e6, f"{result.rate:,.0f}", result.cpu_s / results[0].cpu_s]
            for name, result in zip(SCENARIOS, results, strict=True)
        ],
    )
