"""The batch type that every file reader yields."""

from typing import NamedTuple

from ..schema.records import Records
from ..schema.results import Rejection


class FileChunk(NamedTuple):
    """A batch of records from a file.

    Each `message_index` is a line number, or a row number in Parquet, counted from 1. Every arrival
    time is 0, so a series without timestamps gets 0, 1, 2... milliseconds, independently of the
    format and of other series.
    """

    records: Records
    rejections: list[Rejection]
    progress: float
    """The fraction of the file read so far."""
