"""Migrations of the forecaster's state."""

from collections.abc import Mapping
from typing import Any

from .arrays import Arrays, change_fields


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Add the built-in forecaster's outlier and clock fields, which all start at zero."""
    key = (
        "forecaster.series" if settings["forecaster"] == "builtin" else "forecaster.fallback.series"
    )
    if key in arrays:
        new_fields = {
            "lasting_excess": "f8",
            "sentinel": [("value", "f8"), ("share", "f4"), ("reading_index", "u4")],
            "small_error_run": "i4",
            "clock_offset": "i4",
        }
        arrays[key] = change_fields(arrays[key], new_fields)
