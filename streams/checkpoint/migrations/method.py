"""Migrations of the interval method's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import Arrays, change_fields

_SENTINEL = [("value", "f8"), ("share", "f4"), ("reading_index", "u4")]


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """For `auto`: add the outlier fields, preserve each status, and index columns by state."""
    if settings["method"] != "auto":
        return
    states = arrays["method.calibrator_states"] = change_fields(
        arrays["method.calibrator_states"],
        {"residual_stats.sentinel": _SENTINEL, "residual_stats.small_error_run": "i8"},
    )
    # The warm-up was 30 readings at every horizon, and is now 12 more for each further step.
    counts = states["residual_stats"]["count"]
    counts += (counts >= 30) * 12 * (np.arange(len(states)) % settings["horizon"])
    key = "method.corrector.states.rows"
    arrays[key] = change_fields(arrays[key], {"sentinel": _SENTINEL, "small_error_run": "i8"})
    row_indices = arrays.pop("method.corrector.row_indices")
    state_indices = row_indices["state_index"].copy()
    column_indices = np.zeros((len(arrays[key]), 66), np.int32)
    column_indices[state_indices[state_indices > 0]] = row_indices["column_indices"][
        state_indices > 0
    ]
    arrays["method.corrector.state_indices"] = state_indices
    arrays["method.corrector.column_indices"] = column_indices
