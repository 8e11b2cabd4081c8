"""Migrations of the series registry."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import Arrays


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Add the admission policy with no rows: no memory budget, and no rejected names."""
    counters = (
        "budget_limit",
        "epoch",
        "admitted_count",
        "rejected_count",
        "free_target",
        "reserved_count",
    )
    arrays["registry.admission.counters"] = np.zeros(0, [(name, "i8") for name in counters])
    arrays["registry.admission.recent_names"] = np.zeros(
        0, [("fingerprint", "u4"), ("epoch", "u4")]
    )
    arrays["registry.admission.is_recurring"] = np.zeros(0, np.bool_)
