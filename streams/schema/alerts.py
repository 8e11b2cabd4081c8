"""The alert type and the kinds of alert."""

from typing import Any

type Alert = dict[str, Any]
"""An alert message, as it is published. The keys are:

- `series` and `member_of` (its cohort), or `cohort` if the alert is for a whole cohort.
- `kind` (one of `ALERT_KINDS`), `state` ("firing" or "resolved") and `message`.
- `time` (of this transition) and `since` (of the firing), in RFC 3339.
- For a series: `measure`, with its `observed` and `expected` values. Unless the kind is "silent",
  also `readings` and `log10_evidence`.
- For a cohort: the counts `affected` and `members`, and `examples`, a list of series.
"""

ALERT_KINDS = ("coverage_low", "coverage_high", "error_shift", "silent")
"""Checkpoints store indices into this tuple, so its order must not change."""
COVERAGE_LOW, COVERAGE_HIGH, ERROR_SHIFT, SILENT = range(len(ALERT_KINDS))
