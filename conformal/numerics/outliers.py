"""Detectors for outliers that would otherwise corrupt an estimate of scale."""

from typing import Protocol

import numpy as np

from ..jit import Array, kernel
from ..typed_records import Float32, Struct, UInt32, create_dtype

OUTLIER_RATIO = 12.0
"""Tuned. An error beyond this multiple of the mean absolute error is an outlier."""
MAX_SENTINEL_SHARE, MAX_ZERO_SHARE = 0.2, 0.08
"""Tuned. A constant that occurs more often, per other reading, is a state of the series. Zero has
the lower limit because it is often a real state, such as a shop's sales on one day a week."""
SENTINEL_SHARE_RATE = 0.005
"""Tuned. The weight of one reading in that share."""
SENTINEL_PRIOR_READINGS = 40
"""Tuned. Readings added to a new series' count, so that a few early sentinels fit the limit."""

STARTUP_MOVES = 20
"""Tuned. A scale estimated from at most this many errors may be due to an initial outlier."""
INFLATION_RATIO, INFLATION_RUN_LENGTH = 16.0, 3
"""Tuned. The scale is inflated if it is this many times each of so many consecutive errors, or
the product of those ratios times a single error."""


class Sentinel(Struct):
    """The outlier value that recurs most, and its decayed share of readings at `reading_index`."""

    value: float
    share: Float32
    reading_index: UInt32


SENTINEL_DTYPE = create_dtype(Sentinel)


class StartupCounters(Protocol):
    """Any record that counts its nonzero errors, and its consecutive small ones."""

    nonzero_count: int
    small_error_run: int


@kernel
def detect_sentinel(sentinel: Sentinel, value: float, reading_index: int) -> bool:
    """Record an outlier, and return whether it is a recurring constant such as -9999.

    The candidate is chosen by a majority vote among outliers, so other spikes do not displace it.

    Parameters
    ----------
    sentinel : Sentinel
        The series' candidate, updated in place.
    value : float
        A reading that the caller has found to be an outlier.
    reading_index : int
        The number of readings that the caller has learned from.
    """
    elapsed_readings = (reading_index - sentinel.reading_index) % 2**32
    share = sentinel.share * np.exp(-SENTINEL_SHARE_RATE * elapsed_readings)
    is_recurring = share > 0 and value == sentinel.value
    share += SENTINEL_SHARE_RATE if is_recurring else -SENTINEL_SHARE_RATE
    if share <= 0:
        sentinel.value = value
        share = SENTINEL_SHARE_RATE
    sentinel.share = share
    sentinel.reading_index = reading_index
    total_weight = 1 - np.exp(-SENTINEL_SHARE_RATE * (reading_index + SENTINEL_PRIOR_READINGS))
    return is_recurring and share <= total_weight * (
        MAX_SENTINEL_SHARE if value else MAX_ZERO_SHARE
    )


@kernel
def detect_inflated_scale(state: StartupCounters, error: float, scale: float) -> bool:
    """Return whether a new series' scale is due to an outlier among its first readings.

    The first errors cannot be clipped, as there is no scale yet. The caller resets its state.

    Parameters
    ----------
    state : StartupCounters
        `nonzero_count` is the number of errors in `scale`. `small_error_run` is updated.
    error : float
        The latest error, which is ignored if zero.
    scale : float
        The mean absolute error.
    """
    if state.nonzero_count > STARTUP_MOVES or not error:
        return False
    is_small = abs(error) * INFLATION_RATIO < scale
    state.small_error_run = state.small_error_run + 1 if is_small else 0
    is_negligible = abs(error) * INFLATION_RATIO**INFLATION_RUN_LENGTH < scale
    return is_negligible or state.small_error_run >= INFLATION_RUN_LENGTH


@kernel
def reset_row(rows: Array, index: int) -> None:
    """Zero `rows[index]`, which is the state of a series with no readings."""
    rows[index : index + 1].view(np.uint8)[:] = 0
