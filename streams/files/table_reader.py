"""Conversion of table cells to records. Rows are spooled until their time order is known."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby

import numpy as np
import polars as pl

from ...conformal.numerics.time_bins import DAY_NS
from ..codecs.missing_values import parse_sentinels
from ..codecs.timestamps import convert_to_utc
from ..schema.errors import InputFormatError
from ..schema.records import UNCERTAINTY_FIELDS, Records, SparseFeatures
from ..schema.results import Rejection
from ..schema.time import INVALID_TIME, NO_TIME
from .chunk import FileChunk
from .column_roles import (
    LINE_NUMBER_COLUMN,
    MAX_REPEATED_KEY_FRACTION,
    MIN_UNIQUE_KEY_FRACTION,
    ROW_ERROR_COLUMN,
    ColumnRoles,
    TableSource,
    create_multiple_series_error,
    create_no_readings_error,
    format_names,
)
from .day_rows import unpivot_day_rows
from .delimited_source import DelimitedSource
from .number_parser import concatenate_columns, parse_numbers
from .settings import FileSettings, describe_zone
from .spool import TableSpool
from .time_order import MIN_ROWS_PER_SERIES, TimeStepCounter, has_stacked_series, sort_by_time
from .type_inference import GAP_MARKERS

log = logging.getLogger("driftband")

_ERROR = pl.col("error")
"""Null, or the reason for rejecting a reading, a colon and the detail."""
_IS_IN_REPEATED_HOUR = pl.col("time") != pl.col("second_occurrence")


def read_table(
    source: TableSource, label: str, default_series: str, settings: FileSettings, batch_size: int
) -> Iterator[FileChunk]:
    """Read a table, log how it was interpreted, and yield its readings.

    Parameters
    ----------
    source : TableSource
        The table.
    label : str
        The name of the file, for the log.
    default_series : str
        The series name if the table has no series column.
    settings : FileSettings
        Overrides of the detected roles and formats.
    batch_size : int
        The maximum readings per chunk.

    Raises
    ------
    InputFormatError
        If the table is ambiguous or has no readings. This precedes the first chunk.
    """
    source, roles = unpivot_day_rows(source, ColumnRoles(source, settings), settings)
    converter = _ReadingConverter(roles, default_series, settings)
    steps = TimeStepCounter()
    repeated_hour_rows = []
    with closing(TableSpool()) as spool:
        for block in filter(len, source):
            spool.add_frame(rows := converter.convert_block(block))
            valid_rows = rows.filter(_ERROR.is_null())
            steps.add_block(valid_rows.filter("has_value", ~_IS_IN_REPEATED_HOUR))
            if len(ambiguous_rows := valid_rows.filter(_IS_IN_REPEATED_HOUR)):
                repeated_hour_rows.append(
                    ambiguous_rows.select("series", "horizon", "time", LINE_NUMBER_COLUMN)
                )
        if not spool.row_count:
            raise create_no_readings_error(roles.values + roles.forecast)
        # A cohort shares scores, so no series may run ahead of the others.
        needs_sort = steps.backward_count > 0 or bool(roles.cohort and roles.time)
        should_sort = settings.sort == "always" or (settings.sort == "auto" and needs_sort)
        if settings.sort == "auto" and steps.backward_count:
            _validate_series_keys(source, roles, spool, steps)
        log.info("Reading %s: %s", label, source.description)
        for line in converter.describe_table():
            log.info("  %s", line)
        if steps.zero_count and not roles.horizon:
            log.info(
                "  %s readings repeat the previous time of their series, and keep their order "
                "(--series-column if they are different series)",
                f"{steps.zero_count:,}",
            )
        if should_sort:
            log.info("  sorted by time")
        blocks = iter(spool)
        if repeated_hour_rows:
            resolved_time = _resolve_repeated_hour(
                pl.concat(repeated_hour_rows),
                is_newest_first=steps.backward_count > steps.forward_count,
            )
            blocks = (rows.with_columns(time=resolved_time) for rows in blocks)
        yielded_count = 0
        for rows in [sort_by_time(pl.concat(blocks))] if should_sort else blocks:
            for batch in rows.iter_slices(batch_size):
                yielded_count += len(batch)
                yield FileChunk(*_build_records(batch, roles), yielded_count / spool.row_count)


class _ReadingConverter:
    """Converts blocks of cells to a row per reading, and collects statistics for the log."""

    def __init__(self, roles: ColumnRoles, default_series: str, settings: FileSettings) -> None:
        self._roles = roles
        self._default_series = default_series
        self._settings = settings
        self._sentinels = parse_sentinels(settings.missing)
        self._decimal_separators = roles.decimal_detector.get_separators(
            [*roles.values, *roles.forecast, *roles.uncertainty.values(), *roles.features]
        )
        self._missing_count = 0
        self._has_local_times = False
        self._suspected_sentinel: float | None = None

    def convert_block(self, block: pl.DataFrame) -> pl.DataFrame:
        """Return a row per reading of `block`, without the missing ones, with `error` set."""
        roles = self._roles
        block = roles.strip_units(block)
        rows = self._parse_shared_columns(block)
        dtypes = block.schema
        column_groups = groupby(
            roles.values, lambda name: (dtypes[name], self._decimal_separators[name])
        )
        values = pl.concat(
            [self._parse_number_columns(block, list(names)) for _, names in column_groups]
            or [
                pl.DataFrame(schema={"value": pl.Float64, "cell_error": pl.String}).clear(
                    len(block)
                )
            ]
        )
        if roles.is_wide:
            row, column = np.divmod(np.arange(len(values)), len(roles.values))
            names = pl.Series(roles.values).gather(column)
            rows = rows[row]
            values = values[column * len(block) + row]
            rows = rows.with_columns(series=rows["series"] + "/" + names if roles.series else names)
            is_first_column = pl.Series(column == 0)  # An error in the whole row is reported once.
            keep_mask = rows["error"].is_null() | is_first_column
            rows = rows.filter(keep_mask)
            values = values.filter(keep_mask)
        value = pl.col("value")
        not_finite = pl.when(value.is_nan()).then(pl.lit("not_finite:the value is NaN"))
        rows = rows.hstack(values)
        if roles.forecast:  # A forecast whose value is not yet known.
            is_pending = value.is_nan() & pl.col("forecast").is_not_null()
            rows = rows.with_columns(pl.when(~is_pending).then(value))
        rows = rows.with_columns(
            error=pl.coalesce(_ERROR, "cell_error", not_finite), has_value=value.is_not_null()
        )
        has_other_content = pl.col("forecast", *roles.uncertainty, "error").is_not_null()
        present_rows = rows.filter(pl.any_horizontal("has_value", has_other_content))
        self._missing_count += len(rows) - len(present_rows)
        self._suspected_sentinel = self._suspected_sentinel or _detect_sentinel(
            present_rows["value"]
        )
        return present_rows.drop("cell_error")

    def describe_table(self) -> Iterator[str]:
        """Yield log lines on the column roles, the formats and the missing values."""
        roles = self._roles
        if roles.time:
            line = f"time: {format_names(roles.time)}, {roles.date_parser.description}"
            if self._has_local_times and roles.zones:
                line += f", zones in {roles.zones.column!r}"
            elif self._has_local_times:
                line += f", {describe_zone(roles.date_parser.zone)}"
            yield line
        else:
            yield "time: none, so row order is used"
        columns = {
            "series": roles.series,
            "one series per column" if roles.is_wide else "value": roles.values,
            "forecast": [*roles.forecast, *roles.uncertainty.values()],
            "features": roles.features,
            "ignored": roles.ignored,
        }
        yield "; ".join(
            f"{role}: {format_names(names)}" for role, names in columns.items() if names
        )
        separator_name = "commas" if "," in self._decimal_separators.values() else "points"
        if roles.decimal_detector.is_ambiguous:
            yield f"decimal {separator_name} (--decimal if they group thousands)"
        elif separator_name == "commas":
            yield "decimal commas"
        if self._missing_count:
            yield f"{self._missing_count:,} missing readings skipped"
        if sentinel := self._suspected_sentinel:
            yield f"if {sentinel:g} marks a missing value, give --missing {sentinel:g}"

    def _parse_shared_columns(self, block: pl.DataFrame) -> pl.DataFrame:
        """Parse the columns other than the value, which all readings of a row share."""
        roles = self._roles
        columns: dict[str, pl.Expr | pl.Series] = {
            "series": pl.lit(self._default_series),
            "forecast": pl.lit(None, pl.Float64),
            "horizon": pl.lit(1.0),
            "time": pl.lit(NO_TIME),
            "second_occurrence": pl.lit(NO_TIME),
        }
        row_errors = [("bad_row:" + block[ROW_ERROR_COLUMN])] if ROW_ERROR_COLUMN in block else []
        if roles.time:
            time, second_occurrence, error = self._parse_times(block)
            columns |= {"time": time, "second_occurrence": second_occurrence}
            row_errors.append(error)
        for field, names in (("series", roles.series), ("cohort", roles.cohort)):
            if names:
                parts = [_normalize_spaces(block[name].cast(pl.String)) for name in names]
                joined = pl.concat_str(parts, separator="/", ignore_nulls=len(parts) > 1)
                columns[field] = pl.select(joined).to_series()
        numeric = {f"feature {i}": name for i, name in enumerate(roles.features)}
        numeric |= dict(zip(["forecast"], roles.forecast, strict=False))
        numeric |= dict(zip(["horizon"], roles.horizon, strict=False))
        for field, name in (numeric | roles.uncertainty).items():
            numbers, error = self._parse_number_columns(block, [name])
            columns[field] = numbers.fill_nan(None)
            if error.null_count() < len(error):
                row_errors.append(error)
        horizon = pl.col("horizon").fill_null(1)
        return (
            block.select(
                block[LINE_NUMBER_COLUMN],
                **columns,
                error=pl.coalesce(*row_errors, pl.lit(None, pl.String)),
            )
            .with_columns(
                pl.col("series").fill_null(""),
                horizon=pl.when(horizon % 1 == 0).then(horizon.clip(0, 2**31)).otherwise(0),
            )
            .cast({LINE_NUMBER_COLUMN: pl.Int64, "horizon": pl.Int64})
        )

    def _parse_times(self, block: pl.DataFrame) -> tuple[pl.Series, pl.Series, pl.Series]:
        """Return the UTC time, its second occurrence in a repeated hour, and the row errors."""
        time, is_local = self._roles.date_parser.parse_times(block)
        second_occurrence = time.copy()
        self._has_local_times |= bool(is_local.any())
        zone = self._roles.date_parser.zone
        zones = self._roles.zones
        for row_zone, mask in zones.group_rows(block, is_local) if zones else [(zone, is_local)]:
            if row_zone:
                wall_times = time[mask]
                time[mask] = convert_to_utc(wall_times, row_zone)
                second_occurrence[mask] = convert_to_utc(wall_times, row_zone, fold=1)
        error = pl.Series(dtype=pl.String).clear(len(block))
        if len(invalid_indices := np.flatnonzero(time == INVALID_TIME)):
            invalid_cells = block.select(self._roles.time)[invalid_indices].cast(
                {pl.selectors.temporal(): pl.Int64}
            )
            cells = invalid_cells.cast(pl.String).fill_null("").get_columns()
            text = pl.select(pl.concat_str(cells, separator=" ")).to_series().str.head(60)
            error.scatter(
                invalid_indices,
                'bad_time:"' + text + f'" is not a time in {zone or "UTC"} from 1900 to 2150',
            )
        return pl.Series(time), pl.Series(second_occurrence), error

    def _parse_number_columns(self, block: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        """Parse and concatenate columns of one dtype into `value` and `cell_error`."""
        cells = concatenate_columns(block, names)
        numbers = parse_numbers(cells, self._decimal_separators.get(names[0], "."))
        error = pl.Series(dtype=pl.String).clear(len(cells))
        if numbers.null_count() > cells.null_count():
            blanks = [*GAP_MARKERS, *map(str.lower, self._settings.missing)]
            is_nonblank = ~cells.str.to_lowercase().is_in(blanks)
            invalid_indices = (numbers.is_null() & is_nonblank).arg_true()
            text = cells[invalid_indices].str.head(60)
            name = pl.Series(names)[invalid_indices // len(block)]
            detail = 'bad_field:"' + text + '" in column "' + name.str.head(60)
            error.scatter(invalid_indices, detail + '" is not a number')
        if self._sentinels:
            sentinels = pl.Series(self._sentinels).cast(
                pl.Float32 if cells.dtype == pl.Float32 else pl.Float64
            )
            is_sentinel = numbers.is_in(sentinels.to_list()).fill_null(False)
            numbers = numbers.set(is_sentinel, None)
        return pl.DataFrame({"value": numbers, "cell_error": error})


def _normalize_spaces(names: pl.Series) -> pl.Series:
    return names.str.strip_chars().str.replace_all("\xa0", " ", literal=True)


def _validate_series_keys(
    source: TableSource, roles: ColumnRoles, spool: TableSpool, steps: TimeStepCounter
) -> None:
    """Raise `InputFormatError` if sorting an unsorted table would merge different series."""
    if roles.candidate_key_columns and roles.series:
        _check_series_complete(source, roles, spool)
    elif roles.candidate_key_columns:
        _check_not_stacked(source, roles.candidate_key_columns, spool)
    title = source.differing_title if isinstance(source, DelimitedSource) else None
    if title and steps.forward_count and not roles.series:
        raise InputFormatError(
            f'the table under "{title}" goes back in time, so it may be another series: '
            "save each table as its own file, or merge them with --sort always"
        )


def _check_series_complete(source: TableSource, roles: ColumnRoles, spool: TableSpool) -> None:
    """Raise if the key columns inferred from the first block do not distinguish later rows."""
    rows = spool.scan_frames().filter(_ERROR.is_null())
    rows = rows.select(
        LINE_NUMBER_COLUMN, key=pl.struct("series", "time", "horizon").hash()
    ).collect()
    distinct_count = rows["key"].n_unique()
    if distinct_count > MAX_REPEATED_KEY_FRACTION * len(rows):
        return
    cells = pl.concat(
        block.select(LINE_NUMBER_COLUMN, *roles.candidate_key_columns)
        for block in filter(len, source)
    )
    row_indices = cells[LINE_NUMBER_COLUMN].cast(pl.Int64).search_sorted(rows[LINE_NUMBER_COLUMN])
    for name in roles.candidate_key_columns:
        labels = cells[name].gather(row_indices)
        key_count = pl.DataFrame({"key": rows["key"], "label": labels}).n_unique()
        is_unique = key_count > MIN_UNIQUE_KEY_FRACTION * len(rows)
        max_label_count = len(rows) / MIN_ROWS_PER_SERIES
        if name in roles.values or name in roles.features:
            # Any measurement distinguishes rows with coarse timestamps, but has more values.
            max_label_count = min(max_label_count, 2 * len(rows) / distinct_count)
        if is_unique and labels.n_unique() <= max_label_count:
            raise InputFormatError(
                f'the rows appear to belong to several series, named in "{name}": give each of '
                f"{format_names([*roles.series, name])} as --series-column"
            )


def _check_not_stacked(source: TableSource, names: list[str], spool: TableSpool) -> None:
    """Raise if a column in `names` labels concatenated series, which sorting would merge."""
    cells = pl.concat(block.select(LINE_NUMBER_COLUMN, *names) for block in filter(len, source))
    times = (
        spool.scan_frames().select(LINE_NUMBER_COLUMN, "time").unique(LINE_NUMBER_COLUMN).collect()
    )
    lines = cells.select(LINE_NUMBER_COLUMN).cast(pl.Int64)
    time = lines.join(times, LINE_NUMBER_COLUMN, "left", maintain_order="left")["time"]
    for name in names:
        if has_stacked_series(cells[name], time):
            raise create_multiple_series_error(name)


def _detect_sentinel(values: pl.Series) -> float | None:
    """Return an integer that recurs far below all other `values`, or None."""
    numbers = values.to_numpy()
    lowest = np.nanmin(numbers, initial=0)
    is_isolated = (
        lowest <= -99 and lowest.is_integer() and not (numbers[numbers > lowest] < lowest / 2).any()
    )
    return float(lowest) if is_isolated and 1 < (numbers == lowest).sum() < len(numbers) else None


def _resolve_repeated_hour(repeated_hour_rows: pl.DataFrame, is_newest_first: bool) -> pl.Expr:
    """Return the expression for the UTC time of each row.

    In the hour that repeats when daylight saving time ends, the second occurrence begins where a
    series' timestamps step backward or, if they never do, at the first duplicate.
    """
    time = pl.col("time")
    is_backward_step = (time.diff() < 0).fill_null(False)
    # A time that occurs more than twice is a coarse timestamp.
    is_repetition = ~time.is_first_distinct() & (time.unique_counts().max() <= 2)
    is_second_occurrence = (
        pl.when(is_backward_step.any()).then(is_backward_step.cum_max()).otherwise(is_repetition)
    )
    repeated_hour_rows = repeated_hour_rows.reverse() if is_newest_first else repeated_hour_rows
    second_lines = repeated_hour_rows.filter(
        is_second_occurrence.over("series", "horizon", time // DAY_NS)
    )[LINE_NUMBER_COLUMN].unique()
    return (
        pl.when(pl.col(LINE_NUMBER_COLUMN).is_in(second_lines.implode()))
        .then("second_occurrence")
        .otherwise(time)
    )


def _build_records(rows: pl.DataFrame, roles: ColumnRoles) -> tuple[Records, list[Rejection]]:
    errors = rows.select(LINE_NUMBER_COLUMN, _ERROR).drop_nulls().iter_rows()
    rejections = [Rejection(line, *error.split(":", 1)) for line, error in errors]
    rows = rows.filter(_ERROR.is_null()) if rejections else rows
    features = SparseFeatures.create_empty(len(rows))
    if roles.features:
        matrix = rows.select(pl.selectors.starts_with("feature ")).to_numpy(order="c")
        features = SparseFeatures.from_columns(roles.features, matrix)
    line_numbers, time, value, forecast, horizon = (
        rows[name].to_numpy(writable=True)
        for name in (LINE_NUMBER_COLUMN, "time", "value", "forecast", "horizon")
    )
    series = rows["series"].to_list()
    cohort = rows["cohort"].to_list() if roles.cohort else None
    arrival_ns = np.zeros(len(rows), np.int64)
    records = Records(
        line_numbers, series, time, arrival_ns, value, forecast, horizon, features, cohort
    )
    if roles.uncertainty:
        absent = np.full(len(rows), np.nan)
        columns = [rows[name].to_numpy() if name in rows else absent for name in UNCERTAINTY_FIELDS]
        records = records._replace(uncertainty=np.column_stack(columns))
    return records, rejections
