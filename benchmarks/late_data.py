"""The Winkler score of reordered and backlogged readings, relative to the same ones in order."""

import numpy as np

from driftband.conformal.metrics import compute_winkler_score
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.schema.results import concatenate_tables

from .common import build_records, compute_geometric_mean, print_table
from .data_sets import PRIMARY_SETS, SECONDARY_SETS, load_data_set

MAX_DISPLACEMENT = 4
BACKLOG_LENGTH = 400
LIVE_LENGTH = 10
ALPHA = 0.1


def score_in_order(series, order):
    """Return, by position in `series`, each reading's Winkler score, coverage and `late` flag."""
    records = build_records([series.name] * len(order), series.time[order], series.value[order])
    engine = Engine(EngineSettings())
    results = [
        engine.process_records(records._replace(arrival=np.maximum.accumulate(records.time))),
        engine.release_held_readings(),
    ]
    scored = concatenate_tables([part.scored for part in results])
    rows = np.argsort(scored["time"])
    assert np.array_equal(scored["time"][rows].view(np.int64), series.time), "lost or repeated"
    scores = compute_winkler_score(scored["lower"], scored["upper"], scored["value"], ALPHA)
    return scores[rows], scored["covered"][rows], scored["late"][rows]


def measure_series(series, rng):
    """Return the score ratio and late share under jitter, and the backlogs' ratio and coverage."""
    positions = np.arange(len(series.time))
    sorted_scores, _, _ = score_in_order(series, positions)

    keys = positions + rng.uniform(0, MAX_DISPLACEMENT + 1, len(positions))
    scores, _, is_late = score_in_order(series, np.argsort(keys))
    jitter_ratio = scores[series.scored_rows].mean() / sorted_scores[series.scored_rows].mean()

    # Outages at up to four positions. Each backlog follows a few live readings, and is sent twice.
    order = positions.tolist()
    is_backlog = np.zeros(len(positions), bool)
    last_start = len(positions) - BACKLOG_LENGTH - LIVE_LENGTH
    for start in range(last_start, len(positions) // 4, -max(len(positions) // 5, 600)):
        stop = start + BACKLOG_LENGTH
        is_backlog[start:stop] = True
        order[start : stop + LIVE_LENGTH] = order[stop : stop + LIVE_LENGTH] + 2 * order[start:stop]
    scores, is_covered, _ = score_in_order(series, np.array(order))
    backlog_ratio = scores[is_backlog].mean() / sorted_scores[is_backlog].mean()
    return jitter_ratio, is_late.mean(), backlog_ratio, is_covered[is_backlog].mean()


def main():
    rng = np.random.default_rng(0)
    rows = []
    for name in (*PRIMARY_SETS, *SECONDARY_SETS):
        measurements = [measure_series(series, rng) for series in load_data_set(name)]
        jitter_ratios, late_shares, backlog_ratios, coverages = zip(*measurements, strict=True)
        rows.append(
            [
                name,
                f"{compute_geometric_mean(jitter_ratios):.3f}",
                f"{np.mean(late_shares):.1%}",
                f"{compute_geometric_mean(backlog_ratios):.2f}",
                f"{np.mean(coverages):.1%}",
            ]
        )
    header = ["Data", "Jitter: score", "Served late", "Backlog: score", "Backlog: coverage"]
    print_table(__doc__, header, rows)


if __name__ == "__main__":
    main()
