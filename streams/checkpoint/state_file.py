"""Loads the state file of `serve --load-state`."""

from pathlib import Path

from ..engine import Engine
from ..engine.settings import EngineSettings
from ..schema.errors import CheckpointError
from .format import decode_chunks, read_chunks
from .restore import restore_engine
from .settings import get_stored_settings


def load_state_file(path: Path, settings: EngineSettings) -> Engine:
    """Create an engine with `settings` from the state file at `path`."""
    try:
        snapshot = decode_chunks(read_chunks(path))
        get_stored_settings(snapshot, settings)
        return restore_engine(snapshot, settings)
    except CheckpointError as error:
        raise CheckpointError(f"--load-state {path}: {error}") from error
