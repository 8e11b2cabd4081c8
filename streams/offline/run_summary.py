"""Coverage, width and Winkler score of a run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...conformal.metrics import compute_winkler_score
from ..schema.results import Rejection, Results

_REJECTION_HINTS = {
    "out_of_order": " (if the file is unsorted, give --sort always)",
    "duplicate": " (if the rows are of several series, give --series-column)",
}


@dataclass
class _Totals:
    """Sums over the calibrated intervals, or label sets, at one alpha."""

    outcome_count: int = 0
    covered_count: int = 0
    bounded_count: int = 0
    size_sum: float = 0
    score_sum: float = 0

    @property
    def coverage(self) -> float:
        return self.covered_count / self.outcome_count

    def add_outcomes(
        self, covered: NDArray[np.bool_], sizes: NDArray[Any], score_sum: float = 0
    ) -> None:
        self.outcome_count += len(covered)
        self.covered_count += int(covered.sum())
        self.bounded_count += len(sizes)
        self.size_sum += float(sizes.sum())
        self.score_sum += score_sum


class RunSummary:
    """Counts of a run, and metrics of its calibrated intervals and label sets.

    An unbounded interval counts towards coverage, but not towards width or Winkler score.
    """

    def __init__(self) -> None:
        self.reading_count = 0
        self.late_count = 0
        self.unscored_count = 0
        self.rejection_counts: Counter[str] = Counter()
        self.alert_counts: Counter[str] = Counter()
        self._first_rejections: dict[str, Rejection] = {}
        self._interval_totals: dict[float, _Totals] = defaultdict(_Totals)
        self._set_totals: dict[float, _Totals] = defaultdict(_Totals)
        self._path_counts: Counter[tuple[float, bool]] = Counter()

    def add_results(self, results: Results) -> None:
        """Add the results of one batch."""
        scored = results.scored
        self.rejection_counts.update(rejection.reason for rejection in results.rejections)
        self._first_rejections = {
            rejection.reason: rejection for rejection in reversed(results.rejections)
        } | self._first_rejections
        self.alert_counts.update(
            alert["kind"] for alert in results.alerts if alert["state"] == "firing"
        )
        for table in (scored, results.scored_label_sets):
            self.reading_count += _count_distinct(table["record_index"])
        self.late_count += _count_distinct(scored["record_index"][scored["late"]])
        if "path_covered" in scored:
            has_path_outcome = np.not_equal(scored["path_covered"], np.array(None))
            self._path_counts.update(
                zip(
                    scored["alpha"][has_path_outcome],
                    scored["path_covered"][has_path_outcome],
                    strict=True,
                )
            )
        calibrated = scored["status"] == "calibrated"
        bounded = np.isfinite(scored["lower"]) & np.isfinite(scored["upper"])
        for alpha in np.unique(scored["alpha"][calibrated]).tolist():
            rows = calibrated & (scored["alpha"] == alpha)
            lower, upper, value = (
                scored[name][rows & bounded] for name in ("lower", "upper", "value")
            )
            score = float(compute_winkler_score(lower, upper, value, alpha).sum())
            self._interval_totals[alpha].add_outcomes(scored["covered"][rows], upper - lower, score)
        label_sets = results.scored_label_sets
        calibrated = label_sets["status"] == "calibrated"
        for alpha in np.unique(label_sets["alpha"][calibrated]).tolist():
            rows = calibrated & (label_sets["alpha"] == alpha)
            sizes = np.fromiter(map(len, label_sets["labels"][rows]), np.int64)
            self._set_totals[alpha].add_outcomes(label_sets["covered"][rows], sizes)

    def format_lines(self) -> Iterator[str]:
        """Yield the lines of the summary."""
        yield f"{self.reading_count:,} readings accepted, {self.rejection_counts.total():,} refused"
        for reason, count in self.rejection_counts.most_common():
            line_number, _, detail = self._first_rejections[reason]
            detail = _escape_control_characters(detail) + _REJECTION_HINTS.get(reason, "")
            yield f"  {reason}: {count:,}, first at row {line_number:,}: {detail}"
        if self.late_count:
            yield f"{self.late_count:,} accepted readings were late (--sort always sorts the file)"
        if self.unscored_count:
            yield f"{self.unscored_count:,} forecasts have no value, and are not scored"
        if not self._interval_totals and not self._set_totals:
            yield "No series has warmed up yet"
        for alpha, totals in sorted(self._interval_totals.items()):
            bounded_count = totals.bounded_count or np.nan
            line = (
                f"alpha {alpha:g}: coverage {totals.coverage:.2%}, "
                f"mean width {totals.size_sum / bounded_count:.4g}, "
                f"Winkler score {totals.score_sum / bounded_count:.4g} "
                f"over {totals.outcome_count:,} calibrated intervals"
            )
            if unbounded_count := totals.outcome_count - totals.bounded_count:
                line += f" ({unbounded_count:,} unbounded)"
            yield line
            covered_count = self._path_counts[alpha, True]
            missed_count = self._path_counts[alpha, False]
            if path_count := covered_count + missed_count:
                yield f"  joint bands held {covered_count / path_count:.2%} of {path_count:,} paths"
        for alpha, totals in sorted(self._set_totals.items()):
            yield (
                f"alpha {alpha:g}: coverage {totals.coverage:.2%}, "
                f"mean size {totals.size_sum / totals.outcome_count:.3g} "
                f"over {totals.outcome_count:,} calibrated label sets"
            )
        for kind, count in self.alert_counts.most_common():
            yield f"{kind} alerts: {count:,}"


def _count_distinct(record_indices: NDArray[np.intp]) -> int:
    return int(np.count_nonzero(np.bincount(record_indices)))


def _escape_control_characters(text: str) -> str:
    """Truncate and escape `text`, so that a file's cells cannot control the terminal."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text[:300]
    )
