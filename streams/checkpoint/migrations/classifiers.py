"""Migrations of the label-set processor's state."""

from collections.abc import Mapping
from typing import Any

from .arrays import Arrays, change_fields


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Drop the clocks' record of their last jump."""
    arrays["classifiers.clocks"] = change_fields(
        arrays["classifiers.clocks"], {"jump_start_ns": None, "jump_end_ns": None}
    )
