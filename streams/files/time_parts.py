"""Times that are split over columns: year, month, day or day of year, and the time of day."""

import re
from collections.abc import Sequence
from itertools import groupby, islice, pairwise

import polars as pl

from .type_inference import MONTH_NAMES, normalize_name
from .zones import ZONE_ABBREVIATION

_PART_NAMES = {
    "year": "y|yy|yyyy|yr|year|jahr|jjjj|ann[eé]e|a[nñ]o|anno|aaaa|jaar|år|rok|vuosi|год|年",
    "month": "m|mm|mo|mon|mth|month|monat|mois|m[eê]s|mese|maand|må(ned|nad)|месяц|月",
    "day": "d|dd|dy|da|day|day of month|tag|tt|jour|jj|d[ií]a|giorno|dag|день|日",
    "day_of_year": "doy|yday|jday|jd|ddd|day|day ?of ?(the )?year|julian( ?(day|date))?",
    "week": "week|wk|woche|kw|semaine|semana",
    "quarter": "quarter|qtr|quartal|trimestre",
    "hour": "h|hh|hr|he|hour( ending)?|stunde|std|heure|h?ora|uur|timme|час|時|时"
    f"|hh ?mm(ss)?|hrmn|hour ?min(ute)?|time|zeit|uhrzeit|tijd|lst|{ZONE_ABBREVIATION.lower()}",
    "minute": "m|mm|mi|mn|min|minute|minuto|minuut|minut|分",
    "second": "s|ss|sec|second|sekunde|seconde|segundo|secondo|秒",
}
_PART_RANGES = {
    "year": (0, 2149),
    "month": (1, 12),
    "day": (1, 31),
    "day_of_year": (1, 366),
    "week": (0, 53),
    "quarter": (1, 4),
    "hour": (0, 240_000),
    "minute": (0, 59),
    "second": (0, 60),
}
_CLOCK_PARTS = ("hour", "minute", "second")
_QUALIFIED_YEAR = re.compile(r"(\w+ )?year( \w+)?")
_CLOCK_RANGE = r"^(\d\d?:\d\d) ?[-\u2013] ?(\d\d?:\d\d)$"
_MAX_AMBIGUOUS_NAME_LENGTH = 2
_DECIMAL_HOUR = r"^\d\d?(\.(25|5|75))?$"
_MAX_PART_COUNT = 8
_MIN_VALID_FRACTION = 0.9


def find_time_parts(block: pl.DataFrame, names: Sequence[str]) -> dict[str, str]:
    """Map each part of a time to the column whose name and values both match it.

    Parameters
    ----------
    block : polars.DataFrame
        The first rows of the table.
    names : sequence of str
        The candidate columns, in table order.
    """
    parts: dict[str, str] = {}
    labels = _normalize_labels(names)
    for index, (name, label) in enumerate(zip(names, labels, strict=True)):
        is_after_hour = index > 0 and parts.get("hour") == names[index - 1]
        for part, pattern in _PART_NAMES.items():
            if part in parts or not re.fullmatch(pattern, label):
                continue
            is_minute = is_after_hour and re.fullmatch(_PART_NAMES["minute"], label)
            is_minimum = label == "min" and "max" in labels
            if (
                not (is_minute and part == "month")
                and not is_minimum
                and _is_valid_part(block[name], part)
            ):
                parts[part] = name
                break
    if "month" not in parts and "day" in parts and "year" in parts:
        parts.setdefault("day_of_year", parts.pop("day"))
    has_long_year = "year" in parts and (_parse_numbers(block[parts["year"]]) > 99).any()
    if not has_long_year and not get_date_columns(parts) and len(parts) < 3:
        parts.pop("year", None)
    indices = {names.index(name) for name in parts.values()}
    for part, name in list(parts.items()):  # `H` or `mm` on its own is a quantity or a unit.
        index = names.index(name)
        is_isolated = not indices & {index - 1, index + 1}
        is_short = len(labels[index]) <= _MAX_AMBIGUOUS_NAME_LENGTH and labels[index].isascii()
        if is_isolated and is_short and labels[index] not in ("hh", "hr", "he", "yr"):
            del parts[part]
    return parts


