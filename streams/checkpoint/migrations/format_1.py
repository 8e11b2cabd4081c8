"""Translates the names of a format-1 snapshot to those of schema version 1. Its tables are frozen.

Each table is keyed by format-1 names: a state key, or the dotted path of a field.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from .arrays import Arrays, rename_fields

DEFAULT_SETTINGS: dict[str, Any] = {
    "horizon": 1,
    "forecaster": "builtin",
    "alpha": [0.1],
    "method": "auto",
    "score": "lac",
    "joint": None,
    "model": None,
    "feedback": False,
    "max_series": 1_000_000,
    "expire_days": 90,
    "false_alert_every": 10_000_000,
    "zone": None,
}
"""The value of each engine setting that a format-1 snapshot does not store."""

_KEYS = {
    "roster.series": "registry.series_names",
    "roster.cohorts": "registry.cohort_names",
    "roster.cohort": "registry.cohort_indices",
    "roster.feature_keys": "registry.feature_keys",
    "roster.idle": "registry.idle_ns",
    "ledger.series": "planner.series",
    "ledger.lanes": "planner.calibrator_queues",
    "ledger.links": "planner.links",
    "ledger.spare_blocks": "planner.free_blocks",
    "method.lanes": "method.calibrator_states",
    "method.corrector.places": "method.corrector.row_indices",
    "method.corrector.states.taken": "method.corrector.states.allocated",
    "method.corrector.columns.taken": "method.corrector.columns.allocated",
    "method.pools": "method.cohort_memories",
    "monitor.groups.guests": "monitor.groups.remote_members",
    "monitor.groups.alone": "monitor.groups.series_alerts",
    "monitor.groups.held": "monitor.groups.suppressed_alerts",
    "monitor.groups.groups": "monitor.groups.cohort_alerts",
    "monitor.groups.ended": "monitor.groups.resolved_ranges",
    "cohorts.ranking.pools": "cohorts.ranking.trees",
    "cohorts.ranking.guests": "cohorts.ranking.remote_entries",
    "uncertainty.usual": "uncertainty.baseline_spreads",
    "uncertainty.echoes": "uncertainty.original_forecasts",
    "bands": "pending.bands",
    "notes": "pending.contexts",
    "extras": "pending.correction_contexts",
    "last_tick": "engine.last_tick_ns",
    "forecaster.stand_in.series": "forecaster.fallback.series",
    "joint.lanes": "joint.calibrator_states",
    "joint.tickets": "joint.predictions",
    "method.scores.pools": "method.scores.trees",
    "method.scores.guests": "method.scores.remote_entries",
    "method.scores.rings": "method.scores.ring_buffers",
    "method.ranking.pools": "method.ranking.trees",
    "method.ranking.guests": "method.ranking.remote_entries",
    "method.stores": "method.memories",
}

_COMMON_FIELDS = {
    "ledger.series": {
        "clock.now": "last_time_ns",
        "clock.left": "jump_start_ns",
        "clock.landed": "jump_end_ns",
        "clock.stray": "rejected_time_ns",
        "clock.strayed": "has_rejected_time",
        "clock.cadence.usual": "sampling_interval_ns",
        "patience": "fallback_countdown",
    },
    "method.levels": {
        "low": "lower_adjustment",
        "high": "upper_adjustment",
        "scored": "scored_count",
    },
    "method.corrector.places": {"state": "state_index", "columns": "column_indices"},
    "method.corrector.states.rows": {
        "surprise": "kernel_residual",
        "spread": "kernel_spread",
        "usual_spread": "baseline_spread",
        "usual_error": "baseline_error",
        "moves": "nonzero_count",
        "trust": "shrinkage",
        "trust.agreement": "sum_xy",
        "trust.boldness": "sum_xx",
        "admitted": "selected_terms",
        "model": "regression",
        "analogues": "kernel_regression",
        "daily": "daily_profile",
    },
    "method.corrector.columns.rows": {
        "last": "last_value",
        "step": "mean_change",
        "evidence": "product_sums",
        "variance": "squared_product_sums",
        "axis.seen": "count",
        "axis.metric": "metric_weight",
        "axis.slope": "mean_square_gradient",
    },
    "method.pools": {"memory": "score_buffer", "memory.cells": "buffer_indices"},
    "monitor.detectors.series": {
        "tests.fall": "drawdown",
        "tests.readings": "run_length",
        "ranks": "rank_histogram",
        "ranks.floor": "bin_offset",
        "runs": "autocorrelations",
        "runs.echo": "rank_ewma",
        "runs.settled": "baseline_covariance",
        "swell": "diurnal_scale",
        "swell.wave": "coefficients",
        "swell.now": "log_scale",
        "swell.ranks": "rank_sum",
        "swell.readings": "reading_count",
        "usual": "baseline_means",
        "habit": "diurnal_peak_log_evidence",
        "peak": "peak_evidence",
        "step": "sampling_interval_ns",
        "recent": "recent_error",
        "shock": "transient_bound",
        "side": "last_sign",
    },
    "monitor.silence.series": {
        "quiet": "silence_ns",
        "longest": "longest_gap_ns",
        "habitual": "recurring_gap_ns",
    },
    "monitor.groups.members": {"suspected": "pending_times"},
    "monitor.groups.guests": {"suspected": "pending_times"},
    "cohorts.ranking.pools": {"own": "local_size"},
    "cohorts.ranking.nodes": {"spare": "next_free"},
    "cohorts.ranking.guests": {"pool": "tree_index"},
    "cohorts.ranking.members": {"pool": "tree_index", "counted": "is_counted"},
    "classifiers.clocks": {
        "now": "last_time_ns",
        "left": "jump_start_ns",
        "landed": "jump_end_ns",
        "stray": "rejected_time_ns",
        "strayed": "has_rejected_time",
        "cadence.usual": "sampling_interval_ns",
    },
    "uncertainty.usual": {"first": "first_spread"},
    "uncertainty.echoes": {"moved": "is_recentered"},
    "forecaster.errors": {"wait": "steps_remaining", "square": "mean_square"},
    "joint.series": {
        "memory": "score_buffer",
        "memory.cells": "buffer_indices",
        "values": "value_count",
    },
    "joint.lanes": {
        "memory": "score_buffer",
        "memory.cells": "buffer_indices",
        "usual": "baseline_width",
    },
    "joint.paths": {"rarity": "surprisal", "steps": "step_count"},
    "joint.tickets": {"unit": "scale"},
    "method.scores.pools": {"own": "local_size"},
    "method.scores.nodes": {"spare": "next_free"},
    "method.scores.guests": {"pool": "tree_index"},
    "method.ranking.pools": {"own": "local_size"},
    "method.ranking.nodes": {"spare": "next_free"},
    "method.ranking.guests": {"pool": "tree_index"},
    "method.ranking.members": {"pool": "tree_index", "counted": "is_counted"},
    "method.stores": {"residuals.cells": "buffer_indices"},
}

_METHOD_KINDS = {
    "auto": "auto",
    "ncp": "ncp",
    "hopcpt": "hopcpt",
    "split": "windowed",
    "enbpi": "windowed",
    "nexcp": "windowed",
    "aci": "windowed",
    "pid": "windowed",
    "cohort": "cohort",
    "tqa-b": "cohort",
    "tqa-e": "cohort",
}
_FIELDS_BY_METHOD_KIND = {
    "auto": {
        "method.lanes": {
            "model.size": "scale_regression",
            "model.skew": "skew_weights",
            "model.hopfield.memory": "score_buffer",
            "model.hopfield.memory.cells": "buffer_indices",
            "past": "residual_stats",
            "past.moves": "nonzero_count",
            "past.wild": "consecutive_outlier_count",
            "past.fast": "fast_ewma",
            "past.medium": "medium_ewma",
            "past.slow": "slow_ewma",
            "past.peak": "decayed_peak",
            "past.last": "last_residual",
            "past.signed": "residual_ewma",
            "past.ties": "tie_rate",
            "past.mean": "value_mean",
            "past.range": "value_deviation",
            "past.times": "last_times",
            "past.gap": "log_gap_ewma",
            "past.spread": "log_spread_ewma",
            "past.spreads": "spread_count",
            "past.support.last": "last_value",
            "past.support.lowest": "minimum",
            "past.support.highest": "maximum",
            "past.support.grid": "grid_step",
            "past.support.lowest_hits": "minimum_count",
            "past.support.highest_hits": "maximum_count",
            "past.support.on_grid": "on_grid_count",
            "past.support.grids": "grid_attempt_count",
            "past.daily": "daily_profile",
            "past.weekly": "weekly_profile",
        },
        "notes": {
            "context": "scale_features",
            "centre": "center",
            "below": "lower_scale",
            "above": "upper_scale",
            "largest": "max_scale",
        },
        "extras": {
            "width": "query_size",
            "unit": "scale",
            "recalled": "kernel_estimate",
            "spread": "kernel_spread",
            "point": "query",
        },
    },
    "windowed": {"method.lanes": {"cells": "buffer_indices"}},
    "cohort": {"method.lanes": {"run": "run_length"}},
    "hopcpt": {"method.lanes": {"latest": "lagged_values"}},
    "ncp": {
        "method.lanes": {
            "positions.cells": "buffer_indices",
            "centre": "center",
            "value": "last_value",
            "residual": "last_residual",
            "decayed": "decayed_residual",
        },
        "notes": {"unit": "extrapolation_scale"},
    },
}
"""For the keys whose dtype depends on the method."""

_BUILTIN_KEYS = ("forecaster.series", "forecaster.stand_in.series")
_BUILTIN_FIELDS = {
    "path.near": "short_term_level",
    "path.surprise": "seasonal_residual",
    "fading": "excess_decay",
    "excesses": "excess_count",
    "fast": "fast_ewma",
    "slow": "slow_ewma",
    "usual_error": "baseline_error",
    "range": "level_deviation",
    "moves": "nonzero_count",
    "expected": "predicted_change",
    "unit": "scale",
    "noise": "noise_sd",
    "trust": "shrinkage",
    "trust.agreement": "sum_xy",
    "trust.boldness": "sum_xx",
    "model": "regression",
    "period.steps": "length",
    "daily": "daily_profile",
    "daily.change": "mean_change",
    "daily.size": "mean_absolute_change",
    "daily.level": "mean_level",
    "daily.seen": "count",
    "weekly": "weekly_profile",
    "weeks": "weekly_counts",
}

_RIVER_KEY = "forecaster.model.series"
_RIVER_DTYPE_NAMES = ("count", "born", "failures", "worked")
_RIVER_FIELDS = {"born": "start_index", "failures": "failure_count", "worked": "has_succeeded"}

_COHORT_ALERTS_KEY = "monitor.groups.groups"
_COHORT_ALERT_FIELDS = {"patience": "timeout_ns", "unchanged": "unchanged_ns"}


def translate_names(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Rename the keys and fields of `arrays` in place. No array data is copied.

    Parameters
    ----------
    arrays : dict of str to ndarray
        The arrays of a format-1 snapshot. Those of a user's forecaster keep their names.
    settings : mapping
        The snapshot's settings, completed by `DEFAULT_SETTINGS`.
    """
    fields_by_key = (
        _COMMON_FIELDS
        | _FIELDS_BY_METHOD_KIND[_METHOD_KINDS[settings["method"]]]
        | dict.fromkeys(_BUILTIN_KEYS, _BUILTIN_FIELDS)
    )
    # A `python:` forecaster can be a river model too, so the settings do not tell.
    if _RIVER_KEY in arrays and arrays[_RIVER_KEY].dtype.names == _RIVER_DTYPE_NAMES:
        fields_by_key[_RIVER_KEY] = _RIVER_FIELDS
    for key in fields_by_key.keys() & arrays.keys():
        arrays[key] = rename_fields(arrays[key], fields_by_key[key])

    if _COHORT_ALERTS_KEY in arrays:
        cohort_alerts = {
            alert_key: {_COHORT_ALERT_FIELDS.get(name, name): entry[name] for name in entry}
            for alert_key, entry in msgspec.json.decode(arrays[_COHORT_ALERTS_KEY].data).items()
        }
        arrays[_COHORT_ALERTS_KEY] = np.frombuffer(msgspec.json.encode(cohort_alerts), np.uint8)

    arrays.update({_KEYS[key]: arrays.pop(key) for key in _KEYS.keys() & arrays.keys()})
