"""Assignment of roles to table columns: by the settings, then by name, then by content."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import polars as pl

from ...conformal.numerics.time_bins import DAY_NS
from ..schema.errors import InputFormatError
from ..schema.records import UNCERTAINTY_FIELDS
from ..schema.time import INVALID_TIME
from .date_parser import DATE_HINT, DateParser
from .identifiers import is_device_identifier, is_identifier
from .number_parser import DecimalSeparatorDetector
from .settings import FileSettings
from .time_order import MIN_ROWS_PER_SERIES
from .time_parts import (
    find_time_parts,
    find_unnamed_time_parts,
    get_clock_columns,
    get_date_columns,
)
from .type_inference import (
    are_dates,
    are_epochs,
    are_numbers,
    are_packed_dates,
    are_times_of_day,
    are_whole_days,
    detect_unit,
    normalize_name,
    resemble_times,
    sample_cells,
    start_with_dates,
)
from .zones import RowZones, is_zone_column

LINE_NUMBER_COLUMN, ROW_ERROR_COLUMN = "\0line", "\0error"
"""Columns that a source adds: the line number, and why the row does not match the header."""
RECORD_FIELDS = ("series", "time", "value", "forecast", "horizon", "cohort")
MIN_SAMPLE_SIZE = 20
"""Tuned by inspection: the non-blank cells required to infer a column's type."""
MAX_CANDIDATE_KEYS = 32
"""The limit on unassigned columns that are searched for the keys of concatenated series."""
MAX_REPEATED_KEY_FRACTION = 0.75
"""Tuned by inspection: with at most this many distinct keys per row, a key column is missing."""
MIN_UNIQUE_KEY_FRACTION = 0.95
"""Tuned by inspection: with more distinct keys per row, the key columns are complete."""

_UNIT_SUFFIX = r"( (s|ms|us|ns|utc|gmt|local))?( ?[(\[].*)?"
_TIME_NAME = re.compile(
    rf"((unix|epoch|utc|local) ?)?(time ?stamp|date ?time|time|date|epoch|unix|ts){_UNIT_SUFFIX}"
    r"|(yy(yy)?mm(dd)?|(ddmm|mmdd)yy(yy)?)(hh(mm(ss)?)?)?"
)
_TIME_NAME_HINT = re.compile(
    r".*(time|date|datum|fecha|zeit|tijd|stamp|created|updated|received| at$).*"
)
_KEY_NAME = re.compile(
    r"(sensor|device|entity|station|meter|unique|item|series|tag|topic|host|site|channel|metric"
    r"|field|variable|parameter) ?(id|name)?|id"
)
_ROW_LABEL_NAME = re.compile(r"(index( 1)?|unnamed: 0|index level \d+|(entry )?id|record)?")


