"""Writes the alerts of `replay --alerts` as JSON Lines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..schema.results import Results


@contextmanager
def open_alert_writer(path: Path | None) -> Iterator[Callable[[Results], object] | None]:
    """Yield a function that writes the alerts of `Results` to `path`, or None without `path`."""
    if path is None:
        yield None
        return
    with path.open("wb") as file:
        encoder = msgspec.json.Encoder()
        yield lambda results: file.write(encoder.encode_lines(results.alerts))
