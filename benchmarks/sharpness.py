"""The Winkler score of `auto` relative to the best peer pipeline, which is chosen in hindsight."""

from collections import defaultdict

import polars as pl

from .common import compute_geometric_mean, print_table
from .data_sets import (
    PRIMARY_SETS,
    SECONDARY_SETS,
    average_scores,
    load_data_set,
    run_engine,
    score_intervals,
)
from .pipelines import compute_peer_forecasts, compute_peer_offsets

ALPHAS = (0.1, 0.01, 0.2)
MAX_MISS_RATE_FACTOR = 1.2
"""A peer is eligible if its miss rate is at most this multiple of alpha."""


def find_best_peer(data_set, forecasts, alpha):
    """Return the name and Winkler score of the best eligible peer.

    `forecasts` holds the result of `compute_peer_forecasts` for each series of `data_set`.
    """
    scores = defaultdict(list)
    for series, series_forecasts in zip(data_set, forecasts, strict=True):
        for forecaster, forecast in series_forecasts.items():
            for method, (low, high) in compute_peer_offsets(series.value - forecast, alpha).items():
                bounds = forecast + low, forecast + high
                scores[f"{forecaster}, {method}"].append(score_intervals(series, *bounds, alpha))
    averages = {name: average_scores(series_scores) for name, series_scores in scores.items()}
    min_coverage = 1 - MAX_MISS_RATE_FACTOR * alpha
    eligible_names = [name for name in averages if averages[name].coverage >= min_coverage]
    best_name = min(eligible_names, key=lambda name: averages[name].winkler)
    return best_name, averages[best_name].winkler


def score_auto(data_set, alpha):
    tables = (run_engine(series, alpha=(alpha,)) for series in data_set)
    return average_scores(
        score_intervals(series, table["lower"], table["upper"], alpha)
        for series, table in zip(data_set, tables, strict=True)
    )


def print_comparison(title, data_set_names):
    rows = []
    ratios = defaultdict(list)
    for name in data_set_names:
        data_set = load_data_set(name)
        forecasts = [compute_peer_forecasts(series) for series in data_set]
        best_peers = {alpha: find_best_peer(data_set, forecasts, alpha) for alpha in ALPHAS}
        row = [name, best_peers[0.1][0]]
        for alpha, (_, peer_winkler) in best_peers.items():
            scores = score_auto(data_set, alpha)
            ratios[alpha].append(scores.winkler / peer_winkler)
            row.append(f"{ratios[alpha][-1]:.3f} ({scores.coverage:.1%})")
        rows.append(row)
    rows.append(["Geometric mean", "", *map(compute_geometric_mean, ratios.values())])
    print_table(title, ["Data", "Best peer at 0.1", *(f"Alpha {alpha}" for alpha in ALPHAS)], rows)


def compute_worst_hour_coverage(data_set):
    """Return the lowest coverage among the hours of the day."""
    tables = (run_engine(series) for series in data_set)
    outcomes = pl.concat(
        pl.DataFrame({name: table[name][series.scored_rows] for name in ("time", "covered")})
        for series, table in zip(data_set, tables, strict=True)
    )
    return outcomes.group_by(pl.col("time").dt.hour()).mean()["covered"].min()


def main():
    print_comparison("Winkler score relative to the best peer (and coverage)", PRIMARY_SETS)
    print_comparison("The same on the secondary sets", SECONDARY_SETS)
    nab_series = load_data_set("nab_real", max_series=100)
    data_sets = {
        "nyc_taxi": [series for series in nab_series if "nyc_taxi" in series.name],
        "electricity_10_year": load_data_set("electricity_10_year"),
    }
    rows = [[name, f"{compute_worst_hour_coverage(data):.1%}"] for name, data in data_sets.items()]
    print_table("Coverage at the worst hour of the day, alpha 0.1", ["Data", "Coverage"], rows)