class TableSource(Protocol):
    """A table that can be iterated repeatedly, in blocks of rows."""

    description: str

    @property
    def separator(self) -> str | None:
        """The cell separator, or None for a typed format."""
        ...

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield blocks of rows, each with `LINE_NUMBER_COLUMN`."""
        ...


def is_known_name(name: str) -> bool:
    """Return whether the column `name` is a record field or a usual name for the time."""
    return normalize_name(name) in RECORD_FIELDS or bool(_TIME_NAME.fullmatch(normalize_name(name)))


class ColumnRoles:
    """The role of each column, inferred from as many blocks as are required.

    The attributes `series`, `time`, `values`, `forecast`, `horizon`, `cohort`, `features` and
    `ignored` are lists of column names. If `is_wide` is set, each of `values` is its own series.

    Parameters
    ----------
    source : TableSource
        The table.
    settings : FileSettings
        Explicit roles and formats, which override inference.

    Raises
    ------
    InputFormatError
        If the roles are ambiguous, or the table has no readings.
    """

    def __init__(self, source: TableSource, settings: FileSettings) -> None:
        self._settings = settings
        blocks = filter(len, source)
        if (block := next(blocks, None)) is None:
            raise InputFormatError("the table has no rows of data")
        self._unassigned = [
            name for name in block.columns if name not in (LINE_NUMBER_COLUMN, ROW_ERROR_COLUMN)
        ]
        self._all_names = list(self._unassigned)
        self._text_columns = {name for name, dtype in block.schema.items() if dtype == pl.String}
        self._samples: dict[str, list[str]] = {name: [] for name in self._unassigned}
        self._extend_samples(block)
        self.ignored = self._assign_columns(settings.ignore_column)
        self.series = self._assign_columns(settings.series_column)
        self.time = self._assign_columns(settings.time_column)
        self.values = self._assign_columns(settings.value_column)
        self.forecast = self._assign_columns(filter(None, [settings.forecast_column]))
        for field, names in (("series", self.series), ("value", self.values)):
            names += [] if names else self._assign_field(field)
        self.forecast = self.forecast or self._assign_field("forecast")
        self.horizon = self._assign_field("horizon")
        self.cohort = self._assign_field("cohort")
        self.uncertainty = {
            field: name for field in UNCERTAINTY_FIELDS for name in self._assign_field(field)
        }
        parts = find_time_parts(block, self._unassigned)
        self.time = self.time or self._assign_columns(self._find_time_columns(block, parts))
        self.date_parser = DateParser(self.time, block, settings)
        self.zones = self._find_zones() if self.time else None
        self.unclaimed = list(self._unassigned)
        self._identifiers = self._find_identifiers(block)
        self._units: dict[str, str] = {}
        are_series_inferred = not self.series
        if are_series_inferred:
            self.series = self._assign_columns(self._find_keys_by_name(block))
            self.series += self._assign_columns(self._find_keys_by_content(block))
        for name in self.values + self.forecast or self._unassigned:
            if not are_numbers(self._samples[name]) and (unit := detect_unit(self._samples[name])):
                self._units[name] = unit
                self._samples[name] = [cell.removesuffix(unit) for cell in self._samples[name]]
        self.decimal_detector = DecimalSeparatorDetector(settings.decimal, source.separator)
        self._inspect_blocks(block, blocks)

        non_numeric_first = sorted(
            self._unassigned, key=lambda name: are_numbers(self._samples[name])
        )
        self.candidate_key_columns = (
            non_numeric_first[:MAX_CANDIDATE_KEYS] if are_series_inferred else []
        )
        numeric = self._assign_columns(filter(self._is_numeric, list(self._unassigned)))
        self.is_wide = len(self.values) > 1 or not (self.values or self.forecast)
        if self.is_wide and "year" in parts and not self.values:  # They repeat the timestamp.
            self.ignored += [name for name in numeric if name in parts.values()]
            numeric = [name for name in numeric if name not in parts.values()]
        self.features = numeric if not self.is_wide else []
        self.ignored += numeric if self.is_wide and self.values else []
        self.ignored += [name for name in self._unassigned if self._samples[name]]
        self.values = self.values or (numeric if self.is_wide else [])
        self._validate_roles()
        self.has_dates_only = self.is_wide and bool(self.time) and self._are_midnights(block)
        if self.time and self.values and not self.series:
            self._validate_single_series(self.strip_units(block))

    def strip_units(self, block: pl.DataFrame) -> pl.DataFrame:
        """Remove each column's most common unit. A cell in another unit remains non-numeric."""
        return block.with_columns(
            pl.col(n).str.strip_suffix(unit) for n, unit in self._units.items()
        )

    def _are_midnights(self, block: pl.DataFrame) -> bool:
        times, is_local = self.date_parser.parse_times(block.head(MIN_SAMPLE_SIZE))
        return (
            bool(is_local.any()) and not (times[is_local & (times != INVALID_TIME)] % DAY_NS).any()
        )

    def _find_zones(self) -> RowZones | None:
        """Assign the time zone columns. They do not apply to a time column named as UTC."""
        zone = self._settings.zone
        names = self._assign_columns(
            [n for n in self._unassigned if is_zone_column(n, self._samples[n])]
        )
        if self.date_parser.has_zone_suffix:
            zones = RowZones(self.time[-1], zone, is_suffix=True)
        elif names and not re.search(r"\b(utc|gmt)\b", normalize_name(" ".join(self.time))):
            zones = RowZones(names.pop(0), zone)
        else:
            zones = None
        self.ignored += names
        return zones

    def _find_identifiers(self, block: pl.DataFrame) -> set[str]:
        """Return the integer columns to treat as text; none if no readings would remain."""
        numeric = {name for name in self._unassigned if are_numbers(self._samples[name])}
        identifiers = {name for name in numeric if is_identifier(block[name], self._samples[name])}
        has_readings = self.values or self.forecast or len(identifiers) < len(self._unassigned)
        return identifiers if has_readings else set()

    def _inspect_blocks(
        self, block: pl.DataFrame | None, remaining_blocks: Iterator[pl.DataFrame]
    ) -> None:
        """Read blocks until the types, the date format and the decimal separator are resolved."""
        while block is not None:
            if self.time:
                self.date_parser.inspect_block(block)
            candidates = filter(self._is_numeric, self._unassigned)
            numeric_names = (*self.values, *self.forecast, *self.uncertainty.values(), *candidates)
            text_names = [n for n in numeric_names if n in self._text_columns]
            self.decimal_detector.inspect_block(self.strip_units(block), text_names)
            has_samples = all(
                len(self._samples[name]) >= MIN_SAMPLE_SIZE for name in self._unassigned
            )
            is_time_resolved = self.date_parser.is_resolved or not self.time
            is_decimal_resolved = self.decimal_detector.is_resolved or not text_names
            if has_samples and is_time_resolved and is_decimal_resolved:
                return
            if (block := next(remaining_blocks, None)) is not None:
                self._extend_samples(self.strip_units(block))
        self.time = [name for name in self.time if self._samples[name]]
        if self.time:
            self.date_parser.finish_inspection()

    def _validate_roles(self) -> None:
        if (self.forecast or self.uncertainty) and self.is_wide:
            raise InputFormatError(
                "forecasts require exactly one column of values: give --value-column"
            )
        if self.forecast and self.features and not self.values:
            raise InputFormatError(
                "the table has forecasts, but no column named value: set --value-column to "
                f"one of {format_names(self.features)}"
            )
        empty = [name for name in self._unassigned if not self._samples[name]]
        if not self.values and not self.forecast and empty:
            raise create_no_readings_error(empty)
        if not self.values and not self.forecast:
            raise InputFormatError(
                f"no column holds numbers, out of {format_names(self._all_names)}: "
                "if those are not its columns, give --separator or --header-line"
            )
        for name in (*self.values, *self.forecast):
            cells = self._samples[name]
            if cells and not any(are_numbers([cell]) for cell in cells):
                raise InputFormatError(f'column "{name}" must hold numbers, but has {cells[0]!r}')

    def _validate_single_series(self, block: pl.DataFrame) -> None:
        """Raise if grouping by a label halves the steps in value, as for interleaved series."""
        timestamps = self._samples[self.time[0]]
        if len(self.time) == 1 and are_dates(timestamps) and are_whole_days(timestamps):
            return
        value = pl.col(self.values[0]).cast(pl.String).str.replace(",", ".")
        step = value.cast(pl.Float64, strict=False).diff().abs()
        max_label_counts = {
            name: len(block) / MIN_ROWS_PER_SERIES
            for name in self._unassigned
            if name in self._text_columns or name in self._identifiers
        }
        if self.features:  # Where timestamps repeat, a numeric column may be a key too.
            key_count = block.select(*self.time, *self.horizon).n_unique()
            if key_count <= MAX_REPEATED_KEY_FRACTION * len(block):
                max_label_counts |= dict.fromkeys(self.features, len(block) / key_count)
        for name, max_label_count in max_label_counts.items():
            if 1 < block[name].n_unique() <= max_label_count:
                is_smoother_per_label = step.over(name).quantile(0.75) < step.quantile(0.75) / 2
                if block.select(is_smoother_per_label).item():
                    raise create_multiple_series_error(name)

    def _extend_samples(self, block: pl.DataFrame) -> None:
        for name, cells in self._samples.items():
            if len(cells) < MIN_SAMPLE_SIZE:
                cells += sample_cells(block[name], self._settings.missing)

    def _assign_columns(self, requested_names: Iterable[str]) -> list[str]:
        """Return the columns that match `requested_names`, and remove them from `_unassigned`."""
        assigned = []
        for name in requested_names:
            matches = (
                [name]
                if name in self._samples
                else self._match_names(re.escape(normalize_name(name)))
            )
            if not matches:
                raise InputFormatError(
                    f'no column is named "{name}": the columns are {format_names(self._all_names)}'
                )
            assigned.append(matches[0])
        assigned_set = set(assigned)
        self._unassigned = [name for name in self._unassigned if name not in assigned_set]
        return assigned

    def _assign_field(self, field: str) -> list[str]:
        """Assign the column that is named like the record field `field`, if there is one."""
        if (
            len(matches := [name for name in self._unassigned if name.strip(" _").lower() == field])
            > 1
        ):
            raise InputFormatError(
                f"{format_names(matches)} are both {field}: exclude one with --ignore-column"
            )
        return self._assign_columns(matches)

    def _match_names(self, pattern: str | re.Pattern[str]) -> list[str]:
        return [name for name in self._unassigned if re.fullmatch(pattern, normalize_name(name))]

    def _is_numeric(self, name: str) -> bool:
        cells = self._samples[name]
        numeric = are_numbers(cells) or are_numbers(list(set(cells)))
        is_label = name in self._identifiers or _ROW_LABEL_NAME.fullmatch(normalize_name(name))
        return numeric and not is_label

    def _find_time_columns(self, block: pl.DataFrame, parts: dict[str, str]) -> list[str]:
        """Return a timestamp column, or the parts of a timestamp, such as a date and a time."""
        time_names = sorted(
            self._match_names(_TIME_NAME), key=lambda name: normalize_name(name) != "time"
        )
        cells = {n: self._samples[n] for n in time_names + self._unassigned if self._samples[n]}
        clock_candidates = [
            name
            for name in cells
            if are_times_of_day(cells[name])
            and (name in time_names or not are_numbers(cells[name]))
            if not is_zone_column(name, cells[name])
        ]
        dates = [name for name in cells if are_dates(cells[name])]
        # 10.03.04 could be a date or a time of day.
        dates.sort(
            key=lambda name: (
                name in clock_candidates,
                name in clock_candidates and "date" not in normalize_name(name),
            )
        )
        clock_names = [name for name in clock_candidates if name not in dates[:1]][
            :1
        ] or get_clock_columns(parts)
        if epochs := [name for name in time_names if name in cells and are_epochs(cells[name])]:
            return epochs[:1]
        if dates:
            return dates[:1] + (clock_names if are_whole_days(cells[dates[0]]) else [])
        if date_parts := get_date_columns(parts):
            return date_parts + clock_names
        timestamp_names = [name for name in time_names if name not in clock_names] + [
            name for name in self._unassigned if self._has_timestamps(name)
        ]
        if date_names := [
            name for name in timestamp_names if DATE_HINT.search(normalize_name(name))
        ]:
            return date_names[:1] + clock_names
        if (
            timestamp_names
            and are_packed_dates(cells.get(timestamp_names[0], []))
            and len(cells[timestamp_names[0]][0]) == 8
        ):
            return timestamp_names[:1] + clock_names
        if len(parts) < 2 or "hour" not in parts:  # Otherwise `time` is only the hour.
            timestamp_names = time_names or timestamp_names
        return timestamp_names[:1] or self._find_incomplete_time(block, parts, clock_candidates)

    def _find_incomplete_time(
        self, block: pl.DataFrame, parts: dict[str, str], clocks: list[str]
    ) -> list[str]:
        """Rule out row order if any column resembles a time or a part of one."""
        names = find_unnamed_time_parts(block, self._unassigned)
        if list(parts) == ["year"] and not clocks:
            labels = [name for name in self._unassigned if not are_numbers(self._samples[name])]
            if block.select(parts["year"], *self.series, *labels).n_unique() == len(block):
                return [parts["year"]]
        named = [*parts.values(), *clocks]
        if "year" in parts or (len(named) > 1 and max(map(len, named)) > 1):
            names = [name for name in self._unassigned if name in named or name in names]
        if names:
            raise InputFormatError(
                f"columns {format_names(names)} are parts of a time in an unknown layout: "
                'give each part as --time-column, with a --time-format such as "%Y %j %H%M", '
                "or use the order of rows with --ignore-column"
            )
        texts = [
            name
            for name in self._unassigned
            if resemble_times(cells := self._samples[name]) and not are_numbers(cells)
            if len(set(cells)) > 1 and not _KEY_NAME.fullmatch(normalize_name(name))
        ]
        return (texts or clocks)[:1]

    def _has_timestamps(self, name: str) -> bool:
        """Return whether column `name` holds timestamps.

        A counter resembles epoch numbers, so those require a hint in the name, or a monotonic first
        column.
        """
        cells = self._samples[name]
        is_monotonic = len(self._all_names) > 1 and sorted(cells) in (cells, cells[::-1])
        if _TIME_NAME_HINT.fullmatch(normalize_name(name)) or (
            name == self._all_names[0] and is_monotonic
        ):
            return are_epochs(cells) or are_packed_dates(cells) or start_with_dates(cells)
        return start_with_dates(cells) or (
            is_monotonic and are_packed_dates(cells) and len(cells[0]) > 8 and cells[0] != cells[-1]
        )

    def _find_keys_by_name(self, block: pl.DataFrame) -> list[str]:
        """Return the columns whose names identify them as the series keys of a long table."""
        serial_numbers = [
            name
            for name in self._unassigned
            if name in self._identifiers and is_device_identifier(name)
            if 1 < block[name].drop_nulls().n_unique() <= len(block) / 2
        ]
        keys = [
            name
            for name in self._match_names(_KEY_NAME)
            if normalize_name(name).endswith("id") or not self._is_numeric(name)
            if block[name].n_unique() <= len(block) / 2 and self._samples[name]
        ]
        return keys or serial_numbers

    def _find_keys_by_content(self, block: pl.DataFrame) -> list[str]:
        """Return the columns that distinguish rows with equal timestamps."""
        keys = self.time + self.horizon + self.series
        keys += [self.zones.column] if self.zones and self.zones.column not in keys else []
        if not self.time or (
            key_count := block.select(keys).n_unique()
        ) > MAX_REPEATED_KEY_FRACTION * len(block):
            return []
        low_cardinality = [
            n for n in self._unassigned if 1 < block[n].n_unique() <= 2 * len(block) / key_count
        ]
        text_names = [
            name
            for name in low_cardinality
            if name in self._text_columns and not self._is_numeric(name)
        ]
        text_names = [name for name in text_names if name not in self._identifiers]
        identifiers = [name for name in low_cardinality if name in self._identifiers]
        for names in (
            *([name] for name in text_names),
            text_names,
            *([name] for name in identifiers + low_cardinality),
        ):
            if names and block.select(*keys, *names).n_unique() > MIN_UNIQUE_KEY_FRACTION * len(
                block
            ):
                if names[0] in text_names + identifiers:
                    return names
                raise InputFormatError(
                    f'timestamps repeat, and "{names[0]}" distinguishes the rows: give it as '
                    "--series-column, as a second --time-column, or as --ignore-column"
                )
        return []


def create_no_readings_error(names: Sequence[str]) -> InputFormatError:
    """Create the error for a table in which the columns `names` have no values."""
    return InputFormatError(
        f"no readings: every cell of {format_names(names)} is empty or marks a missing value"
    )


def create_multiple_series_error(column: str) -> InputFormatError:
    """Create the error for a table in which `column` appears to be an unassigned series key."""
    return InputFormatError(
        f'the rows appear to belong to several series, named in "{column}": '
        "give that column as --series-column, or as --ignore-column"
    )


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Format at most `max_count` of `names` for a message, with the count of the others."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(repr(name[:60]) for name in names[:max_count]) + suffix
