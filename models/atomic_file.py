"""Atomic, durable replacement of a file: checkpoints, model files and output files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def open_atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` when the `with` block ends without an exception.

    A reader, or a restart after a power failure, sees either the old content or all of the new.

    Parameters
    ----------
    path : Path
        The file to create or replace. A symbolic link is followed, and permissions are kept.
    """
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{target_path.name}.partial")
    file = temporary_path.open("wb")
    try:
        with file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(target_path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
