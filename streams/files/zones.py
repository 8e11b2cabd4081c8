"""The time zone of each row, from a column of abbreviations, offsets or IANA names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..schema.errors import InputFormatError
from .type_inference import BLANK_CELLS, UNICODE_MINUS, normalize_name

# fmt: off
_OFFSET_HOURS = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1,
    "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "WAT": 1, "CAT": 2, "SAST": 2, "EAT": 3, "PKT": 5,
    "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10,
    "AEDT": 11, "NZST": 12, "NZDT": 13, "BRT": -3, "NST": -3.5, "NDT": -2.5, "ADT": -3,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9,
    "AKDT": -8, "HST": -10,
}
# fmt: on
_AMBIGUOUS_ABBREVIATIONS = ("CST", "AST", "IST")
_STANDARD_ABBREVIATIONS = {"CDT": "CST", "ADT": "AST"}
_COMMON_WORDS = {"Z", "WET", "WEST", "CAT", "EAT"}

ZONE_ABBREVIATION = "|".join(sorted({*_OFFSET_HOURS, *_AMBIGUOUS_ABBREVIATIONS} - _COMMON_WORDS))
ZONE_SUFFIX = r"(\d| [AP]M) ([A-Z]{3,4})$"
"""An abbreviation that follows the time in the same cell, as group 2."""

_IANA_NAME = r"(?:Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific|US)/\S+"
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([-+]?)(0?\d|1[0-4])(?::?([0-5]\d)(?::00)?|(\.\d+))?")
_ZONE_VALUE = re.compile(
    rf"{ZONE_ABBREVIATION}|{_IANA_NAME}|(UTC|GMT) ?[-+][\d:]+|[-+][01]\d:(00|30|45)"
)
_ZONE_VALUE_UNDER_AMBIGUOUS_NAME = re.compile(
    rf"(?i:{_ZONE_VALUE.pattern})|Z|[-+][01]\d(00|30|45)|(?!EAST|LEFT|TEST|OUT|HOT)[A-Z]{{2,3}}T"
)
_ZONE_NAME = re.compile(
    r"(.* )?(tz|time ?zone|(utc|gmt) ?offset|zeitzone|tijdzone|fuseau|zona horaria|fuso)( .*)?"
)


def is_zone_column(name: str, cells: Sequence[str]) -> bool:
    """Return whether the column's `name` or sampled `cells` identify it as time zones."""
    label = normalize_name(name)
    pattern = _ZONE_VALUE
    if label in ("zone", "offset") and set(cells) != {"WEST"}:
        pattern = _ZONE_VALUE_UNDER_AMBIGUOUS_NAME
    match_count = sum(bool(pattern.fullmatch(cell)) for cell in cells)
    return bool(cells) and (bool(_ZONE_NAME.fullmatch(label)) or match_count > 0.9 * len(cells))


class RowZones:
    """Resolves zone labels to the zones that `convert_to_utc` accepts.

    Parameters
    ----------
    column : str
        The column that holds the labels.
    default_zone : str or None
        The `--zone` setting. It defines its own abbreviations, and applies to unknown labels.
    is_suffix : bool
        Whether the labels are the ends of time cells, rather than whole cells.
    """

    def __init__(self, column: str, default_zone: str | None, is_suffix: bool = False) -> None:
        self.column = column
        self._default_zone = default_zone
        text = pl.col(column).cast(pl.String).str.strip_chars()
        self._labels = text.str.extract(ZONE_SUFFIX, 2) if is_suffix else text
        self._offset_hours = _OFFSET_HOURS | _get_abbreviations(default_zone)

    def group_rows(
        self, block: pl.DataFrame, is_local: NDArray[np.bool_]
    ) -> Iterator[tuple[str | None, NDArray[np.bool_]]]:
        """Yield each zone and the mask of its rows, out of those that `is_local` selects."""
        labels = block.select(self._labels.fill_null("")).to_series()
        distinct_labels = labels.filter(is_local).unique().sort().to_list()
        for daylight, standard in _STANDARD_ABBREVIATIONS.items():
            if daylight in distinct_labels:
                self._offset_hours.setdefault(standard, self._offset_hours[daylight] - 1)
        for label in distinct_labels:
            yield self._resolve_label(label), is_local & (labels == label).to_numpy()

    def _resolve_label(self, label: str) -> str | None:
        hours = self._offset_hours.get(label.upper())
        if match := _OFFSET.fullmatch(label.upper().replace(UNICODE_MINUS, "-")):
            sign, whole_hours, minutes, fraction = match.groups()
            # Three digits, such as -300, could be minutes or HMM.
            if not label.lstrip("+-").isdigit() or len(label.lstrip("+-")) != 3:
                hours = int(whole_hours) + int(minutes or 0) / 60 + float(fraction or 0)
                hours *= -1 if sign == "-" else 1
        if hours is not None:
            whole_hours, minutes = divmod(round(abs(hours) * 60), 60)
            return f"{'-' if hours < 0 else '+'}{whole_hours:02}:{minutes:02}"
        if re.fullmatch(_IANA_NAME, label):
            with suppress(pl.exceptions.PolarsError):
                pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(label)
                return label
        if self._default_zone or label.lower() in BLANK_CELLS:
            return self._default_zone
        raise InputFormatError(
            f'the time zone "{label[:60]}" in column "{self.column}" is unknown or ambiguous: '
            "give --zone, as a name like America/Chicago or an offset like +08:00"
        )


def _get_abbreviations(zone: str | None) -> dict[str, float]:
    """Return the UTC offsets, in hours, of the abbreviations that `zone` uses."""
    with suppress(KeyError, ValueError):  # A fixed offset has none.
        times = [datetime(2024, month, 1, tzinfo=ZoneInfo(zone or "UTC")) for month in (1, 7)]
        return {
            time.strftime("%Z"): offset.total_seconds() / 3600
            for time in times
            if (offset := time.utcoffset()) is not None
        }
    return {}
