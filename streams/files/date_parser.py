"""Detection and parsing of the timestamp formats that loggers and spreadsheets write."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...conformal.numerics.time_bins import DAY_NS, SECOND_NS
from ..codecs.timestamps import TIME_UNITS_NS, parse_times
from ..schema.errors import InputFormatError
from ..schema.time import INVALID_TIME, MAX_TIME_NS, MIN_TIME_NS
from .date_order import ORDER_NAMES, DateOrderDetector
from .number_parser import parse_numbers
from .settings import FileSettings
from .time_parts import (
    build_clock_expression,
    build_date_expression,
    cast_to_text,
    find_time_parts,
    get_date_columns,
)
from .type_inference import (
    DATE_GROUPS,
    DATE_PATTERN,
    MONTH_NAMES,
    PACKED_DATE_PATTERN,
    are_dates,
    are_epochs,
    are_numbers,
    are_packed_dates,
    are_times_of_day,
    sample_cells,
)
from .zones import ZONE_SUFFIX

DATE_HINT = re.compile("date|datum|fecha|yy")
_NAMED_UNIT = re.compile(r"[ _(\[]([mun]?s)[)\]]?$")
_NAMED_OFFSET = re.compile(r"(?:UTC|GMT) ?([-+])(1[0-4]|0?\d):?([0-5]\d)?\b")
_SAMPLE_ROWS = 500
_EXCEL_DAY_1970, _EXCEL_DAY_2100 = 25_569, 73_051


class DateParser:
    """Infers the time format from blocks until `is_resolved`, and then parses timestamps.

    Parameters
    ----------
    names : sequence of str
        The timestamp column, or the columns of a timestamp's parts.
    block : polars.DataFrame
        The first rows of the table.
    settings : FileSettings
        `time_format`, `date_order` and `zone` override inference.
    """

    def __init__(self, names: Sequence[str], block: pl.DataFrame, settings: FileSettings) -> None:
        self._names = names
        self._format = settings.time_format
        self._order = settings.date_order
        self._detector: DateOrderDetector | None = None
        self._expression = self._build_expression(block) if names else pl.lit(None)
        self.has_zone_suffix = False
        if names and not self._format and block[names[-1]].dtype == pl.String:
            suffixes = block[names[-1]].head(_SAMPLE_ROWS).str.extract(ZONE_SUFFIX, 2)
            self.has_zone_suffix = not set(suffixes.drop_nulls()) <= {"UTC"}
        if self.has_zone_suffix:
            self._expression = self._expression.str.replace(ZONE_SUFFIX, "$1")
        offset_match = _NAMED_OFFSET.search(" ".join(names))
        self.zone = settings.zone or (
            offset_match and f"{offset_match[1]}{offset_match[2]:0>2}:{offset_match[3] or '00'}"
        )

    @property
    def is_resolved(self) -> bool:
        """Whether the format and, where it applies, the date order are known."""
        return bool(self._format) and (self._format != "dates" or bool(self._order))

    @property
    def description(self) -> str:
        """The date order or format, for the log."""
        descriptions = {
            "epoch": "epoch numbers",
            "excel": "Excel day numbers",
            "typed": "timestamps",
        }
        descriptions |= {unit: f"in {unit}" for unit in TIME_UNITS_NS}
        return ORDER_NAMES.get(self._order or "") or descriptions.get(
            self._format or "", f"{self._format}"
        )

    def inspect_block(self, block: pl.DataFrame) -> None:
        """Use the rows of `block` to infer the format and the date order."""
        if self.is_resolved or not len(cells := self._select_cells(block).drop_nulls()):
            return
        self._format = self._format or _detect_format(cells)
        if self.is_resolved:
            return
        parts = _split_dates(cells.unique(maintain_order=True))
        if parts["first"].is_null().all():
            return
        self._detector = self._detector or _create_order_detector(parts)
        times = {order: _compute_times(parts, order) for order in self._detector.orders}
        self._detector.add_times(parts.select("text", **times))
        self._order = self._detector.select_order(is_final=False)

    def finish_inspection(self) -> None:
        """Select the date order after the last block, or raise `InputFormatError`."""
        if not self.is_resolved and self._detector:
            self._order = self._detector.select_order(is_final=True)
        if not self.is_resolved:
            raise InputFormatError(
                f'no time in "{self._names[0]}" can be read: give its --time-format, '
                "or use the order of rows with --ignore-column"
            )

    def parse_times(self, block: pl.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Parse the timestamp of each row of `block`.

        Returns
        -------
        times : ndarray of int64
            Nanoseconds since 1970, or `INVALID_TIME`.
        is_local : ndarray of bool
            Whether the time has no UTC offset, and must still be converted from its zone.
        """
        cells = self._select_cells(block)
        distinct = cells.unique()
        times, is_local = self._parse_distinct(distinct)
        times = times.set(
            ~times.is_between(MIN_TIME_NS, MAX_TIME_NS, "left").fill_null(False), INVALID_TIME
        )
        parsed = pl.DataFrame({"cell": distinct, "time": times}).with_columns(local=is_local)
        rows = cells.to_frame("cell").join(parsed, "cell", "left", maintain_order="left")
        return (
            rows["time"].fill_null(INVALID_TIME).to_numpy(writable=True),
            rows["local"].fill_null(False).to_numpy(),
        )

    def _parse_distinct(self, cells: pl.Series) -> tuple[pl.Series, pl.Series | bool]:
        if self._format == "dates":
            parts = _split_dates(cells)
            return _compute_times(parts, self._order or "ymd"), parts["local"]
        if self._format == "excel":
            milliseconds = (
                (_parse_time_numbers(cells) - _EXCEL_DAY_1970) * (DAY_NS / 10**6)
            ).round()
            return _scale_to_ns(milliseconds.cast(pl.Int64, strict=False), 10**6), True
        if self._format == "epoch" or self._format in TIME_UNITS_NS:
            integers = cells.cast(pl.String).cast(pl.Int64, strict=False)
            epoch_numbers = integers.to_list()
            if integers.null_count():
                floats = _parse_time_numbers(cells).fill_nan(None).fill_null(np.inf)
                epoch_numbers = [
                    x if n is None else n for n, x in zip(epoch_numbers, floats, strict=True)
                ]
            return pl.Series(
                parse_times(epoch_numbers, unit=self._format.removeprefix("epoch"))
            ), False
        if cells.dtype != pl.Datetime and cells.dtype != pl.Date:
            cells = cells.cast(pl.String).str.to_datetime(
                self._format, time_unit="us", strict=False
            )
        unit = (
            TIME_UNITS_NS[cells.dtype.time_unit] if isinstance(cells.dtype, pl.Datetime) else DAY_NS
        )
        times = _scale_to_ns(cells.to_physical().cast(pl.Int64), unit)
        return times, getattr(cells.dtype, "time_zone", None) is None

    def _select_cells(self, block: pl.DataFrame) -> pl.Series:
        return block.select(self._expression).to_series()

    def _build_expression(self, block: pl.DataFrame) -> pl.Expr:
        """Build the expression that joins the time columns into one cell per row."""
        names = self._names
        fields = list(map(cast_to_text, self._names))
        is_typed = block[names[0]].dtype.is_temporal()
        if self._format and "%" in self._format and not (len(names) == 1 and is_typed):
            if len(patterns := self._format.split()) == len(fields):
                fields = list(map(_restore_leading_zeros, fields, patterns, strict=True))
            if "%H" in self._format and not re.search(
                "%-?M", self._format
            ):  # Polars requires both.
                self._format = f"{self._format} %M"
                fields = [*fields, pl.lit("00")]
            return pl.concat_str(fields, separator=" ")
        parts = find_time_parts(block, names)
        if len(names) == 1:
            return (
                fields[0] + "-01-01" if "year" in parts and not self._format else pl.col(names[0])
            )
        if date_names := get_date_columns(parts):
            date = build_date_expression(parts)
        else:
            cells = sample_cells(block[names[0]][:_SAMPLE_ROWS])
            is_split = len(names) > 2 and not are_dates(cells) and not are_packed_dates(cells)
            date_names = names[: 3 if is_split else 1]
            date = pl.concat_str(fields[: len(date_names)], separator="-")
            if not is_split and _are_excel_days(cells):
                days = date.cast(pl.Int32, strict=False) - _EXCEL_DAY_1970
                date = days.cast(pl.Date).cast(pl.String)
            date = date.str.replace(r"[T ]00:00:00[.0]*$", "")
        if not (clock_names := [name for name in names if name not in date_names]):
            return date
        return pl.concat_str(date, build_clock_expression(block, clock_names), separator=" ")


