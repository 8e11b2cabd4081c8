"""JSON Lines of native records, decoded as the service decodes messages."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..codecs.missing_values import parse_sentinels
from ..codecs.record_decoder import MAX_RECORD_BYTES, decode_records
from ..codecs.timestamps import TimestampParser
from ..schema.records import Records
from ..schema.results import Rejection
from .chunk import FileChunk
from .column_roles import RECORD_FIELDS, ROW_ERROR_COLUMN, is_known_name
from .json_depth import check_json_depth
from .settings import FileSettings, describe_zone
from .time_order import TimeStepCounter, has_lagging_series, interleave_series, sort_by_time
from .type_inference import are_numbers

SAMPLE_LINES = 30_000

_CONTENT_FIELDS = ("value", "forecast", "probabilities", "label")
_TABLE_SETTINGS = {
    *("series_column", "time_column", "value_column", "forecast_column", "ignore_column"),
    *("time_format", "date_order", "decimal"),
}
_MIN_FORWARD_STEPS_PER_BACKWARD_STEP = 3
"""Tuned by inspection: with fewer, the lines are not in order of arrival."""
_LOCAL_TIME = re.compile(rb'"time":\s*"[-\d]+[T ][\d:.]+"')
_decode_object = msgspec.json.Decoder(dict).decode


def split_lines(blocks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield the lines that each block completes.

    An oversized line is truncated to bound memory, but still exceeds `MAX_RECORD_BYTES`.
    """
    partial_line = b""
    for block in blocks:
        lines = (partial_line + block).splitlines()
        partial_line = b"" if block.endswith(b"\n") else lines.pop()[: MAX_RECORD_BYTES + 1]
        partial_line += b"\r" * block.endswith(b"\r")  # The next block may complete a CRLF.
        yield lines
    yield partial_line.splitlines()


def are_native_records(head: bytes, settings: FileSettings) -> bool:
    """Return whether the lines of `head` are native records, rather than rows of a table."""
    objects = []
    for line in islice(chain.from_iterable(split_lines([head])), 100):
        with suppress(ValueError, RecursionError):
            objects.append(_decode_object(line))
    table_settings = settings.model_dump(exclude_defaults=True).keys() & _TABLE_SETTINGS
    return not table_settings and (not objects or any(map(_is_record, objects)))


def _is_record(fields: dict[str, Any]) -> bool:
    other_fields = fields.keys() - {*RECORD_FIELDS, *_CONTENT_FIELDS}
    has_foreign_names = (other_fields and fields.keys().isdisjoint(_CONTENT_FIELDS)) or (
        "time" not in fields and any(map(is_known_name, other_fields))
    )
    has_quoted_value = isinstance(value := fields.get("value"), str) and are_numbers([value])
    return "series" in fields and not has_foreign_names and not has_quoted_value


def parse_json_table(text: bytes) -> pl.DataFrame:
    """Parse a row per line, and set `ROW_ERROR_COLUMN` where a line is not a JSON object."""

    def validate_line(line: bytes) -> bytes:
        try:
            check_json_depth(line)
            _decode_object(line)
        except ValueError as error:
            return msgspec.json.encode({ROW_ERROR_COLUMN: str(error) if line.strip() else None})
        return line

    return pl.read_ndjson(
        b"\n".join(map(validate_line, text.splitlines())), infer_schema_length=None
    )


def _normalize_spaces(names: list[Any]) -> list[Any]:
    """Strip `names` and replace no-break spaces, as for a table. None is preserved."""
    normalized = {name: name and name.replace("\xa0", " ").strip() for name in set(names)}
    if all(name == replacement for name, replacement in normalized.items()):
        return names
    return [normalized[name] for name in names]


