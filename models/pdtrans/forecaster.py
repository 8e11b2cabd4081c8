"""Serves a trained PDTrans: one network for all series, and the recent values of each."""

import hashlib
from pathlib import Path
from typing import override

import numpy as np
import torch

from ...conformal.jit import Array, kernel
from ...conformal.rows import Rows, StateComponent
from ...conformal.typed_records import Struct, StructArray, create_dtype
from ..forecaster import Forecaster, Forecasts, Readings
from ..model_file import read_model_bytes
from .network import deserialize_network, encode_calendar
from .windows import WindowScale

INFERENCE_BATCH_SIZE = 64
"""Windows per forward pass. Rounding depends on this size, so the last pass is padded to it."""


class ValueHistory(Struct):
    """A ring buffer of a series' latest values."""

    count: int
    values: Array


class PDTransForecaster(Forecaster):
    """Forecasts with a trained network, on the CPU.

    A series has no forecast while it is shorter than the network's context, or constant over it.

    Parameters
    ----------
    path : Path
        The file that `driftband train pdtrans` wrote.
    horizon : int
        The number of steps to forecast, at most the trained horizon.
    """

    slow = True

    def __init__(self, path: Path, horizon: int) -> None:
        data = read_model_bytes(path)
        # Checkpoints store this exact string.
        self.identity = f"pdtrans with SHA-256 {hashlib.sha256(data).hexdigest()}"
        self.network = deserialize_network(data, str(path))
        shape = self.network.shape
        if horizon > shape.horizon:
            raise ValueError(
                f"{path} forecasts {shape.horizon} steps: train it with --horizon {horizon}"
            )
        self.series = Rows(create_dtype(ValueHistory, values=("f8", shape.context)))
        torch.set_num_threads(1)  # Workers scale by partition.

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"series": self.series}

    @override
    def forecast_many(self, readings: Readings, horizon: int) -> Forecasts:
        series = self.series.reach(int(readings.slot.max(initial=-1)) + 1)
        histories = _update_histories(series, readings, self.network.shape.context)
        scale = WindowScale.from_histories(histories)
        inputs = scale.standardize_values(histories), encode_calendar(readings.time)
        ready_rows = np.flatnonzero(~np.isnan(scale.deviation))
        components = np.full((3, len(histories), horizon), np.nan)
        with torch.inference_mode():
            for start in range(0, len(ready_rows), INFERENCE_BATCH_SIZE):
                rows = np.resize(
                    ready_rows[start : start + INFERENCE_BATCH_SIZE], INFERENCE_BATCH_SIZE
                )
                output = self.network(*(torch.from_numpy(array[rows]) for array in inputs))
                stacked = torch.stack((output.trend, output.season, output.sigma))
                components[:, rows] = stacked[..., :horizon].numpy()
        trend, season, sigma = components * scale.deviation
        trend += scale.mean
        return Forecasts(trend + season, sigma, {"trend": trend, "season": season})


@kernel
def _update_histories(series: StructArray[ValueHistory], readings: Readings, context: int) -> Array:
    """Store each reading, and return the `context` values that end with it, or zeros if fewer."""
    histories = np.zeros((len(readings.slot), context))
    for i in range(len(histories)):
        history = series[readings.slot[i]]
        history.values[history.count % context] = readings.value[i]
        history.count += 1
        if history.count >= context:
            for j in range(context):
                histories[i, j] = history.values[(history.count + j) % context]
    return histories
