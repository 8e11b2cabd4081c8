"""Builds alert messages: their evidence fields and human-readable text."""

import math
from typing import Any

import numpy as np

from ....conformal.drift.detectors import (
    ERROR_SCALE_TEST,
    HIGH_COVERAGE_TEST,
    LOW_COVERAGE_TEST,
    DetectorTransition,
)
from ....conformal.numerics.time_bins import SECOND_NS
from ...schema.alerts import ALERT_KINDS, Alert
from ...schema.time import format_times

DEFAULT_COHORT_NAME = "fleet"
"""The cohort name, in alerts, of the series that have no cohort."""

_FIRING_TEXTS = (
    "Coverage is too low",
    "Coverage is too high",
    "Errors have shifted",
    "Data stopped",
)
_RESOLVED_TEXTS = (
    "Coverage is no longer too low",
    "Coverage is no longer too high",
    "Errors are back to normal, or have held long enough to be the new normal",
    "Readings are arriving again",
)


def describe_drift(series: str, transition: DetectorTransition) -> Alert:
    """Return the evidence fields and the message for a drift test that has fired."""
    reading_count = round(transition.reading_count)
    observed = transition.observed
    baseline = transition.baseline
    period = f"over about the last {reading_count:,} readings"
    if transition.test == LOW_COVERAGE_TEST:
        measure = "coverage"
        message = (
            f"The bands of {series} covered {observed:.0%} {period}, short of the "
            f"{baseline * 100:g}% promised. Look for a change in the sensor or process before "
            "relying on them."
        )
    elif transition.test == HIGH_COVERAGE_TEST:
        measure = "coverage"
        message = (
            f"The bands of {series} covered {observed:.0%} {period}, where {baseline * 100:g}% was "
            "asked for. They are wider than they need be, and may hide anomalies."
        )
    elif transition.test == ERROR_SCALE_TEST:
        measure = "mean_absolute_error"
        message = (
            f"The forecast errors of {series} have grown, to {observed:.3g} on average {period} "
            f"from a usual {baseline:.3g}. Check the sensor and the process behind it."
        )
    else:
        measure = "mean_error"
        message = (
            f"The forecast errors of {series} have moved, to {observed:+.3g} on average {period} "
            f"from a usual {baseline:+.3g}. Check the sensor's calibration and the forecaster."
        )
    return {
        "message": message,
        "measure": measure,
        "observed": _round_significant(observed),
        "expected": _round_significant(baseline),
        "readings": reading_count,
        "log10_evidence": _round_significant(transition.log_evidence / math.log(10)),
    }


def describe_silence(series: str, silence_ns: int, sampling_interval_ns: int) -> Alert:
    """Return the evidence fields and the message for a silent series."""
    return {
        "message": f"Nothing has come from {series} for {_format_duration(silence_ns)}, though it "
        f"usually reports every {_format_duration(sampling_interval_ns)}. "
        "Check the device and its connection.",
        "measure": "seconds_between_readings",
        "observed": _round_significant(silence_ns / SECOND_NS),
        "expected": _round_significant(sampling_interval_ns / SECOND_NS),
    }


def describe_cohort_alert(
    cohort: str, kind: int, affected_count: int, member_count: int, examples: list[str]
) -> Alert:
    """Return the evidence fields and the message for an alert of a whole cohort."""
    return {
        "message": f"{_FIRING_TEXTS[kind]} in at least {affected_count:,} series of "
        f"{format_subject({'cohort': cohort})} at once, among them {', '.join(examples)}. "
        "Look for a cause that they share.",
        "affected": affected_count,
        "members": member_count,
        "examples": examples,
    }


def create_firing_alert(kind: int, time: int, **fields: Any) -> Alert:
    """Return a firing alert of `kind` at `time`, with the additional `fields`."""
    timestamp = _format_time(time)
    return {
        "time": timestamp,
        "kind": ALERT_KINDS[kind],
        "state": "firing",
        "since": timestamp,
    } | fields


def create_resolved_alert(alert: Alert, time: int, expired: bool = False) -> Alert:
    """Return the resolution of `alert`, which keeps the evidence on which it fired."""
    reason = (
        "Expired for lack of data" if expired else _RESOLVED_TEXTS[ALERT_KINDS.index(alert["kind"])]
    )
    message = f"{reason}: {format_subject(alert)}."
    return alert | {"time": _format_time(time), "state": "resolved", "message": message}


def format_subject(alert: Alert) -> str:
    """Return the series or cohort of `alert`, as a phrase for a message."""
    if "series" in alert:
        return alert["series"]
    return "the fleet" if alert["cohort"] == DEFAULT_COHORT_NAME else f"cohort {alert['cohort']}"


def _format_time(time: int) -> str:
    return format_times(np.array([time], "M8[ns]"))[0]


def _round_significant(number: float) -> float:
    return float(f"{number:.4g}")


def _format_duration(nanoseconds: int) -> str:
    seconds = nanoseconds / SECOND_NS
    for unit, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds:.3g} s"
