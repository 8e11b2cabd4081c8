"""Temporary storage for a table, with bounded memory."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

MAX_MEMORY_BYTES = 1 << 23
"""Compressed bytes held in memory, so that a small table needs no writable file system."""


class TableSpool:
    """A sequence of compressed frames, in memory up to `MAX_MEMORY_BYTES` and then on disk."""

    def __init__(self) -> None:
        self._directory: TemporaryDirectory[str] | None = None
        self._parts: list[bytes | Path] = []
        self._byte_count = self.row_count = 0

    def add_frame(self, frame: pl.DataFrame) -> None:
        """Append `frame`."""
        content = frame.write_ipc(None, compression="lz4").getvalue()
        self._byte_count += len(content)
        self.row_count += len(frame)
        if self._byte_count <= MAX_MEMORY_BYTES:
            self._parts.append(content)
            return
        self._directory = self._directory or TemporaryDirectory(prefix="driftband-")
        path = Path(self._directory.name, str(len(self._parts)))
        path.write_bytes(content)
        self._parts.append(path)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield the frames in the order in which they were added."""
        for part in self._parts:
            yield pl.read_ipc(part.read_bytes() if isinstance(part, Path) else part)

    def scan_frames(self) -> pl.LazyFrame:
        """Return a lazy concatenation of the frames, with the union of their columns."""
        return pl.concat([pl.scan_ipc(part, glob=False) for part in self._parts], how="diagonal")

    def close(self) -> None:
        """Delete the temporary files."""
        if self._directory:
            self._directory.cleanup()
