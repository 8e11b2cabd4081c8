"""Paths of 24 steps: coverage by step, joint bands, and CPU time and state size by horizon.

`python -m benchmarks.horizons` scores every series of both data sets, which takes several minutes.
"""

from typing import NamedTuple

import numpy as np

from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings

from .common import compute_geometric_mean, decode_payloads, measure_cpu_seconds, print_table
from .data_sets import load_data_set, run_engine
from .load_generator import LoadGenerator

HORIZON = 24
ALPHAS = (0.02, 0.1)
JOINT_RULES = ("copula", "bonferroni")
SAMPLE_SIZES = {"electricity_321": 40, "solar_50_cities": 4}
TIMED_SERIES_COUNT = 300
WARMUP_STEP_COUNT = 550
TIMED_INTERVAL_COUNT = 720_000


class PathMetrics(NamedTuple):
    """One series' results. A band is the per-step one, and then that of each of `JOINT_RULES`."""

    step_coverage: np.ndarray
    """Indexed by [step, alpha]."""
    path_coverage: np.ndarray
    """Indexed by [band, alpha]."""
    mean_width: np.ndarray
    """Indexed by [band, alpha]."""
    unnested_count: int


def reshape_to_paths(table, name, origins):
    """Return column `name` as [origin, step, alpha]. An origin is the reading before a path."""
    steps = np.arange(HORIZON)
    column = table[name].reshape(-1, HORIZON, len(np.unique(table["alpha"][:HORIZON])))
    return column[origins[:, None] + 1 + steps, steps]


def compute_path_metrics(series):
    origins = np.arange(series.scored_rows.start, len(series.value) - HORIZON)
    tables = [run_engine(series, horizon=HORIZON, alpha=ALPHAS, joint=rule) for rule in JOINT_RULES]

    def get_bounds(table, prefix):
        return [reshape_to_paths(table, prefix + side, origins) for side in ("lower", "upper")]

    bands = [get_bounds(tables[0], ""), *(get_bounds(table, "joint_") for table in tables)]
    lower, upper = np.swapaxes(bands, 0, 1)  # Each is [band, origin, step, alpha].
    value = reshape_to_paths(tables[0], "value", origins)
    is_covered = (lower <= value) & (value <= upper)
    return PathMetrics(
        step_coverage=is_covered[0].mean(0),
        path_coverage=is_covered.all(2).mean(1),
        mean_width=(upper - lower).mean((1, 2)),
        unnested_count=np.sum((np.diff(lower[0]) < 0) | (np.diff(upper[0]) > 0)),
    )


def measure_coverage(sample_sizes):
    step_rows = []
    path_rows = []
    for name, max_series in sample_sizes.items():
        metrics = [compute_path_metrics(series) for series in load_data_set(name, max_series)]
        stacked = PathMetrics(*map(np.array, zip(*metrics, strict=True)))
        for alpha_index, alpha in enumerate(ALPHAS):
            labels = [name, len(metrics), alpha]
            by_step = stacked.step_coverage[..., alpha_index].mean(0)
            coverages = (by_step[0], by_step[-1], by_step.min(), by_step.max())
            cells = [f"{coverage:.1%}" for coverage in coverages]
            step_rows.append([*labels, *cells, stacked.unnested_count.sum()])

            widths = stacked.mean_width[..., alpha_index]
            widths = widths[widths[:, 0] > 0]  # A constant series has zero width.
            ratios = map(compute_geometric_mean, widths.T / widths[:, 0])
            by_band = zip(stacked.path_coverage[..., alpha_index].mean(0), ratios, strict=True)
            cells = [f"{coverage:.1%} ({ratio:.2f})" for coverage, ratio in by_band]
            path_rows.append([*labels, *cells])
    labels = ["Data", "Series", "Alpha"]
    header = [*labels, "Step 1", "Step 24", "Lowest step", "Highest step", "Bands not nested"]
    print_table("Coverage by step", header, step_rows)
    header = [*labels, "Per-step bands", "CopulaCPTS", "Bonferroni"]
    print_table("Path coverage (and width relative to the per-step bands)", header, path_rows)


def measure_resources(**settings):
    """Return CPU µs per reading for the engine and from JSON to JSON, and kB per series."""
    load = LoadGenerator(TIMED_SERIES_COUNT)
    engine = Engine(EngineSettings(**settings))

    def generate_batches(step_count):
        payloads = load.generate_payloads(step_count * TIMED_SERIES_COUNT)
        starts = range(0, len(payloads), engine.batch_size)
        return [payloads[start : start + engine.batch_size] for start in starts]

    def process_payloads(payloads):
        encode_results(engine.process_records(*decode_payloads(payloads)), ())

    for payloads in generate_batches(WARMUP_STEP_COUNT):
        engine.process_records(*decode_payloads(payloads))
    process_payloads(generate_batches(1)[0])  # Loads the encoder's kernels.
    step_count = TIMED_INTERVAL_COUNT // (TIMED_SERIES_COUNT * engine.settings.horizon)
    engine_s = sum(
        measure_cpu_seconds(engine.process_records, *decode_payloads(payloads))
        for payloads in generate_batches(step_count)
    )
    json_s = sum(measure_cpu_seconds(process_payloads, b) for b in generate_batches(step_count))
    totals = [1e6 * engine_s / step_count, 1e6 * json_s / step_count]
    return np.array([*totals, engine.get_state_size_bytes() / 1000]) / TIMED_SERIES_COUNT


def compare_horizons():
    results = {
        "H = 1": measure_resources(),
        "H = 24": measure_resources(horizon=HORIZON),
        "H = 24, `--joint copula`": measure_resources(horizon=HORIZON, joint="copula"),
    }
    baseline = results["H = 1"]
    print_table(
        f"Resources with {TIMED_SERIES_COUNT} series (and relative to H = 1)",
        ["Settings", "Engine, µs", "JSON to JSON, µs", "State per series, kB"],
        [
            [name, *map("{:,.1f} ({:.1f}x)".format, amounts, amounts / baseline, strict=True)]
            for name, amounts in results.items()
        ],
    )


def main():
    compare_horizons()
    measure_coverage(SAMPLE_SIZES)


if __name__ == "__main__":
    measure_coverage({"electricity_321": 321, "solar_50_cities": 50})