def _are_excel_days(cells: list[str]) -> bool:
    days = pl.Series(cells, dtype=pl.String).cast(pl.Float64, strict=False)
    return 2 * days.is_between(_EXCEL_DAY_1970, _EXCEL_DAY_2100).sum() > len(cells)


def _restore_leading_zeros(field: pl.Expr, pattern: str) -> pl.Expr:
    """Pad the digits for a `pattern` without separators, such as `%H%M`, to their full width."""
    if not re.fullmatch("(%[YymdHMS]){2,}", pattern):
        return field
    return field.str.zfill(len(pattern.replace("%Y", "YYYY")))


def _detect_format(cells: pl.Series) -> str:
    """Return "typed", "dates", "excel", "epoch" or the time unit that `cells` are in."""
    if cells.dtype in (pl.Datetime, pl.Date):
        return "typed"
    text = cells.cast(pl.String)
    sample = sample_cells(cells)
    if are_times_of_day(sample) and not are_numbers(sample):
        raise InputFormatError(
            f'"{cells.name}" has times of day such as {text[0]}, but no dates: name the date with '
            f'--time-column, or use the order of rows with --ignore-column "{cells.name}"'
        )
    if not are_numbers(sample) or text.str.contains(PACKED_DATE_PATTERN).sum() > 0.95 * len(text):
        return "dates"
    if (unit := _NAMED_UNIT.search(cells.name.lower())) and not are_epochs(sample):
        return unit[1]
    numbers = _parse_time_numbers(text).drop_nulls().unique().sort()
    is_named_date = DATE_HINT.search(cells.name.lower())
    if numbers.is_between(_EXCEL_DAY_1970, _EXCEL_DAY_2100).all() and len(numbers):
        if is_named_date:
            return "excel"
        if (numbers.diff() < 1).any():
            raise InputFormatError(
                f'{text[0]} in column "{cells.name}" could be Excel\'s days or seconds: '
                "give --time-format excel or epoch"
            )
    if is_named_date and len(numbers) and numbers.is_between(10_000, 10**8).all():
        raise InputFormatError(
            f'{text[0]} in column "{cells.name}" could be the digits of a date or seconds: '
            'give a --time-format such as "%y%m%d", or epoch'
        )
    return "epoch"