def get_date_columns(parts: dict[str, str]) -> list[str]:
    """Return the columns that make a date, most significant first, or none if parts are missing."""
    for required in (("year", "month", "day"), ("year", "day_of_year")):
        if parts.keys() >= set(required):
            return [parts[part] for part in required]
    is_monthly = parts.keys() - {"quarter"} == {"year", "month"}
    return [parts["year"], parts["month"]] if is_monthly else []


def get_clock_columns(parts: dict[str, str]) -> list[str]:
    """Return the hour, minute and second columns, up to the first that is missing."""
    count = next((i for i, part in enumerate(_CLOCK_PARTS) if part not in parts), len(_CLOCK_PARTS))
    return [parts[part] for part in _CLOCK_PARTS[:count]]


def find_unnamed_time_parts(block: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """Return adjacent columns of small integers that count up like the fields of a time.

    Either one holds a slowly changing year, or there are three and one carries into the next.
    """
    for is_small, group in groupby(names, lambda name: _are_small_integers(block[name])):
        if not is_small or len(adjacent_names := list(islice(group, _MAX_PART_COUNT))) < 2:
            continue
        columns = [_parse_numbers(block[name]).drop_nulls() for name in adjacent_names]
        has_year = any(
            years.is_between(1900, 2149).all() and years.rle_id().n_unique() <= len(years) / 2
            for years in columns
        )
        has_carry = any(_is_carry(*pair) or _is_carry(*pair[::-1]) for pair in pairwise(columns))
        if has_year or (has_carry and len(adjacent_names) > 2):
            return adjacent_names
    return []


def _are_small_integers(cells: pl.Series) -> bool:
    numbers = _parse_numbers(cells.drop_nulls())
    return _is_mostly_true(numbers.is_between(0, 2400) & (numbers % 1 == 0))


def _is_carry(major: pl.Series, minor: pl.Series) -> bool:
    """Whether `minor` counts in one direction, and wraps around exactly when `major` changes."""
    if len(major) != len(minor):
        return False
    has_changed, steps = major.diff() != 0, minor.diff()
    wraps, counts = steps.filter(has_changed), steps.filter(~has_changed & (steps != 0))
    if not 0 < 3 * len(wraps) <= len(counts):
        return False
    direction = 1 if counts[0] > 0 else -1
    return (counts * direction > 0).all() and (wraps * direction < 0).all()


def build_date_expression(parts: dict[str, str]) -> pl.Expr:
    """Build the text `year-month-day` from the columns that `get_date_columns` returns."""
    year, *others = map(cast_to_text, get_date_columns(parts))
    number = year.cast(pl.Int64, strict=False)
    year = number + pl.when(number < 70).then(2000).when(number < 100).then(1900).otherwise(0)
    if len(others) == 2:
        return pl.concat_str(year, *others, separator="-")
    if "day_of_year" in parts:
        ordinal_date = pl.concat_str(year, others[0], separator="-")
        return ordinal_date.str.to_date("%Y-%j", strict=False).cast(pl.String)
    return pl.concat_str(year, others[0], pl.lit("1"), separator="-")


def build_clock_expression(block: pl.DataFrame, names: Sequence[str]) -> pl.Expr:
    """Build the text of a time of day from `names`, whose format is inferred from `block`.

    The first column holds hours (`9` or `9.5`), packed digits (`930`), a range (its start counts)
    or a complete time of day. Any others hold the minute and the second.
    """
    first, *others = map(cast_to_text, names)
    cells = block.select(first).to_series().drop_nulls()
    if (digit_count := _count_packed_digits(cells)) > 2:
        first = first.str.zfill(digit_count).str.replace_all(r"(\d\d)", "$1:").str.strip_suffix(":")
    elif _are_decimal_hours(cells):
        minutes = (first.cast(pl.Float64, strict=False) * 60).round().cast(pl.Int64, strict=False)
        first = pl.format(
            "{}:{}",
            *((field.cast(pl.String).str.zfill(2)) for field in (minutes // 60, minutes % 60)),
        )
    elif digit_count and not _is_valid_part(cells, "hour"):
        raise ValueError(
            f'column "{names[0]}" holds numbers above 24, which are neither hours nor HHMM: '
            "replace them with times of day"
        )
    elif cells.str.extract(_CLOCK_RANGE, 2).drop_nulls().n_unique() > 2:  # Offsets vary less.
        first = first.str.replace(_CLOCK_RANGE, "$1")
    fields = [field.str.zfill(2) for field in (first, *others)]
    return pl.concat_str(fields, separator=":")


def cast_to_text(name: str) -> pl.Expr:
    """Cast a column to text, with whole floats written as integers."""
    return pl.col(name).cast(pl.String).str.strip_suffix(".0")


def _normalize_labels(names: Sequence[str]) -> list[str]:
    """Remove units, and a word that the year shares with other names, as in `obs_year, obs_day`."""
    labels = [re.sub(r" ?[(\[].*| (utc|gmt|local)$", "", normalize_name(name)) for name in names]
    for match in filter(None, map(_QUALIFIED_YEAR.fullmatch, labels)):
        prefix, suffix = match.groups("")
        stripped = [label.removeprefix(prefix).removesuffix(suffix) for label in labels]
        if sum(old != new for old, new in zip(labels, stripped, strict=True)) > 1:
            return stripped
    return labels


def _are_decimal_hours(cells: pl.Series) -> bool:
    return _is_mostly_true(cells.str.contains(_DECIMAL_HOUR)) and cells.str.ends_with(".5").any()


def _count_packed_digits(cells: pl.Series) -> int:
    """Return 2 for hours, 4 for HHMM, 6 for HHMMSS, or 0 if `cells` hold none of these."""
    numbers = cells.cast(pl.Int64, strict=False).drop_nulls()
    if not len(numbers) or len(numbers) < _MIN_VALID_FRACTION * len(cells):
        return 0
    width = cells.str.len_chars().quantile(_MIN_VALID_FRACTION, "higher") or 0
    if width <= 2 and not (numbers > 99).any():
        return 2
    is_sexagesimal = (numbers % 100 < 60) & (numbers // 100 % 100 < 60)
    limit, digit_count = (2400, 4) if width <= 4 else (240_000, 6)
    return digit_count if _is_mostly_true(is_sexagesimal & (numbers <= limit)) else 0


def _is_valid_part(cells: pl.Series, part: str) -> bool:
    """Whether nearly all `cells` are valid values of `part`."""
    if not (cells.dtype == pl.String or cells.dtype.is_numeric()):
        return False
    text = cells.drop_nulls().cast(pl.String).str.strip_suffix(".0")
    numbers = _parse_numbers(text)
    allows_fraction = part == "second" or (part == "hour" and _are_decimal_hours(text))
    is_valid = numbers.is_between(*_PART_RANGES[part]) & ((numbers % 1 == 0) | allows_fraction)
    if part == "month":
        is_valid |= text.str.to_lowercase().str.head(3).is_in(MONTH_NAMES)
    elif part == "year":
        is_valid &= ~numbers.is_between(100, 1899)
    elif part == "hour" and _count_packed_digits(text) <= 2:
        is_valid &= numbers <= 24
    return _is_mostly_true(is_valid)


def _parse_numbers(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String or cells.dtype.is_numeric():
        return cells.cast(pl.Float64, strict=False)
    return pl.Series(dtype=pl.Float64)


def _is_mostly_true(mask: pl.Series) -> bool:
    return mask.sum() >= _MIN_VALID_FRACTION * len(mask) > 0
