"""Running an engine over the chunks of a file, and collecting the results in memory."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..engine import Engine
from ..engine.settings import EngineSettings
from ..files.chunk import FileChunk
from ..files.reader import read_file
from ..files.settings import FileSettings
from ..schema.errors import InputFormatError
from ..schema.results import Results, Table

log = logging.getLogger(__name__)


class SeriesHistory(NamedTuple):
    """The readings of one series that the engine accepts, oldest first."""

    series: str
    time: NDArray[np.int64]
    """Nanoseconds since 1970."""
    value: NDArray[np.float64]


def load_series_histories(path: Path, settings: FileSettings) -> list[SeriesHistory]:
    """Return the accepted readings of each series in the file `path`."""
    engine = Engine(EngineSettings(method="split", forecaster="last"))
    results = process_chunks(engine, read_file(path, settings, engine.batch_size))
    scored = collect_scored_columns(results, "slot", "time", "value")
    time = scored["time"].view(np.int64)
    return [
        SeriesHistory(
            engine.registry.series_names[scored["slot"][rows[0]]], time[rows], scored["value"][rows]
        )
        for rows in (
            rows[np.argsort(time[rows], kind="stable")]
            for rows in group_row_indices(scored["slot"])
        )
    ]


def run_engine(engine: Engine, chunks: Iterable[FileChunk]) -> Iterator[Results]:
    """Yield the results of `engine` for each of `chunks`, and then for the readings it holds."""
    for chunk in chunks:
        yield engine.process_records(chunk.records, chunk.rejections)
    yield engine.release_held_readings()


def process_chunks(engine: Engine, chunks: Iterable[FileChunk]) -> Iterator[Results]:
    """Yield the results of `run_engine`, and finally log a warning if records were rejected."""
    rejection_count = 0
    first_detail = ""
    for results in run_engine(engine, chunks):
        if results.rejections and not rejection_count:
            first_detail = results.rejections[0].detail
        rejection_count += len(results.rejections)
        yield results
    if rejection_count:
        log.warning("Rejected %s records. The first: %s.", f"{rejection_count:,}", first_detail)


def collect_scored_columns(batches: Iterable[Results], *names: str) -> Table:
    """Concatenate the columns `names` of the scored tables of `batches`, without label sets."""
    parts = [[results.scored[name] for name in names] for results in batches]
    if not any(len(part[0]) for part in parts):
        raise InputFormatError("the file has no values")
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def group_row_indices(labels: NDArray[np.integer]) -> list[NDArray[np.intp]]:
    """Return the ascending row indices of each distinct value in `labels`, in sorted order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