class JsonLinesReader:
    """Decodes blocks of UTF-8 lines, as `split_lines` yields them, to chunks.

    Parameters
    ----------
    settings : FileSettings
        The time zone and the missing values.
    batch_size : int
        The maximum lines per chunk.
    """

    def __init__(self, settings: FileSettings, batch_size: int) -> None:
        self._settings = settings
        self._batch_size = batch_size

    def describe_time_zone(self, head: bytes) -> str:
        """Return a log suffix with the time zone if `head` has local times, or else ""."""
        return f"; times {describe_zone(self._settings.zone)}" if _LOCAL_TIME.search(head) else ""

    def is_unsorted(self, blocks: Iterable[list[bytes]]) -> bool:
        """Return whether the first lines all have values, and many step backward in time."""
        lines = list(islice(chain.from_iterable(blocks), SAMPLE_LINES))
        if b'"probabilities"' in b"".join(lines):  # Sorting would bring late labels forward.
            return False
        keys = self._read_sort_keys([lines])
        steps = TimeStepCounter().add_block(keys)
        max_backward_count = max(1, steps.forward_count / _MIN_FORWARD_STEPS_PER_BACKWARD_STEP)
        return bool(keys["has_value"].all()) and steps.backward_count > max_backward_count

    def has_lagging_series(self, blocks: Iterable[list[bytes]]) -> bool:
        """Return whether a series comes after later readings of others, as in concatenated logs."""
        return has_lagging_series(self._read_sort_keys(blocks))

    def read_in_file_order(
        self, blocks: Iterable[list[bytes]], get_progress: Callable[[], float]
    ) -> Iterator[FileChunk]:
        """Yield chunks as `blocks` are read. `get_progress` returns the fraction read so far."""
        line_count = 0
        parse_timestamps = TimestampParser(self._settings.zone or "+00:00")
        for lines in blocks:
            for start in range(0, len(lines), self._batch_size):
                batch = lines[start : start + self._batch_size]
                line_numbers = np.arange(line_count + 1, line_count + 1 + len(batch))
                yield FileChunk(
                    *self._decode_lines(batch, line_numbers, parse_timestamps), get_progress()
                )
                line_count += len(batch)

    def read_in_time_order(
        self, blocks: Iterable[list[bytes]], preserve_series_order: bool
    ) -> Iterator[FileChunk]:
        """Load all `blocks`, and yield chunks in time order with the invalid lines last.

        With `preserve_series_order`, the series are interleaved and none is reordered.
        """
        lines = list(chain.from_iterable(blocks))
        keys = self._read_sort_keys([lines])
        if (
            self._settings.zone
            and not preserve_series_order
            and (steps := TimeStepCounter().add_block(keys)).backward_count > steps.forward_count
        ):
            # The repeated daylight-saving hour can be resolved only in forward order.
            keys = self._read_sort_keys([lines[::-1]]).with_columns(
                line=len(lines) + 1 - pl.col("line")
            )
        keys = interleave_series(keys) if preserve_series_order else sort_by_time(keys)
        rejected_lines = np.setdiff1d(np.arange(len(lines)) + 1, keys["line"].to_numpy())
        order = np.concatenate((keys["line"].to_numpy(), rejected_lines))
        for start in range(0, len(order), self._batch_size):
            line_numbers = order[start : start + self._batch_size]
            batch = [lines[i - 1] for i in line_numbers.tolist()]
            records, rejections = self._decode_lines(batch, line_numbers, TimestampParser())
            records.time[:] = keys["time"][start : start + len(line_numbers)]
            yield FileChunk(records, rejections, (start + len(line_numbers)) / len(order))

    def _read_sort_keys(self, blocks: Iterable[list[bytes]]) -> pl.DataFrame:
        """Return `line`, `series`, `time` and `has_value` for each line that is a record."""
        return pl.concat(
            pl.DataFrame(
                {
                    "line": records.message_index,
                    "series": pl.Series(records.series, dtype=pl.String),
                    "time": records.time,
                    "has_value": np.isnan(records.forecast) | ~np.isnan(records.value),
                }
            )
            for records, _, _ in self.read_in_file_order(chain(blocks, [[b""]]), float)
        )

    def _decode_lines(
        self, lines: list[bytes], line_numbers: NDArray[np.int64], parse_timestamps: TimestampParser
    ) -> tuple[Records, list[Rejection]]:
        records, rejections = decode_records(
            lines, np.zeros(len(lines), np.int64), parse_timestamps
        )
        if missing := self._settings.missing:
            for column in (records.value, records.forecast, records.features.value):
                column[np.isin(column, parse_sentinels(missing))] = np.nan
        series = _normalize_spaces(records.series)
        cohort = records.cohort and _normalize_spaces(records.cohort)
        records = records._replace(
            message_index=line_numbers[records.message_index], series=series, cohort=cohort
        )
        return records, [
            rejection._replace(message_index=int(line_numbers[rejection.message_index]))
            for rejection in rejections
            if lines[rejection.message_index].strip()
        ]
