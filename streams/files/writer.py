"""Writes a row per scored reading, in the format that the file's extension selects."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray

from ...models.atomic_file import open_atomic_file
from ..schema.errors import ConfigurationError
from ..schema.results import Table
from ..schema.time import format_times
from .spool import TableSpool

COLUMNS = {
    "series": pl.String(),
    "time": pl.Datetime("ns", "UTC"),
    **dict.fromkeys(("value", "forecast", "lower", "upper"), pl.Float64()),
    "covered": pl.Boolean(),
    "horizon": pl.Int64(),
    "alpha": pl.Float64(),
    "status": pl.String(),
    "late": pl.Boolean(),
}
_LABEL_SET_COLUMNS = {"label": pl.String(), "labels": pl.List(pl.String())}

# A formula character at any position where a spreadsheet, in any locale, may start a cell.
_FORMULA_PATTERN = r'(^|[;\t\r\n])([\s"]*[-=+@])'


@contextmanager
def open_result_writer(path: Path) -> Iterator[Callable[[Table], object]]:
    """Yield a function that appends rows like `Results.scored` to `path`.

    Parameters
    ----------
    path : Path
        A `.csv`, `.jsonl`, `.ndjson` or `.parquet` file, or `-` for JSON Lines on standard output.
    """
    writers_by_suffix = {
        ".jsonl": _open_json_lines_writer,
        ".ndjson": _open_json_lines_writer,
        ".csv": _open_csv_writer,
        ".parquet": _open_parquet_writer,
    }
    if not (
        open_writer := writers_by_suffix.get(".jsonl" if str(path) == "-" else path.suffix.lower())
    ):
        raise ConfigurationError(f"{path}: the output must end in .csv, .jsonl or .parquet")
    with open_replacement_file(path) as file, open_writer(file) as write:

        def write_and_flush(scored: Table) -> None:
            if len(scored["time"]):
                write(scored)
                file.flush()

        yield write_and_flush


@contextmanager
def _open_json_lines_writer(file: IO[bytes]) -> Iterator[Callable[[Table], object]]:
    yield lambda scored: _build_frame(scored, has_text_times=True).write_ndjson(file)


@contextmanager
def _open_csv_writer(file: IO[bytes]) -> Iterator[Callable[[Table], object]]:
    header: list[str] = []

    def write(scored: Table) -> None:
        frame = _build_frame(scored, has_text_times=True)
        if "labels" in frame:
            if header and "labels" not in header:
                raise ConfigurationError(
                    "label sets begin after the CSV header: write .jsonl or .parquet"
                )
            encoded_sets = [
                labels if labels is None else orjson.dumps(labels).decode()
                for labels in scored["labels"]
            ]
            frame = frame.with_columns(labels=pl.Series(encoded_sets, dtype=pl.String))
        text_columns = pl.selectors.string() - pl.selectors.by_name("time", "status")
        null_columns = dict.fromkeys(header[frame.width :])
        frame = frame.with_columns(
            text_columns.str.replace_all(_FORMULA_PATTERN, "$1'$2"), **null_columns
        )
        frame.write_csv(file, include_header=not header)
        header[:] = frame.columns

    yield write
    if not header:
        pl.DataFrame(schema=COLUMNS).write_csv(file)


@contextmanager
def _open_parquet_writer(file: IO[bytes]) -> Iterator[Callable[[Table], object]]:
    with closing(TableSpool()) as spool:
        spool.add_frame(pl.DataFrame(schema=COLUMNS))
        yield lambda scored: spool.add_frame(_build_frame(scored, has_text_times=False))
        spool.scan_frames().sink_parquet(file)


@contextmanager
def open_replacement_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing, or standard output for `-`.

    An existing file is replaced only if the block succeeds. A new file is written directly, so that
    it can be read as it grows, and is deleted on an error.
    """
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    if path.is_file():
        with open_atomic_file(path) as file:
            yield file
        return
    with path.open("wb") as file:
        try:
            yield file
            file.flush()
        except BaseException as error:
            # An interrupt is the only way to end a live pipe, so its partial output is kept.
            if path.is_file() and not (isinstance(error, KeyboardInterrupt) and file.tell()):
                path.unlink()
            raise


def _build_frame(scored: Table, has_text_times: bool) -> pl.DataFrame:
    columns = {name: _convert_column(scored[name]) for name in COLUMNS}
    if has_text_times:
        distinct, index = np.unique(scored["time"].view(np.int64), return_inverse=True)
        columns["time"] = pl.Series(format_times(distinct.view("M8[ns]"))).gather(index)
    else:
        columns["time"] = columns["time"].dt.replace_time_zone("UTC")
    columns["covered"] = columns["covered"].scatter(np.flatnonzero(~scored["has_interval"]), None)
    for name in _LABEL_SET_COLUMNS if "labels" in scored else ():
        columns[name] = pl.Series(scored[name].tolist(), dtype=_LABEL_SET_COLUMNS[name])
    if "path_covered" in scored:
        columns |= {name: _convert_column(scored[name]) for name in ("joint_lower", "joint_upper")}
        columns["path_covered"] = pl.Series(scored["path_covered"].tolist(), dtype=pl.Boolean)
    return pl.DataFrame(columns)


def _convert_column(array: NDArray[Any]) -> pl.Series:
    if array.dtype == object:
        return pl.Series(array.tolist(), dtype=pl.String)
    if array.dtype.kind == "f":
        return pl.Series(np.where(np.isfinite(array), array, np.nan), nan_to_null=True)
    return pl.Series(array, dtype=pl.Int64 if array.dtype.kind == "i" else None)
