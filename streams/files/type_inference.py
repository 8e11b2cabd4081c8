"""Inference of column types from sampled cells. The patterns are valid for `re` and Polars."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import polars as pl

BLANK_CELLS = (
    *("", "na", "n/a", "#n/a", "null", "none", "nil", "\\n", "-", "--", "---", "?"),
    *("undefined", "unavailable", "unknown"),
)
"""Markers of a missing value in any row, in lower case."""
GAP_MARKERS = (*BLANK_CELLS, "m", "mm", "missing", "n.a.", "n/d")
"""Markers of a missing value below the header, where `MM` cannot name a column."""
UNICODE_MINUS = "\u2212"
GROUPING_CHARACTERS = " '\u2019\u00a0\u202f"
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_DIGITS = rf"(?:\d+(?:[.,{GROUPING_CHARACTERS}]\d{{3}})*(?:[.,]\d*)?|[.,]\d+)"
_MONTH = f"(?:{'|'.join(MONTH_NAMES)})[a-z]*"
_MINUTES = r"(?::|\.)([0-9]{1,2})(?:[:.]([0-9]{1,2})(?:[.,:]([0-9]+))?)?"
_TIME_SUFFIX = r"\s?([ap]m)? ?(z|utc|gmt)?(?: ?([-+])([0-9]{1,2}):?([0-9]{2})?)?"

NUMBER_PATTERN = rf"[-+{UNICODE_MINUS}]?(?:{_DIGITS}(?:[eE][-+]?\d+)?|nan|inf|infinity)"
CLOCK_PATTERN = f"([0-9]{{1,2}}){_MINUTES}{_TIME_SUFFIX}"
DATE_PATTERN = (
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?([0-9]{{1,4}}|{_MONTH})([-/. ]) ?"
    rf"([0-9]{{1,2}}|{_MONTH})[-/., ] ?([0-9]{{1,4}})"
    rf"(?:[t ,_]+([0-9]{{1,2}})(?:{_MINUTES})?)?{_TIME_SUFFIX}"
)
PACKED_DATE_PATTERN = (
    r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[Tt _]?([0-2]\d):?([0-5]\d)?:?([0-5]\d)?(Z)?)?$"
)
DATE_GROUPS = (
    *("first", "separator", "second", "third", "hour", "minute", "seconds", "fraction"),
    *("meridiem", "utc", "sign", "offset_hours", "offset_minutes"),
)

_MAX_SAMPLE_SIZE = 100
_MIN_VECTORIZED_LENGTH = 2000
"""Tuned by inspection: for shorter columns, a Python loop costs less than the Polars calls."""
_DATE = re.compile(DATE_PATTERN, re.IGNORECASE)
_NUMBER_WITH_UNIT = re.compile(rf"{NUMBER_PATTERN}( ?[%°]\S{{0,8}}| [^\W\d]\S{{0,8}})")
_DATA_CELL = re.compile(f"{NUMBER_PATTERN}|{DATE_PATTERN}|{CLOCK_PATTERN}", re.IGNORECASE)


def sample_cells(cells: pl.Series, missing: Sequence[str] = ()) -> list[str]:
    """Return evenly spaced `cells` as text, excluding blanks and the markers in `missing`."""
    if cells.dtype == pl.String:
        blanks = {*GAP_MARKERS, *map(str.lower, missing)}
        if len(cells) >= _MIN_VECTORIZED_LENGTH:
            cells = cells.filter(~cells.str.to_lowercase().is_in(blanks))
            return cells.gather_every(len(cells) // _MAX_SAMPLE_SIZE + 1).str.head(100).to_list()
        nonblank_cells = [cell for cell in cells.to_list() if cell and cell.lower() not in blanks]
        return [
            cell[:100] for cell in nonblank_cells[:: len(nonblank_cells) // _MAX_SAMPLE_SIZE + 1]
        ]
    cells = cells.drop_nulls()
    cells = cells.gather_every(len(cells) // _MAX_SAMPLE_SIZE + 1)
    if cells.dtype in (pl.Datetime, pl.Date):
        cells = cells.filter(cells.dt.year().is_between(1, 9999))
    elif not cells.dtype.is_numeric():
        return [str(cells.dtype)] * len(cells)
    return cells.cast(pl.String).to_list()


def _create_majority_test(pattern: str) -> Callable[[Sequence[str]], bool]:
    """Return a test of whether at least half of some cells match `pattern`."""
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    return lambda cells: 2 * sum(bool(matches(cell)) for cell in cells) >= len(cells) > 0


are_numbers = _create_majority_test(NUMBER_PATTERN)
are_times_of_day = _create_majority_test(CLOCK_PATTERN)
are_epochs = _create_majority_test(r"[1-3]\d{9}(\d{3})*([.,]\d+)?")
"""Whether most cells are epoch numbers between 2001 and 2096, in any unit."""
are_packed_dates = _create_majority_test(PACKED_DATE_PATTERN)
start_with_dates = _create_majority_test(r"(\d{4}([-/.]\d\d){2}|(\d\d?[-/.]){2}\d{4})[t ].*")
resemble_times = _create_majority_test(
    r"\D{0,12}((\d\d?\D{1,14}){1,2}(19|20)\d\d|(19|20)\d\d\D{1,3}\d\d?"
    r"|\d\d?[-/. ]\w+\.? \d\d?:\d\d)"
    rf"(\D.*)?|({_MONTH}|q[1-4])[-/ ]\d\d(\d\d)?"
    r"|[a-z]{3} [a-z]{3} .*\d:\d\d.*|[a-z]{3} +\d\d? \d\d?:\d\d.*"
)
"""Whether most cells have a year or a time of day next to another field, in any language."""


def normalize_name(name: str) -> str:
    """Return a column name in lower case, with single spaces between its words."""
    return " ".join(re.sub(r"[_/#@]", " ", name).lower().split())


def are_dates(cells: Sequence[str]) -> bool:
    """Return whether most `cells` are dates, with or without a time of day."""
    return _create_majority_test(DATE_PATTERN)(cells) and not are_numbers(cells)


def are_whole_days(dates: Sequence[str]) -> bool:
    """Return whether no date in `dates` has a nonzero hour."""
    hour = DATE_GROUPS.index("hour") + 1
    return not any(int(date[hour] or 0) for date in filter(None, map(_DATE.fullmatch, dates)))


def detect_unit(cells: Sequence[str]) -> str:
    """Return the suffix after the number in most `cells`, such as `%` or ` kW`, or else ""."""
    units = Counter(match[1] for match in map(_NUMBER_WITH_UNIT.fullmatch, cells) if match)
    return next((unit for unit, count in units.items() if 2 * count > len(cells)), "")


def is_data_cell(cell: str) -> bool:
    """Return whether `cell` is a number, a date or a time of day."""
    return bool(_DATA_CELL.fullmatch(cell[:100]))
