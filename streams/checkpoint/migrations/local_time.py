"""Migrations of the clock offsets that follow daylight saving."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import Arrays


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Add the component with no rows: every profile was in UTC, which is a zero offset."""
    fields = [
        *((name, "i8") for name in ("time", "sample_count", "trial_start")),
        *((name, "f8") for name in ("sample_value", "mean_error")),
        *((name, "i2") for name in ("zone_offset", "base_offset", "trial_change")),
        ("evidence", "f4"),
        ("profile", [("change", "f4"), ("count", "i4")], (2, 48)),
    ]
    arrays["local_time.series"] = np.zeros(0, fields)
