"""The byte format of a snapshot: a sequence of chunks, each small enough for a Kafka message.

1. The first chunk is the line `driftband state VERSION`, then a JSON header.
2. The bytes of each array follow, in header order, as LZ4 blocks of at most `CHUNK_BYTES`.
3. The last chunk is the CRC-32 of all the others.

A file repeats the first line, then holds each chunk after its 4-byte length.
"""

import ast
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cramjam
import msgspec
import numpy as np
from numpy.typing import NDArray

from ...models.atomic_file import open_atomic_file
from ..schema.errors import CheckpointError

FORMAT_VERSION = 2
CHUNK_BYTES = 512 * 1024

_MAGIC = b"driftband state %d\n" % FORMAT_VERSION
_MAGIC_PATTERN = re.compile(rb"driftband state (\d)\n")
_lz4: Any = cramjam.lz4


class Snapshot(NamedTuple):
    """An engine's state as plain data.

    Attributes
    ----------
    settings : dict
        The settings under which it was computed, as JSON values.
    forecaster_identity : str
        `Forecaster.identity`. It survives moving a model file, and changes on retraining.
    arrays : dict of str to ndarray
        The state, by dotted key. The first segment of a key names its component.
    schema_versions : dict of str to int
        By component, the version of its keys and dtypes. An absent component is at version 1.
    algorithm_version : int
        The version of the computation that processes input from this state on.
    format_version : int
        The version of the byte format in which it was stored.
    """

    settings: dict[str, Any]
    forecaster_identity: str
    arrays: dict[str, NDArray[Any]]
    schema_versions: dict[str, int]
    algorithm_version: int
    format_version: int = FORMAT_VERSION


class _ArrayLayout(msgspec.Struct):
    row_layout: str = msgspec.field(name="row")
    """NumPy's description of the dtype, a space, and the shape of one row."""
    row_count: int = msgspec.field(name="rows")
    byte_count: int = msgspec.field(name="size")


class _Header(msgspec.Struct):
    """The defaults are the values of format 1, which lacks those fields."""

    settings: dict[str, Any]
    forecaster_identity: str = msgspec.field(name="forecaster")
    layouts: dict[str, _ArrayLayout] = msgspec.field(name="parts")
    schema_versions: dict[str, int] = {}
    algorithm_version: int = 1


def encode_chunks(snapshot: Snapshot) -> Iterator[bytes]:
    """Serialize `snapshot` lazily. Its arrays must not change until the last chunk is consumed."""
    layouts = {
        key: _ArrayLayout(describe_row_layout(array), len(array), array.nbytes)
        for key, array in snapshot.arrays.items()
    }
    header = _Header(
        snapshot.settings,
        snapshot.forecaster_identity,
        layouts,
        snapshot.schema_versions,
        snapshot.algorithm_version,
    )
    first_chunk = _MAGIC + msgspec.json.encode(header)
    checksum = zlib.crc32(first_chunk)
    yield first_chunk
    buffers = (array.reshape(-1).view(np.uint8) for array in snapshot.arrays.values())
    for block in _split_into_blocks(buffers):
        chunk = bytes(_lz4.compress_block(block.data, store_size=False))
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
    yield checksum.to_bytes(4)


def decode_chunks(chunks: Iterator[bytes]) -> Snapshot:
    """Deserialize a snapshot of this or an earlier format, without migrating it.

    Raises
    ------
    CheckpointError
        If `chunks` are not a snapshot, are of a newer format, or fail the checksum.
    """
    first_chunk = next(chunks, b"")
    if not (magic := _MAGIC_PATTERN.match(first_chunk)):
        raise CheckpointError("the checkpoint is damaged, or is not a state that Driftband saved")
    format_version = int(magic[1])
    if format_version > FORMAT_VERSION:
        raise CheckpointError(
            f"the checkpoint has format {format_version}, and this version of Driftband reads "
            f"formats 1 to {FORMAT_VERSION}. It was not modified. Upgrade Driftband."
        )
    try:
        header = msgspec.json.decode(first_chunk[magic.end() :], type=_Header)
        buffers = [np.zeros(layout.byte_count, np.uint8) for layout in header.layouts.values()]
        checksum = zlib.crc32(first_chunk)
        for block in _split_into_blocks(buffers):
            chunk = next(chunks)
            checksum = zlib.crc32(chunk, checksum)
            block.data[:] = _lz4.decompress_block(chunk, output_len=len(block))
        if next(chunks) != checksum.to_bytes(4):
            raise ValueError("checksum mismatch")
        arrays = {
            key: _view_buffer(buffer, layout)
            for (key, layout), buffer in zip(header.layouts.items(), buffers, strict=True)
        }
    except (StopIteration, ValueError, MemoryError, cramjam.DecompressionError) as error:
        raise CheckpointError("the checkpoint is damaged or truncated") from error
    return Snapshot(
        header.settings,
        header.forecaster_identity,
        arrays,
        header.schema_versions,
        header.algorithm_version,
        format_version,
    )


def write_chunks(path: Path, chunks: Iterable[bytes]) -> int:
    """Write `chunks` to `path` atomically and durably, and return their checksum."""
    chunk = b""
    with open_atomic_file(path) as file:
        file.write(_MAGIC)
        for chunk in chunks:
            file.writelines((len(chunk).to_bytes(4), chunk))
    return int.from_bytes(chunk)


def read_chunks(path: Path) -> Iterator[bytes]:
    """Yield the chunks in `path`, or none if it is not a checkpoint file."""
    with path.open("rb") as file:
        if _MAGIC_PATTERN.match(file.read(len(_MAGIC))):
            while length := int.from_bytes(file.read(4)):
                yield file.read(min(length, 2 * CHUNK_BYTES))


def read_checksum(path: Path) -> int:
    """Return the checksum that is stored at the end of the checkpoint file `path`."""
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read())


def describe_row_layout(array: NDArray[Any]) -> str:
    """Return the field names, types, padding and shape of one row of `array`."""
    return f"{np.lib.format.dtype_to_descr(array.dtype)} {array.shape[1:]}"


def _view_buffer(buffer: NDArray[np.uint8], layout: _ArrayLayout) -> NDArray[Any]:
    description, _, row_shape = layout.row_layout.rpartition(" (")
    descriptor: Any = ast.literal_eval(description) if description[0] == "[" else description
    dtype = np.lib.format.descr_to_dtype(descriptor)
    shape = (layout.row_count, *ast.literal_eval(f"({row_shape}"))
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != layout.byte_count:
        raise ValueError(f"invalid array layout {layout}")
    return np.ndarray(shape, dtype, buffer)


def _split_into_blocks(buffers: Iterable[NDArray[np.uint8]]) -> Iterator[NDArray[np.uint8]]:
    for buffer in buffers:
        for start in range(0, len(buffer), CHUNK_BYTES):
            yield buffer[start : start + CHUNK_BYTES]
