"""The Winkler score of `auto` several steps ahead, relative to the best naive pipeline."""

from collections import defaultdict

import numpy as np
import polars as pl

from .common import compute_geometric_mean, print_table
from .data_sets import PRIMARY_SETS, average_scores, load_data_set, run_engine, score_intervals
from .pipelines import get_season_length

HORIZONS = (1, 6, 12, 24)
ALPHA = 0.1
SERIES_LENGTH = 5000
WINDOW = 500


def generate_naive_forecasts(series, horizon):
    """Yield the last value, and the values one and seven seasons ago with and without drift."""

    def get_lagged_values(lag):
        return series.value[np.maximum(np.arange(len(series.value)) - lag, 0)]

    yield get_lagged_values(horizon)
    for season_length in (get_season_length(series), 7 * get_season_length(series)):
        lag = -(-horizon // season_length) * season_length
        yield get_lagged_values(lag)
        yield get_lagged_values(lag) + get_lagged_values(horizon) - get_lagged_values(lag + horizon)


def score_best_peer(data_set, horizon):
    """Return the best Winkler score. Bands use only the residuals known at the forecast origin."""
    scores = defaultdict(list)
    for series in data_set:
        for peer_index, forecast in enumerate(generate_naive_forecasts(series, horizon)):
            residuals = pl.Series(series.value - forecast).shift(horizon)
            lower, upper = (
                forecast
                + residuals.rolling_quantile(level, "nearest", WINDOW, min_samples=1).to_numpy()
                for level in (ALPHA / 2, 1 - ALPHA / 2)
            )
            scores[peer_index].append(score_intervals(series, lower, upper, ALPHA))
    return min(average_scores(peer_scores).winkler for peer_scores in scores.values())


def score_auto(series):
    """Return the `Scores` of `series` for each of `HORIZONS`, by horizon."""
    table = run_engine(series, horizon=max(HORIZONS))
    lower, upper = (table[name].reshape(-1, max(HORIZONS)).T for name in ("lower", "upper"))
    return {
        horizon: score_intervals(series, lower[horizon - 1], upper[horizon - 1], ALPHA)
        for horizon in HORIZONS
    }


def main():
    rows = []
    ratios = defaultdict(list)
    for name in PRIMARY_SETS:
        data_set = [series.get_tail(SERIES_LENGTH) for series in load_data_set(name)]
        series_scores = [score_auto(series) for series in data_set]
        row = [name]
        for horizon in HORIZONS:
            average = average_scores(scores[horizon] for scores in series_scores)
            ratios[horizon].append(average.winkler / score_best_peer(data_set, horizon))
            row.append(f"{ratios[horizon][-1]:.2f} ({average.coverage:.1%})")
        rows.append(row)
    rows.append(["Geometric mean", *map(compute_geometric_mean, ratios.values())])
    header = ["Data", *(f"Step {horizon}" for horizon in HORIZONS)]
    print_table("Winkler score relative to the best naive pipeline (and coverage)", header, rows)
