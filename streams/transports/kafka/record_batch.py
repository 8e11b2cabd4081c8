"""Kafka's record batches (format 2), framed in a kernel: aiokafka takes a call for each record."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....conformal.jit import Array, kernel
from ...codecs.packed_bytes import PackedBytes, copy_bytes
from .aiokafka_internals import BATCH_HEADER_BYTES, FramedBatch

BATCH_BYTES = 512 * 1024
"""The largest batch, unless it has a single record."""

_MAX_RECORD_OVERHEAD_BYTES = 23
"""Derived: four varints of up to five bytes, and three empty fields."""


def build_record_batches(
    keys: Sequence[bytes | None],
    values: Sequence[bytes | None],
    transactional: bool,
    max_bytes: int = BATCH_BYTES,
) -> Iterator[FramedBatch]:
    """Yield batches of `keys` and `values` for an idempotent producer's `send_batch`.

    Only a batch with a single record may exceed `max_bytes`.
    """
    fields = (*_pack_field(keys), *_pack_field(values))
    start = 0
    while start < len(values):
        frame, record_count = _encode_records(start, min(max_bytes, BATCH_BYTES), *fields)
        yield FramedBatch(frame, record_count, transactional)
        start += record_count


def _pack_field(items: Sequence[Any]) -> tuple[Array, Array, Array]:
    """Return the byte buffer, offsets and sizes of `items`. The size of None is -1."""
    null_mask = (
        [] if isinstance(items, PackedBytes) or all(items) else [item is None for item in items]
    )
    packed = PackedBytes.from_items([item or b"" for item in items] if null_mask else items)
    sizes = packed.offsets[1:] - packed.offsets[:-1]
    sizes[null_mask] = -1
    return packed.byte_buffer, packed.offsets, sizes


@kernel
def _encode_records(
    start: int,
    max_bytes: int,
    keys: Array,
    key_offsets: Array,
    key_sizes: Array,
    values: Array,
    value_offsets: Array,
    value_sizes: Array,
) -> tuple[Array, int]:
    """Encode the records from index `start` on that fit in `max_bytes`, and at least one.

    Parameters
    ----------
    keys, key_offsets, key_sizes, values, value_offsets, value_sizes : ndarray
        The results of `_pack_field` for the keys and for the values. They are not modified.

    Returns
    -------
    frame : ndarray of uint8
        `BATCH_HEADER_BYTES` of uninitialized space, followed by the records.
    record_count : int
        The number of records in `frame`.
    """
    stop = start
    capacity = BATCH_HEADER_BYTES
    while stop < len(value_sizes):
        record_bytes = key_sizes[stop] + value_sizes[stop] + _MAX_RECORD_OVERHEAD_BYTES
        if stop > start and capacity + record_bytes > max_bytes:
            break
        stop += 1
        capacity += record_bytes
    frame = np.empty(capacity, np.uint8)
    offset = BATCH_HEADER_BYTES
    for i in range(start, stop):
        key_size = key_sizes[i]
        value_size = value_sizes[i]
        key_bytes = _get_varint_size(key_size) + max(key_size, 0)
        value_bytes = _get_varint_size(value_size) + max(value_size, 0)
        record_bytes = 3 + _get_varint_size(i - start) + key_bytes + value_bytes
        offset = _write_varint(frame, offset, record_bytes)
        frame[offset] = frame[offset + 1] = 0  # The attributes and the timestamp delta.
        offset = _write_varint(frame, offset + 2, i - start)
        offset = _write_varint(frame, offset, key_size)
        offset = copy_bytes(frame, offset, keys, key_offsets[i], key_offsets[i + 1])
        offset = _write_varint(frame, offset, value_size)
        offset = copy_bytes(frame, offset, values, value_offsets[i], value_offsets[i + 1])
        offset = _write_varint(frame, offset, 0)  # The header count.
    return frame[:offset], stop - start


@kernel
def _write_varint(frame: Array, offset: int, number: int) -> int:
    """Write `number` into `frame` at `offset` as a zigzag varint, and return the next offset."""
    remainder = (number << 1) ^ (number >> 63)
    while remainder > 127:
        frame[offset] = remainder & 127 | 128
        offset += 1
        remainder >>= 7
    frame[offset] = remainder
    return offset + 1


@kernel
def _get_varint_size(number: int) -> int:
    """Return the bytes that `_write_varint` takes for a `number` of -1 or more."""
    return 1 + (number >= 2**6) + (number >= 2**13) + (number >= 2**20) + (number >= 2**27)
