"""Parses timestamps to nanoseconds since 1970."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import field_validator

from ...conformal.numerics.time_bins import SECOND_NS
from ..schema.messages import Message
from ..schema.time import INVALID_TIME, MAX_TIME_NS, MIN_TIME_NS, NO_TIME
from ..settings import Settings
from .timestamp_kernels import convert_epochs, parse_rfc3339

TIME_UNITS_NS = {"s": SECOND_NS, "ms": 10**6, "us": 1000, "ns": 1}
MAX_LIVE_DELAY_NS = 15 * 60 * SECOND_NS
"""Tuned: a reading that arrives within this delay of its timestamp is not part of a backlog."""

type RawTimestamp = str | float | None

_OFFSET = re.compile(r"([+-])([01][0-9]):?([0-5][0-9])")
_EPOCH = re.compile(r"[0-9]{9,19}(\.[0-9]{1,9})?")


class TimeSettings(Settings):
    """The time zone setting, which files and feeds share."""

    zone: str | None = None
    """The zone of times written without an offset: a name like Europe/Berlin, or +02:00."""

    @field_validator("zone")
    @classmethod
    def _validate_zone(cls, zone: str | None) -> str | None:
        if zone:
            try:
                convert_to_utc(np.zeros(1, np.int64), zone)
            except pl.exceptions.PolarsError:
                raise ValueError(f"{zone} is not a zone like Europe/Berlin or +02:00") from None
        return zone or None


class TimestampParser:
    """Parses a stream's timestamps, and resolves local times in the hour that clocks repeat.

    A live reading takes the UTC offset in effect on arrival. In a backlog, a series takes the first
    occurrence of the hour until its timestamps step backwards.

    Parameters
    ----------
    zone : str, optional
        The zone of timestamps with no offset. Without it they are invalid.
    unit : str, optional
        A key of `TIME_UNITS_NS` for epoch numbers. By default it is inferred from the magnitude.
    is_stateful : bool
        If False, backward steps are not tracked, and a backlog takes the first occurrence.
    """

    def __init__(
        self, zone: str | None = None, unit: str | None = None, is_stateful: bool = True
    ) -> None:
        self._zone = zone
        self._unit = unit
        self._is_stateful = is_stateful
        self._latest_times: dict[str, int] = {}

    def __call__(
        self, timestamps: Sequence[RawTimestamp], series: Sequence[str], arrival: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Parse one batch. `series` and `arrival` (nanoseconds) have an item per timestamp."""
        times, second_fold_times = _parse_both_folds(timestamps, self._zone, self._unit)
        for row in np.flatnonzero(times != second_fold_times).tolist():
            first, second, now = int(times[row]), int(second_fold_times[row]), int(arrival[row])
            backward_step_ns = self._latest_times.get(series[row], first) - first
            has_stepped_back = 0 < backward_step_ns < 2 * (second - first)
            is_first_fold_live = first - MAX_LIVE_DELAY_NS <= now < second - MAX_LIVE_DELAY_NS
            if abs(now - second) <= MAX_LIVE_DELAY_NS or (
                has_stepped_back and not is_first_fold_live
            ):
                times[row] = second
            if self._is_stateful:
                self._latest_times[series[row]] = int(times[row])
        return times


def parse_times(
    timestamps: Sequence[RawTimestamp], zone: str | None = None, unit: str | None = None
) -> NDArray[np.int64]:
    """Parse without state. None gives `NO_TIME`, and an invalid timestamp `INVALID_TIME`."""
    return _parse_both_folds(timestamps, zone, unit)[0]


def get_arrival_times(messages: Sequence[Message]) -> NDArray[np.int64]:
    """Return the messages' timestamps in nanoseconds, clipped: a producer may set any value."""
    milliseconds = np.array([message.timestamp for message in messages], np.int64)
    return milliseconds.clip(0, MAX_TIME_NS // TIME_UNITS_NS["ms"]) * TIME_UNITS_NS["ms"]


def convert_to_utc(wall_times: NDArray[np.int64], zone: str, fold: int = 0) -> NDArray[np.int64]:
    """Convert wall-clock nanoseconds in `zone` to UTC.

    `NO_TIME` is preserved, and a nonexistent time gives `INVALID_TIME`. For an ambiguous time,
    `fold` selects the first occurrence (0) or the second (1).
    """
    in_range_mask = (wall_times >= MIN_TIME_NS) & (wall_times < MAX_TIME_NS)
    times = np.where(wall_times == NO_TIME, NO_TIME, INVALID_TIME)
    if offset := _OFFSET.fullmatch(zone):
        minutes = int(offset[1] + "1") * (int(offset[2]) * 60 + int(offset[3]))
        times[in_range_mask] = wall_times[in_range_mask] - minutes * 60 * SECOND_NS
    else:
        zoned = pl.Series(wall_times[in_range_mask].view("M8[ns]")).dt.replace_time_zone(
            zone, ambiguous="latest" if fold else "earliest", non_existent="null"
        )
        times[in_range_mask] = zoned.to_physical().fill_null(INVALID_TIME).to_numpy()
    return times


def _parse_both_folds(
    timestamps: Sequence[RawTimestamp], zone: str | None, unit: str | None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the times with fold 0 and with fold 1, which differ only in a repeated hour."""
    times, local = _parse_raw(timestamps, TIME_UNITS_NS[unit] if unit else 0)
    if not (zone and local.any()):
        times[local] = INVALID_TIME
        return times, times
    wall_times = times[local]
    second_fold_times = times.copy()
    times[local] = convert_to_utc(wall_times, zone)
    second_fold_times[local] = convert_to_utc(wall_times, zone, fold=1)
    return times, second_fold_times


def _parse_raw(timestamps: Sequence[Any], unit: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the times, and a mask of those that are wall-clock times with no UTC offset."""
    count = len(timestamps)
    types = set(map(type, timestamps))
    times = np.full(count, NO_TIME)
    local = np.zeros(count, np.bool_)
    if len(types) > 1:
        for timestamp_type in types:
            rows = [
                row for row, timestamp in enumerate(timestamps) if type(timestamp) is timestamp_type
            ]
            times[rows], local[rows] = _parse_raw([timestamps[row] for row in rows], unit)
    elif str in types:
        byte_buffer = np.frombuffer("".join(timestamps).encode("ascii", "replace"), np.uint8)
        times, local = parse_rfc3339(
            byte_buffer, np.fromiter(map(len, timestamps), np.int64, count)
        )
        if rows := np.flatnonzero(times == INVALID_TIME).tolist():
            times[rows] = _parse_raw([_parse_epoch_text(timestamps[row]) for row in rows], unit)[0]
    elif float in types:
        times = convert_epochs(np.fromiter(timestamps, np.float64, count), unit)
    elif int in types:
        try:
            times = convert_epochs(np.fromiter(timestamps, np.int64, count), unit)
        except OverflowError:
            return _parse_raw(
                [timestamp if abs(timestamp) < 2**63 else np.inf for timestamp in timestamps], unit
            )
    return times, local


def _parse_epoch_text(text: str) -> float:
    """Return the epoch number in `text`, or infinity, which is out of range."""
    digits = _EPOCH.fullmatch(text)
    return np.inf if not digits else float(text) if digits[1] else int(text)
