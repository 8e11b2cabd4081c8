"""Encodes a table as a JSON object per row.

Libraries encode whole columns, and a kernel interleaves them. That takes a third of the time of
encoding an object per row.
"""

import functools
from typing import Any

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from ...conformal.jit import Array, kernel
from ..schema.results import Table
from ..schema.time import format_times
from .packed_bytes import PackedBytes, copy_bytes

_NUMPY_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
_CLOSING_BRACE = ord("}")
_encode_lines = msgspec.json.Encoder().encode_lines


def encode_json_rows(table: Table) -> PackedBytes:
    """Return a JSON object per row of `table`. NaN and infinity become null."""
    if not (row_count := len(next(iter(table.values())))):
        return PackedBytes.from_items([])
    prefixes = _encode_prefixes(tuple(table))
    columns = PackedBytes.from_items(list(map(_encode_column, table.values())))
    return PackedBytes(
        *_interleave_columns(
            row_count, prefixes.byte_buffer, prefixes.offsets, columns.byte_buffer, columns.offsets
        )
    )


@functools.cache
def _encode_prefixes(names: tuple[str, ...]) -> PackedBytes:
    """Return the text that precedes each column's value: `{"a":`, `,"b":` and so on."""
    separators = [b"{"] + [b","] * (len(names) - 1)
    return PackedBytes.from_items(
        [b"%s%s:" % pair for pair in zip(separators, map(orjson.dumps, names), strict=True)]
    )


def _encode_column(column: NDArray[Any]) -> bytes:
    """Return the JSON of each value, followed by a terminator byte that no value contains."""
    if column.dtype == object:
        return _encode_lines(column.tolist())
    if column.dtype.kind == "M" and (column.view(np.int64) % 1000).any():
        return _encode_lines(format_times(column))  # orjson truncates to microseconds.
    return orjson.dumps(np.ascontiguousarray(column), option=_NUMPY_OPTIONS)[1:-1] + b","


@kernel
def _interleave_columns(
    row_count: int, prefixes: Array, prefix_offsets: Array, columns: Array, column_offsets: Array
) -> tuple[Array, Array]:
    """Return the byte buffer and the offsets of the rows.

    Parameters
    ----------
    row_count : int
        The number of values in each column.
    prefixes, prefix_offsets : ndarray
        The packed output of `_encode_prefixes`.
    columns, column_offsets : ndarray
        The packed outputs of `_encode_column`. The last byte of each is its terminator.
    """
    output = np.empty(row_count * (len(prefixes) + 1) + len(columns), np.uint8)
    row_offsets = np.zeros(row_count + 1, np.int64)
    cursors = column_offsets[:-1].copy()
    offset = 0
    for row in range(row_count):
        for column in range(len(cursors)):
            start, stop = prefix_offsets[column], prefix_offsets[column + 1]
            offset = copy_bytes(output, offset, prefixes, start, stop)
            cursor = cursors[column]
            terminator = columns[column_offsets[column + 1] - 1]
            while columns[np.uint64(cursor)] != terminator:
                output[np.uint64(offset)] = columns[np.uint64(cursor)]
                offset += 1
                cursor += 1
            cursors[column] = cursor + 1
        output[offset] = _CLOSING_BRACE
        offset += 1
        row_offsets[row + 1] = offset
    return output[:offset], row_offsets
