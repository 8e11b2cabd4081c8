"""Migrations of the alert monitor's state."""

from collections.abc import Mapping
from typing import Any

from .arrays import Arrays, change_fields


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Add each detector's sentinel candidate, which starts empty."""
    key = "monitor.detectors.series"
    sentinel = [("value", "f8"), ("share", "f4"), ("reading_index", "u4")]
    arrays[key] = change_fields(arrays[key], {"sentinel": sentinel})
