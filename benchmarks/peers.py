"""Online methods of other libraries, on the same forecasts as `auto`.

They process one reading at a time in Python, so the input is a sample: the last 2,000 readings of
two series from each of four data sets. The first quarter calibrates, and the rest is scored.
"""

import sys
import warnings
from collections import defaultdict
from unittest import mock

import numpy as np

from .common import compute_geometric_mean, print_table
from .data_sets import average_scores, load_data_set, run_engine, score_intervals

# online_conformal imports this module, which fails on Python 3.14. SAOCP does not use it.
sys.modules["merlion.models.forecast.sklearn_base"] = mock.Mock()

try:
    import pandas as pd
    from mapie.regression import TimeSeriesRegressor
    from online_conformal.saocp import SAOCP
    from sklearn.linear_model import LinearRegression
except ImportError as error:
    print(f"Skipped: {error}. `make bench` installs the peers.")
    sys.exit()

DATA_SETS = ("solar_50_cities", "electricity_10_year", "exchange_rate", "beijing_air_pm25")
METHODS = ("auto", "MAPIE ACI", "MAPIE EnbPI", "SAOCP")
ALPHAS = (0.1, 0.01, 0.2)
SERIES_LENGTH = 2000
ACI_STEP_SIZE = 0.005


def compute_mapie_offsets(method, residuals, calibration_count):
    """Return offsets[side, step, alpha]. The targets are residuals, so the model is constant 0."""
    features = np.zeros((1, 1))
    levels = [1 - alpha for alpha in ALPHAS]
    regressor = TimeSeriesRegressor(LinearRegression().fit(features, [0]), method, cv="prefit")
    regressor.fit(features.repeat(calibration_count, 0), residuals[:calibration_count])
    offsets = np.zeros((2, len(residuals), len(ALPHAS)))
    for step in range(calibration_count, len(residuals)):
        _, bounds = regressor.predict(features, confidence_level=levels, allow_infinite_bounds=True)
        # Capping unbounded intervals at the largest residual so far favors MAPIE.
        max_residual = abs(residuals[:step]).max()
        offsets[:, step] = bounds[0].clip(-max_residual, max_residual)
        target = residuals[step : step + 1]
        if method == "aci":
            regressor.adapt_conformal_inference(features, target, ACI_STEP_SIZE, levels)
        regressor.update(features, target)
    return offsets


def compute_saocp_offsets(residuals, calibration_count):
    """Return offsets[side, step, alpha], with the scale that SAOCP derives from calibration."""
    radii = np.zeros((len(residuals), len(ALPHAS)))
    max_scale = abs(residuals[:calibration_count]).max() * 3**0.5
    zero_forecast = pd.Series([0.0])
    for alpha_index, alpha in enumerate(ALPHAS):
        predictor = SAOCP(None, None, coverage=1 - alpha, max_scale=max_scale)
        for step, residual in enumerate(residuals):
            radii[step, alpha_index] = predictor.predict(1)[1]
            predictor.update(pd.Series([residual]), zero_forecast, 1)
    return np.array([-radii, radii])


def compute_bounds(series):
    """Return bounds[method, side, step, alpha] for `METHODS`."""
    tables = [run_engine(series, alpha=(alpha,)) for alpha in ALPHAS]
    forecast = np.r_[series.value[0], tables[0]["forecast"][1:]]
    residuals = series.value - forecast
    calibration_count = series.scored_rows.start
    return [
        np.stack([[table["lower"], table["upper"]] for table in tables], axis=-1),
        forecast[:, None] + compute_mapie_offsets("aci", residuals, calibration_count),
        forecast[:, None] + compute_mapie_offsets("enbpi", residuals, calibration_count),
        forecast[:, None] + compute_saocp_offsets(residuals, calibration_count),
    ]


def score_data_set(name):
    """Return the average `Scores` by (method, alpha)."""
    scores = defaultdict(list)
    for full_series in load_data_set(name, max_series=2):
        series = full_series.get_tail(SERIES_LENGTH)
        for method, bounds in zip(METHODS, compute_bounds(series), strict=True):
            for alpha_index, alpha in enumerate(ALPHAS):
                lower, upper = bounds[..., alpha_index]
                scores[method, alpha].append(score_intervals(series, lower, upper, alpha))
    return {key: average_scores(series_scores) for key, series_scores in scores.items()}


def main():
    warnings.filterwarnings("ignore", module="mapie")
    results = {name: score_data_set(name) for name in DATA_SETS}
    for alpha in ALPHAS:
        rows = []
        ratios = defaultdict(list)
        for name, scores in results.items():
            row = [name]
            for method in METHODS:
                coverage, winkler = scores[method, alpha]
                ratios[method].append(winkler / scores["auto", alpha].winkler)
                row.append(f"{ratios[method][-1]:.2f} ({coverage:.1%})")
            rows.append(row)
        means = map(compute_geometric_mean, ratios.values())
        rows.append(["Geometric mean", *(f"{mean:.2f}" for mean in means)])
        title = f"Winkler score relative to `auto` (and coverage), at alpha {alpha}"
        print_table(title, ["Data", *METHODS], rows)
