"""The deterministic core: maps records to results, with no I/O and no clock."""

from .core import Engine

__all__ = ["Engine"]
