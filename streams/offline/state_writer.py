"""Writes the state file of `replay --save-state`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..checkpoint.format import encode_chunks, read_chunks, write_chunks
from ..checkpoint.restore import create_snapshot
from ..engine import Engine
from ..schema.errors import CheckpointError


@contextmanager
def save_state_on_exit(engine: Engine, path: Path | None) -> Iterator[None]:
    """Check `path` now, and write the state of `engine` to it on success."""
    if path and not path.parent.is_dir():
        raise CheckpointError(f"--save-state: there is no directory {path.parent}")
    if path and path.exists() and not next(read_chunks(path), b""):
        raise CheckpointError(f"--save-state would overwrite {path}, which is not a saved state")
    yield
    if path:
        write_chunks(path, encode_chunks(create_snapshot(engine)))
