"""The twelve peer pipelines: four forecasters, each with three interval methods."""

import numba
import numpy as np
from river import stats, time_series

from driftband.conformal import Calibrators
from driftband.conformal.numerics.time_bins import DAY_NS

WINDOW = 200
ACI_STEP_SIZE = 0.01


def get_season_length(series):
    """Return the number of readings in a day or, for daily data, in a week."""
    steps_per_day = round(DAY_NS / np.median(np.diff(series.time)))
    return steps_per_day if steps_per_day > 1 else 7


def compute_peer_forecasts(series):
    """Return each peer forecaster's one-step forecasts, by name."""
    values = series.value
    season_length = get_season_length(series)
    previous = np.r_[values[0], values[:-1]]
    holt_winters = time_series.HoltWinters(0.7, 0.001, 0.3, season_length)
    return {
        "last value": previous,
        "seasonal": previous + np.r_[np.zeros(season_length), (values - previous)[:-season_length]],
        "SNARIMAX": compute_river_forecasts(time_series.SNARIMAX(3, 1, 0), values, 2),
        "HoltWinters": compute_river_forecasts(holt_winters, values, season_length + 1),
    }


def compute_peer_offsets(residuals, alpha):
    """Return each peer method's lower and upper offsets from the forecast, by name."""
    aci_radii = compute_aci_radii(abs(residuals), alpha)
    slots = np.zeros(len(residuals), int)
    nexcp_radii = Calibrators("nexcp", alpha).calibrate_many(slots, 0.0, residuals).upper
    return {
        "jackknife": compute_jackknife_offsets(residuals, alpha),
        "ACI": (-aci_radii, aci_radii),
        "NexCP": (-nexcp_radii, nexcp_radii),
    }


def compute_river_forecasts(model, values, warmup_length):
    """Return one-step forecasts. The first `warmup_length` repeat the previous value."""
    forecasts = np.r_[values[0], values[:-1]]
    for index, value in enumerate(values.tolist()):
        if index >= warmup_length:
            forecasts[index] = model.forecast(1)[0]
        model.learn_one(value)
    return np.nan_to_num(forecasts).clip(-1e20, 1e20)


def compute_jackknife_offsets(residuals, alpha):
    offsets = np.zeros((2, len(residuals)))
    for side_offsets, level in zip(offsets, (alpha / 2, 1 - alpha / 2), strict=True):
        quantile = stats.RollingQuantile(level, WINDOW)
        for index, residual in enumerate(residuals[:-1].tolist(), 1):
            quantile.update(residual)
            side_offsets[index] = quantile.get()
    return offsets


@numba.njit
def compute_aci_radii(scores, alpha):
    """Return ACI's radii. Capping them at the window's largest score favors this peer."""
    radii = np.zeros(len(scores))
    miss_rate = alpha
    for index in range(1, len(scores)):
        window = scores[max(index - WINDOW, 0) : index]
        rank = min(max(int(np.ceil((1 - miss_rate) * (len(window) + 1))), 1), len(window))
        radii[index] = np.partition(window, rank - 1)[rank - 1]
        miss_rate += ACI_STEP_SIZE * (alpha - (scores[index] > radii[index]))
    return radii