def _parse_time_numbers(cells: pl.Series) -> pl.Series:
    return parse_numbers(cells.cast(pl.String).str.replace(r"^([^.,]*),([^.,]*)$", "$1.$2"), ".")


def _scale_to_ns(times: pl.Series, unit_ns: int) -> pl.Series:
    """Multiply `times` by `unit_ns`, clipping first to prevent overflow."""
    return times.clip(MIN_TIME_NS // unit_ns - 1, MAX_TIME_NS // unit_ns) * unit_ns


def _split_dates(cells: pl.Series) -> pl.DataFrame:
    """Return the columns `text`, `DATE_GROUPS` and `local` for `cells`."""
    text = pl.col("text")
    packed = text.str.replace(PACKED_DATE_PATTERN, "$1-$2-$3 $4:$5:$6$7").str.replace(
        r"[ :]+(Z?)$", "$1"
    )
    normalized = (
        pl.when(text.str.contains(r"^\d{8}")).then(packed).otherwise(text).str.to_lowercase()
    )
    normalized = normalized.str.replace(r"^\d{4}-\d\d$", "$0-01")
    groups = normalized.str.extract_groups(f"^{DATE_PATTERN}$").struct.rename_fields(DATE_GROUPS)
    parts = cells.cast(pl.String).to_frame("text").with_columns(groups=groups).unnest("groups")
    return parts.with_columns(local=pl.col("utc").is_null() & pl.col("sign").is_null())


def _create_order_detector(parts: pl.DataFrame) -> DateOrderDetector:
    parts = parts.drop_nulls("first")
    first, separator, second, third = parts.row(len(parts) // 2)[1:5]
    if first.isalpha() or len(first) == 4:
        return DateOrderDetector(["mdy" if first.isalpha() else "ymd"], None)
    orders = ["dmy"] if second.isalpha() else ["dmy", "mdy"]
    has_short_year = len(third) <= 2
    if has_short_year and (parts["first"].str.len_chars() == 2).sum() > 0.95 * len(parts):
        orders.append("ymd")
    is_day_first_syntax = second.isalpha() or (separator == "." and not has_short_year)
    return DateOrderDetector(orders, "dmy" if is_day_first_syntax else None)


def _compute_times(parts: pl.DataFrame, order: str) -> pl.Series:
    """Return nanoseconds since 1970, or null. A leading four-digit year overrides `order`."""

    def get_integer(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    def get_date_field(letter: str) -> pl.Expr:
        fields = [pl.col(name) for name in ("first", "second", "third")]
        starts_with_year = fields[0].str.contains("^[0-9]{4}")
        return (
            pl.when(starts_with_year)
            .then(fields["ymd".index(letter)])
            .otherwise(fields[order.index(letter)])
        )

    year = get_date_field("y").cast(pl.Int64, strict=False)
    year = pl.when(year < 70).then(year + 2000).when(year < 100).then(year + 1900).otherwise(year)
    month = get_date_field("m").str.head(3).replace(MONTH_NAMES, [str(i) for i in range(1, 13)])
    date = pl.concat_str(year, month, get_date_field("d"), separator="-")
    days = date.str.to_date("%Y-%m-%d", strict=False).cast(pl.Int64).clip(-40_000, 80_000)
    hour = get_integer("hour")
    meridiem = pl.col("meridiem")
    hour = (
        pl.when(meridiem.is_null())
        .then(hour)
        .when(hour <= 12)
        .then(hour % 12 + 12 * (meridiem == "pm"))
    )
    seconds = hour * 3600 + get_integer("minute") * 60 + get_integer("seconds")
    is_valid = (seconds <= 86_400) & (get_integer("minute") < 60) & (get_integer("seconds") <= 60)
    offset = get_integer("offset_hours") * 3600 + get_integer("offset_minutes") * 60
    offset = pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset)
    fraction = pl.col("fraction").str.head(9).str.pad_end(9, "0").cast(pl.Int64).fill_null(0)
    times = pl.when(is_valid).then(days * DAY_NS + (seconds - offset) * SECOND_NS + fraction)
    return parts.lazy().select(times).collect().to_series()
