"""Tables with a row per day and a column per time of day, unpivoted to a row per reading."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ...conformal.numerics.time_bins import DAY_NS, SECOND_NS
from ..schema.errors import InputFormatError
from ..schema.time import INVALID_TIME
from .column_roles import (
    LINE_NUMBER_COLUMN,
    ROW_ERROR_COLUMN,
    ColumnRoles,
    TableSource,
    format_names,
)
from .settings import FileSettings
from .type_inference import MONTH_NAMES, are_dates

_TIME_COLUMN = "time of day"
_VALUE_COLUMN = "value by time of day"
_CLOCK_LABEL = re.compile(
    r"\D*?(\d\d?)[:h](\d\d)(?::00)? ?([ap]m)?(?: ?(?:-|\u2013|to) ?\d\d?[:h]\d\d.*|\D*| \d+)", re.I
)
_NUMBERED_LABEL = re.compile(r"(\D*?)[ _]?(\d{1,3})(?:-\d\d?)?(\D*)")
_HOUR_WORD = re.compile(r"h|he|hr|hour( ending)?|h?ora|heure|stunde|uur|uhr", re.I)
_INTERVALS_PER_DAY = (24, 25, 48, 50, 96, 100, 144, 288)
"""Derived: hours to five minutes, and the first three with an extra hour for daylight saving."""
_MIN_TIME_COLUMNS = 3
_MINUTES_PER_DAY = 1440


def unpivot_day_rows(
    source: TableSource, roles: ColumnRoles, settings: FileSettings
) -> tuple[TableSource, ColumnRoles]:
    """Return the source and roles of a table with a row per reading.

    The arguments are returned unchanged unless the table has a row per day.

    Parameters
    ----------
    source : TableSource
        The table.
    roles : ColumnRoles
        The roles inferred for `source`.
    settings : FileSettings
        `unpivot` forces or disables the conversion.

    Raises
    ------
    InputFormatError
        If the columns could be either intervals of a day or separate series.
    """
    if settings.unpivot == "never" or not roles.is_wide or settings.value_column:
        return source, roles
    names = [name for name in roles.unclaimed if name not in roles.series]
    if not (minutes := _find_minutes(names, roles, settings.unpivot == "always")):
        return source, roles
    unpivoted_source = _UnpivotedSource(source, roles, minutes)
    overrides = {
        "time_column": (_TIME_COLUMN,),
        "value_column": (_VALUE_COLUMN,),
        "series_column": tuple(roles.series),
        "ignore_column": (),
        "time_format": None,
        "date_order": None,
        "zone": roles.date_parser.zone,
    }
    unpivoted_roles = ColumnRoles(unpivoted_source, settings.model_copy(update=overrides))
    unpivoted_roles.ignored += [n for n in roles.values + roles.ignored if n not in minutes]
    return unpivoted_source, unpivoted_roles


def _find_minutes(names: Sequence[str], roles: ColumnRoles, is_forced: bool) -> dict[str, int]:
    """Map the columns that are times of day to their minutes since midnight."""
    clock_minutes = _parse_clock_labels(names)
    numbered = _find_numbered_columns(names)
    is_daily = roles.has_dates_only
    if is_daily and len(clock_minutes) >= _MIN_TIME_COLUMNS:
        return clock_minutes
    is_hourly = len(numbered) == 24 and _HOUR_WORD.fullmatch(re.sub(r"[\d_ -]", "", numbered[0]))
    if is_daily and numbered and (is_forced or is_hourly) and not _MINUTES_PER_DAY % len(numbered):
        return {name: i * _MINUTES_PER_DAY // len(numbered) for i, name in enumerate(numbered)}
    if is_forced:
        raise InputFormatError(
            "--unpivot always requires a column of dates, and columns that are times of day or "
            "are numbered and divide a day evenly: remove any others with --ignore-column"
        )
    if is_daily and len(numbered) in _INTERVALS_PER_DAY:
        raise InputFormatError(
            f"the columns {format_names(numbered, 3)} could be intervals of a day or separate "
            "series: give --unpivot always or --unpivot never"
        )
    months = [name for name in names if name[:3].lower() in MONTH_NAMES]
    dates = [] if roles.time else [name for name in names if are_dates([name])]
    days = numbered if len(numbered) == 31 and len(roles.time) > 1 else []
    for labels, min_count in ((months, 10), (dates, _MIN_TIME_COLUMNS), (days, 31)):
        if len(labels) >= min_count:
            raise InputFormatError(
                f"the columns {format_names(labels, 3)} are dates or parts of dates: save the "
                "table with a row per date, or give --unpivot never to read each column as a series"
            )
    return {}


def _parse_clock_labels(names: Sequence[str]) -> dict[str, int]:
    """Parse labels such as `08:30` or `08:30-09:00`. A final midnight is the end of the day."""
    minutes: dict[str, int] = {}
    for name in names:
        if match := _CLOCK_LABEL.fullmatch(name):
            hour = int(match[1])
            meridiem = (match[3] or "").lower()
            hour = hour % 12 + 12 * (meridiem == "pm") if meridiem else hour
            minutes[name] = hour * 60 + int(match[2]) or _MINUTES_PER_DAY * bool(minutes)
    # Labels with different words are those of several quantities.
    words = {re.sub(r"(?i)[ap]m\b|[\d\W]", "", name) for name in minutes}
    return minutes if len(words) == 1 else {}


def _find_numbered_columns(names: Sequence[str]) -> list[str]:
    """Return the longest run of names that differ only in a number counting up from 0 or 1."""
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for match in filter(None, map(_NUMBERED_LABEL.fullmatch, names)):
        groups.setdefault((match[1], match[3]), {})[match[0]] = int(match[2])
    numbers = max(groups.values(), key=len, default={})
    sequences = (list(range(start, start + len(numbers))) for start in (0, 1))
    return list(numbers) if list(numbers.values()) in sequences else []


class _UnpivotedSource:
    """A source of the series columns, a local timestamp and a value."""

    def __init__(self, source: TableSource, roles: ColumnRoles, minutes: dict[str, int]) -> None:
        self._source = source
        self._roles = roles
        self._names = list(minutes)
        self._offsets_ns = np.array(list(minutes.values())) * 60 * SECOND_NS
        self.separator = source.separator
        self.description = (
            f"{source.description}, a row per day in {format_names(roles.time)} "
            f"({roles.date_parser.description}) with {len(minutes)} times of day"
        )

    def __iter__(self) -> Iterator[pl.DataFrame]:
        roles = self._roles
        for block in filter(len, self._source):
            rows, columns = np.divmod(np.arange(len(block) * len(self._names)), len(self._names))
            days = roles.date_parser.parse_times(block)[0][rows]
            times = pl.Series(_TIME_COLUMN, days // DAY_NS * DAY_NS + self._offsets_ns[columns])
            times = times.set(pl.Series(days == INVALID_TIME), None).cast(pl.Datetime("ns"))
            values = block.select(self._names).unpivot(value_name=_VALUE_COLUMN)[_VALUE_COLUMN]
            shared_names = [LINE_NUMBER_COLUMN, *roles.series, *roles.cohort]
            if ROW_ERROR_COLUMN in block:
                shared_names.append(ROW_ERROR_COLUMN)
            yield block.select(shared_names)[rows].with_columns(
                times, values[columns * len(block) + rows]
            )
