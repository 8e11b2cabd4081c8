"""Migrations of the joint bands' state."""

from collections.abc import Mapping
from typing import Any

from .arrays import Arrays, change_fields


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Add the fields that hold a finished path until its last value is learned."""
    if settings["joint"]:
        arrays["joint.paths"] = change_fields(
            arrays["joint.paths"], {"deferred_prediction_index": "i4"}
        )
        arrays["joint.predictions"] = change_fields(
            arrays["joint.predictions"],
            {"path_surprisal": "f8", "path_missed": "?", "ends_path": "?"},
        )
