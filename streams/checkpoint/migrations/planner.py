"""Migrations of the operation planner's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import Arrays, change_fields

_QUEUE_DTYPE = np.dtype([("first", "i4"), ("last", "i4"), ("size", "i4")])
_PAIRING_DTYPE = np.dtype(
    [
        ("expected_backlog", "i4"),
        ("stable_count", "i2"),
        ("deviation_count", "i2"),
        ("timeout", "i2"),
        ("correction_age", "i2"),
        ("correction_sign", "i1"),
        ("follows_value", "?"),
        ("is_value_unpaired", "?"),
    ]
)
_ARRIVALS_DTYPE = np.dtype(
    [
        ("last_arrival", "i8"),
        ("arrival_interval", "i8"),
        ("min_interval", "i8"),
        ("min_interval_time", "i8"),
        ("count_at_gap", "i8"),
        ("behind_count", "i8"),
        ("behind_time", "i8"),
        ("behind_start_time", "i8"),
        ("behind_start_arrival", "i8"),
    ]
)
_REORDERING_DTYPE = np.dtype(
    [
        ("depth", "i2"),
        ("unfilled_count", "i2"),
        ("held_count", "i2"),
        ("first_held", "i4"),
        ("idle_ns", "i8"),
    ]
)
_HISTORY_DTYPE = np.dtype(
    [
        ("count", "i8"),
        ("retained_count", "i8"),
        ("is_tail_incomplete", "?"),
        ("nodes", _QUEUE_DTYPE),
        ("abandoned", _QUEUE_DTYPE),
        ("forgotten_until_ns", "i8"),
        ("eviction_cursor", "i4"),
        ("run_end", "i4"),
        ("run_length", "i4"),
        ("run_start_ns", "i8"),
        ("run_id", "i8"),
        ("recent", [("time", "i8"), ("value", "f8"), ("forecast", "f8")], 96),
    ],
    align=True,
)
_NODE_DTYPE = np.dtype(
    [
        ("time", "i8"),
        ("earlier", "i4"),
        ("later", "i4"),
        ("value", "f8"),
        ("forecast", "f8"),
        ("is_complete", "?"),
    ]
)
_SUPPLIED = 1


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Add the state of backtests, of forecasts with no time, and of late readings."""
    _add_supplied_forecast_state(arrays, settings["horizon"])
    _add_event_time_state(arrays)


def _add_event_time_state(arrays: Arrays) -> None:
    """Start each history at the series' clock: all readings up to it count as seen."""
    series = arrays["planner.series"] = change_fields(
        arrays["planner.series"],
        {
            "clock.jump_start_ns": None,
            "clock.jump_end_ns": None,
            "exact_match_count": "i2",
            "lookahead_steps": "i4",
            "arrivals": _ARRIVALS_DTYPE,
            "reordering": _REORDERING_DTYPE,
        },
    )
    histories = arrays["planner.histories"] = np.zeros(len(series), _HISTORY_DTYPE)
    histories["count"] = histories["is_tail_incomplete"] = series["clock"]["count"] > 0
    first_readings = histories["recent"][:, 0]
    first_readings["time"] = series["clock"]["last_time_ns"]
    first_readings["value"] = first_readings["forecast"] = np.nan
    arrays["planner.nodes"] = np.zeros(0, _NODE_DTYPE)
    arrays["planner.used_node_count"] = np.zeros(0, np.int64)
    arrays["planner.held_records"] = np.zeros(0, np.uint8)


def _add_supplied_forecast_state(arrays: Arrays, horizon: int) -> None:
    """Add deferred learning and pairing, and replace each calibrator's `fed` count by a time."""
    series = arrays["planner.series"] = change_fields(
        arrays["planner.series"],
        {"recent_times": _QUEUE_DTYPE, "has_matched": "?", "is_pooled": "?"},
    )
    fed_counts = arrays["planner.calibrator_queues"]["fed"]
    queues = arrays["planner.calibrator_queues"] = change_fields(
        arrays["planner.calibrator_queues"],
        {
            "fed": None,
            "deferred": _QUEUE_DTYPE,
            "scored_time": "i8",
            "has_scored": "?",
            "pairing": _PAIRING_DTYPE,
        },
    )
    arrays["planner.links"] = change_fields(
        arrays["planner.links"], {"value_count": "i8", "value": "f8", "has_interval": "?"}
    )

    blocks = series["block"][:, _SUPPLIED]
    slots = np.flatnonzero((blocks > 0) & (series["clock"]["count"] > 0))
    calibrator_indices = (blocks[slots, None] - 1) * horizon + np.arange(horizon)
    clocks = series["clock"][slots, None]
    # A calibrator that lacks the series' latest value may still receive it, and no earlier one.
    queues["scored_time"][calibrator_indices] = clocks["last_time_ns"] - (
        fed_counts[calibrator_indices] < clocks["count"]
    )
    queues["has_scored"][calibrator_indices] = True
    series["has_matched"][slots] = True
