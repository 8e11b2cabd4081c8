"""The dashboard of a whole run, as one HTML file that needs no server."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...conformal.metrics import compute_inverse_efficiency, tail_coverage
from ..engine import Engine
from ..schema.alerts import Alert
from ..schema.errors import ConfigurationError
from ..schema.results import Results
from .chart_buffers import ChartBuffers, ReadingOutcomes, select_charted_rows
from .timeline import CoverageTimeline
from .views import MAX_REJECTS, SPARKLINE_POINTS, DashboardViews, JsonObject, encode_json

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_REPORT_POINTS = 100_000
"""Chart points, shared by all listed series."""
MAX_ALERT_POINTS = 200_000
"""Further points, shared by the series that had an alert."""


class _ReportViews(DashboardViews):
    """Views of a whole replay: by event time, with totals in place of recent values."""

    depth = 4096 * SPARKLINE_POINTS
    max_listed = 1000

    def __init__(self, engine: Engine) -> None:
        super().__init__({0: engine}, engine.settings)
        self.timeline = CoverageTimeline()
        self._finite_width_sum = 0.0
        self._max_finite_width = 0.0
        self._interval_count = 0
        self._unbounded_count = 0
        self._covered_count = 0

    def add_batch(self, results: Results) -> None:
        """Add the `results` of one batch."""
        self.add_results(0, results)
        for row_number, reason, detail in results.rejections[-MAX_REJECTS:]:
            self.rejects.append({"reason": reason, "detail": detail, "text": f"row {row_number:,}"})
        scored = select_charted_rows(results.scored, self.alpha)
        widths = scored["upper"] - scored["lower"]
        calibrated_mask = (scored["status"] == "calibrated") & ~np.isnan(widths)
        finite_widths = widths[calibrated_mask & (widths < np.inf)].clip(0)
        self._finite_width_sum += finite_widths.sum()
        self._max_finite_width = finite_widths.max(initial=self._max_finite_width)
        self._interval_count += int(calibrated_mask.sum())
        self._unbounded_count += int(calibrated_mask.sum()) - len(finite_widths)
        self._covered_count += int(scored["covered"][calibrated_mask].sum())

    def build_report(self) -> JsonObject:
        """Return the overview, and the view of each series that it lists."""
        overview = self.build_overview()
        overview["tail_coverage"] = tail_coverage(self.get_coverages())
        overview["inverse_efficiency"] = compute_inverse_efficiency(
            self._covered_count / max(self._interval_count, 1),
            self._finite_width_sum,
            self._interval_count,
            self._unbounded_count,
            self._max_finite_width,
        )
        had_alert = {row["series"]: bool(row["alerts"]) for row in overview["worst"]}
        base_points = MAX_REPORT_POINTS // max(len(had_alert), 1)
        alert_points = MAX_ALERT_POINTS // max(sum(had_alert.values()), 1)
        series_views = [
            self.build_series_view(name, max_points=base_points + alert_points * had_alert[name])
            for name in had_alert
        ]
        return {"overview": overview, "series": series_views}

    def _update_timeline(self, outcomes: ReadingOutcomes) -> None:
        times_s = outcomes.time_ns // 10**9
        self.timeline.add_counts(times_s, outcomes.calibrated_mask, outcomes.covered_mask)

    def _get_coverage(self, buffers: ChartBuffers, slots: NDArray[np.intp]) -> NDArray[np.float64]:
        scored_counts = buffers.scored_counts.array[slots]
        return buffers.covered_counts.array[slots] / np.where(scored_counts, scored_counts, np.nan)

    def _get_priority_alerts(self, engine: Engine) -> list[Alert]:
        return [*super()._get_priority_alerts(engine), *self.resolved_alerts]


@contextmanager
def open_report_writer(
    engine: Engine, path: Path | None
) -> Iterator[Callable[[Results], None] | None]:
    """Collect a replay's results, and write the report if the context exits without an error.

    Parameters
    ----------
    engine : Engine
        The engine that produces the results.
    path : Path or None
        The HTML file to write.

    Yields
    ------
    callable or None
        The function to call with each batch's results, or None if `path` is None.
    """
    if not path:
        yield None
        return
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigurationError(f"{path}: the report's name must end in .html")
    path.touch()  # Fail early if it cannot be written, without truncating an older report.
    views = _ReportViews(engine)
    yield views.add_batch
    path.write_text(_render_page(views.build_report()), encoding="utf-8")


def _render_page(report: JsonObject) -> str:
    """Return the dashboard's page with its styles, its scripts and `report` inlined."""
    head, body = _read_static_file("index.html").split("</head>")
    style = "".join(map(_read_static_file, re.findall(r'href="(.+\.css)"', head)))
    script = f"/* uPlot: {_read_static_file('uPlot.LICENSE.txt')} */\n"
    script += "\n".join(map(_read_static_file, re.findall(r'src="(.+\.js)"', head)))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    data = encode_json(report).decode().replace("<", "\\u003c")
    head = re.sub(r" *<(link|script) .*\n", "", head)
    head += f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{style}</style>'
    scripts = (
        f'<script id="report" type="application/json">{data}</script><script>{script}</script>'
    )
    return f"{head}</head>{body.replace('</body>', f'{scripts}</body>')}"


def _read_static_file(name: str) -> str:
    return (STATIC_DIRECTORY / name).read_text(encoding="utf-8")
