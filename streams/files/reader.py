"""Reading of a file or a pipe as batches of records. The first bytes determine the format."""

import gzip
import logging
import os
import re
import select
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from io import BufferedIOBase
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, cast

import polars as pl

from ..schema.errors import InputFormatError
from .chunk import FileChunk
from .column_roles import TableSource
from .delimited_source import ColumnsAddedError, DelimitedSource
from .json_depth import check_json_depth
from .json_lines import (
    JsonLinesReader,
    are_native_records,
    parse_json_table,
    split_lines,
)
from .settings import FileSettings
from .table_reader import read_table
from .text_encoding import detect_encoding, transcode_blocks
from .typed_source import TypedSource
from .workbook_source import WORKBOOK_SIGNATURE, open_workbook

BLOCK_BYTES = 1 << 20
MAX_JSON_TABLE_BYTES = 1 << 27

_FORMAT_SAMPLE_BYTES = 1 << 16
_GZIP_SIGNATURE = b"\x1f\x8b"
_PARQUET_SIGNATURE = b"PAR1"
_UNSUPPORTED_FORMATS = {
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "compressed, and not with gzip: unpack it",
    rb"Obj\x01": "Avro: convert it to Parquet",
}

log = logging.getLogger("driftband")


def read_file(
    path: Path, settings: FileSettings, batch_size: int, is_pooled: bool = False
) -> Iterator[FileChunk]:
    """Yield the records of a file, and log how it was interpreted.

    Parameters
    ----------
    path : Path
        A regular file, a named pipe, or `-` for standard input.
    settings : FileSettings
        Overrides of the detected format.
    batch_size : int
        The maximum readings per chunk.
    is_pooled : bool
        Whether series share scores even if they name no cohort. As in a cohort, they are then put
        in time order, so that no series' later scores reach another's earlier intervals.

    Raises
    ------
    InputFormatError
        If the file is invalid or ambiguous. The message starts with `path`.
    """
    label = "standard input" if str(path) == "-" else str(path)
    read_chunks = _read_regular_file if str(path) != "-" and path.is_file() else _read_pipe
    try:
        yield from read_chunks(path, label, settings, batch_size, is_pooled)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputFormatError(f"{label}: the gzip data is damaged: {error}") from None
    except (ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputFormatError(f"{label}: {str(error).strip().splitlines()[0]}") from error


def _read_regular_file(
    path: Path, label: str, settings: FileSettings, batch_size: int, is_pooled: bool
) -> Iterator[FileChunk]:
    name = Path(re.sub(r"(?i)(?<=.)\.gz$", "", os.fsencode(path.name).decode(errors="replace")))
    with path.open("rb") as raw_file:
        is_gzip = raw_file.peek().startswith(_GZIP_SIGNATURE)
        file = gzip.GzipFile(fileobj=raw_file) if is_gzip else raw_file
        head = file.read(BLOCK_BYTES)
        if not head.strip(b"\xef\xbb\xbf \t\r\n"):
            raise InputFormatError("the file is empty")
        for signature, advice in _UNSUPPORTED_FORMATS.items():
            if re.match(signature, head):
                raise InputFormatError(f"the file is {advice}")
        head, encoding = _decode_head(head, settings)

        def read_text_blocks() -> Iterator[bytes]:
            file.seek(0)
            return transcode_blocks(iter(partial(file.read, BLOCK_BYTES), b""), encoding)

        try:
            if table := _open_table(file, head, encoding, name, settings):
                if is_pooled and settings.sort == "auto":
                    settings = settings.model_copy(update={"sort": "always"})
                try:
                    yield from read_table(table, label, name.stem, settings, batch_size)
                except ColumnsAddedError:  # Raised at most once, and before the first chunk.
                    yield from read_table(table, label, name.stem, settings, batch_size)
                return
        except UnicodeDecodeError:
            deque(read_text_blocks(), maxlen=0)  # Raises the error again, with its line number.
            raise

        reader = JsonLinesReader(settings, batch_size)
        should_sort = settings.sort == "always" or (
            settings.sort == "auto" and reader.is_unsorted(split_lines(read_text_blocks()))
        )
        should_interleave = (
            settings.sort == "auto"
            and not should_sort
            and (is_pooled or any(b'"cohort"' in block for block in read_text_blocks()))
            and reader.has_lagging_series(split_lines(read_text_blocks()))
        )
        order = "sorted by time" if should_sort or should_interleave else "in file order"
        log.info("Reading %s: JSON Lines, %s%s", label, order, reader.describe_time_zone(head))
        blocks = split_lines(read_text_blocks())
        if should_sort or should_interleave:
            yield from reader.read_in_time_order(blocks, should_interleave)
        else:
            file_size = path.stat().st_size
            yield from reader.read_in_file_order(blocks, lambda: raw_file.tell() / file_size)


def _open_table(
    file: BufferedIOBase, head: bytes, encoding: str, name: Path, settings: FileSettings
) -> TableSource | None:
    """Return the table source for `file`, or None if it is JSON Lines of native records."""
    file.seek(0)
    if head.startswith(_PARQUET_SIGNATURE):
        if isinstance(file, gzip.GzipFile):
            raise InputFormatError("the file is Parquet inside gzip: unpack it")
        return TypedSource(pl.scan_parquet(cast(IO[bytes], file)), "Parquet")
    if WORKBOOK_SIGNATURE.match(head):
        return open_workbook(cast(IO[bytes], file), settings)
    is_array = re.match(rb"\s*\[\s*\{", head)
    if not (is_array or _is_json(head) or name.suffix.lower() in (".jsonl", ".ndjson")):
        return DelimitedSource(file, encoding, settings)
    if not is_array and are_native_records(head, settings):
        return None
    if len(text := file.read(MAX_JSON_TABLE_BYTES + 1)) > MAX_JSON_TABLE_BYTES:
        raise InputFormatError(
            f"the JSON table exceeds {MAX_JSON_TABLE_BYTES:,} bytes: save it as CSV"
        )
    text = b"".join(transcode_blocks([text], encoding))
    if is_array:
        check_json_depth(text)
    try:
        rows = pl.read_json(text, infer_schema_length=None) if is_array else parse_json_table(text)
    except pl.exceptions.ComputeError as error:
        raise InputFormatError(f"the JSON is not valid, or not a table: {error}") from None
    return TypedSource(rows.lazy(), "JSON objects, as the rows of a table")


def _read_pipe(
    path: Path, label: str, settings: FileSettings, batch_size: int, is_pooled: bool
) -> Iterator[FileChunk]:
    """Stream native JSON Lines. Copy other formats to a file, because they need several passes."""
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe:
        blocks = _read_available_blocks(cast(BufferedIOBase, pipe))
        head = b""
        for block in blocks:
            head += block
            if b"\n" in head.lstrip() or len(head) >= BLOCK_BYTES:
                break
        blocks = chain([head], blocks)
        head, encoding = _decode_head(head, settings)
        is_json = not _is_binary(head) and _is_json(head)
        if is_json and are_native_records(head, settings) and settings.sort != "always":
            reader = JsonLinesReader(settings, batch_size)
            log.info(
                "Reading %s: JSON Lines, as they arrive%s", label, reader.describe_time_zone(head)
            )
            yield from reader.read_in_file_order(
                split_lines(transcode_blocks(blocks, encoding)), lambda: 0
            )
            return
        with TemporaryDirectory(prefix="driftband-") as directory:
            spool_path = Path(directory, "stdin" if str(path) == "-" else path.name)
            with spool_path.open("wb") as file:
                file.writelines(blocks)
            yield from _read_regular_file(spool_path, label, settings, batch_size, is_pooled)


def _read_available_blocks(pipe: BufferedIOBase) -> Iterator[bytes]:
    """Wait for input, and yield all bytes that are ready, because large batches cost less."""
    while block := bytearray(pipe.read1(BLOCK_BYTES)):
        while len(block) < BLOCK_BYTES and _is_ready(pipe) and (more := pipe.read1(BLOCK_BYTES)):
            block += more
        yield bytes(block)


def _is_ready(pipe: BufferedIOBase) -> bool:
    return os.name == "posix" and bool(select.select([pipe], [], [], 0)[0])


def _is_json(head: bytes) -> bool:
    """Return whether one of the first three lines opens an object."""
    return bool(re.match(rb'(?!\[)(.*\n){0,2}\s*\{\s*"', head.lstrip()))


def _is_binary(head: bytes) -> bool:
    signatures = (_GZIP_SIGNATURE, _PARQUET_SIGNATURE, WORKBOOK_SIGNATURE, *_UNSUPPORTED_FORMATS)
    return any(re.match(signature, head) for signature in signatures)


def _decode_head(head: bytes, settings: FileSettings) -> tuple[bytes, str]:
    """Return the start of `head` as UTF-8, and the encoding. Binary formats are not converted."""
    if _is_binary(head):
        return head[:_FORMAT_SAMPLE_BYTES], "utf_8"
    encoding = settings.encoding or detect_encoding(head)
    return next(transcode_blocks([head[:_FORMAT_SAMPLE_BYTES]], encoding), b""), encoding
