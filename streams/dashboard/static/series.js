// The charts of one series: readings, band and misses, above smaller charts with the same time axis.
"use strict";

const MAX_POINTS = 5000; // The most that an open page accumulates.

/** Return the first `oldCount` rows of `oldPoints`, then `newPoints`. Both are objects of columns. */
function concatenatePoints(oldPoints, oldCount, newPoints) {
  const maxCount = Math.max(MAX_POINTS, oldPoints.time.length);
  const points = {};
  for (const name in { ...oldPoints, ...newPoints }) {
    points[name] = getColumn(oldPoints, name).slice(0, oldCount).concat(getColumn(newPoints, name)).slice(-maxCount);
  }
  return points;
}

const getColumn = (points, name) => points[name] ?? points.time.map(() => null);

class SeriesView {
  series = null;
  zoomRange = null;
  axisWidth = 0; // Shared by all plots, so that their time axes align.

  constructor(getAlpha) {
    this.getAlpha = getAlpha;
    const cursor = { sync: { key: "series" }, drag: { setScale: false }, bind: { dblclick: () => () => this.setZoom(null) } };
    const hooks = {
      setSelect: [(plot) => this.zoomToSelection(plot)],
      setCursor: [(plot) => this.renderReadout(plot.cursor.idx)],
      drawClear: [(plot) => this.shadeAlerts(plot), (plot) => this.shadeUnboundedBands(plot)],
    };
    const sharedOptions = { cursor, hooks, getAxisWidth: () => this.axisWidth };
    const getPaddedRange = (_, min, max) => {
      const margin = (max - min) * 0.05 || Math.abs(max) * 0.01 || 1;
      return [min - margin, max + margin];
    };
    const bandChartSeries = [
      INVISIBLE_LINE, // upper
      INVISIBLE_LINE, // lower
      createLine("accent", 1, { alpha: 0.75 }), // forecast
      createLine("component", 1.5), // trend
      createLine("text", 1.25), // value
      { paths: () => null, points: { show: true, size: 6, width: 0, fill: getColor("miss") } },
    ];
    this.plots = [
      createChart("band-chart", bandChartSeries, {
        ...sharedOptions,
        range: getPaddedRange,
        formatTick: (y) => (this.series?.labels && y % 1 ? "" : formatNumber(y)),
        bands: [{ series: [1, 2], fill: getColor("band") }],
      }),
      createChart("season-chart", [createLine("component", 1.5)], { ...sharedOptions, range: getPaddedRange, formatTick: formatNumber }),
      createChart("adjustment-chart", [createLine("accent", 1.5, { fill: getColor("selected"), fillTo: 0 })], {
        ...sharedOptions,
        range: createCenteredRange(() => 0, () => getAlpha() / 10),
        formatTick: formatNumber,
        getReference: () => 0,
      }),
      createCoverageChart("coverage-chart", getAlpha, sharedOptions),
    ];
    getElement("relative").onchange = () => this.render();
    getElement("span").onchange = () => this.setZoom(null);
  }

  /** Return the time of the latest reading held for the series `name`, or undefined. */
  getLatestTime(name) {
    return this.series?.series === name ? this.series.points.time.at(-1) : undefined;
  }

  /** Return whether `update` has every reading that arrived since the last one. It lacks late readings and equal times. */
  isCompleteUpdate(update) {
    return update.readings === this.series?.readings + update.points.time.length;
  }

  /** Show `series`. Points of the same series that precede its first point are kept. */
  setSeries(series) {
    if (this.getLatestTime(series.series) === undefined) this.zoomRange = null;
    else {
      const firstTime = series.points.time[0] ?? Infinity;
      const oldCount = this.series.points.time.findLastIndex((time) => time < firstTime) + 1;
      series = { ...series, points: concatenatePoints(this.series.points, oldCount, series.points) };
    }
    this.series = series;
    getElement("placeholder").hidden = true;
    getElement("charts").hidden = false;
    this.render();
  }

  showPlaceholder(message) {
    this.series = null;
    setChildren("placeholder", message);
    getElement("placeholder").hidden = false;
    getElement("charts").hidden = true;
  }

  render() {
    const maxShownCount = Number(document.querySelector("#span :checked").value);
    this.renderPlots(maxShownCount);
    this.renderHeading(maxShownCount);
    this.renderReadout(this.plots[0].cursor.idx);
  }

  renderPlots(maxShownCount) {
    const { points, next, labels } = this.series;
    const getColumnWithNext = (name) => [...getColumn(points, name), ...(next ? [next[name] ?? null] : [])];
    const [times, forecasts, covered] = ["time", "forecast", "covered"].map(getColumnWithNext);
    const isRelative = !labels && getElement("relative").checked;
    const subtractForecast = (y, i) => (y === null || forecasts[i] === null ? null : y - forecasts[i]);
    const lines = ["upper", "lower", "forecast", "trend", "value"]
      .map(getColumnWithNext)
      .map((column) => (isRelative ? column.map(subtractForecast) : column));
    const misses = lines.at(-1).map((y, i) => (covered[i] === false ? y : null));

    const [min, max] = this.zoomRange ?? [times[Math.max(times.length - maxShownCount, 0)], times.at(-1)];
    const [upper, lower] = [lines[0], lines[1]].map((bounds) => bounds.findLast((y) => y !== null) ?? 0);
    this.axisWidth = 20 + 7 * Math.max(formatToScale(upper, 100 * (upper - lower)).length + 1, 6);
    const shownCount = times.filter((time) => time >= min && time <= max).length;
    this.plots[0].series.at(-1).points.size = Math.min(Math.max(150 / Math.sqrt(shownCount), 2.5), 6);
    const plotColumns = [[...lines, misses], ...["season", "adjustment", "coverage"].map((name) => [getColumnWithNext(name)])];
    this.plots.forEach((plot, i) =>
      plot.batch(() => {
        plot.setData([times, ...plotColumns[i]], !times.length);
        if (times.length) plot.setScale("x", min === max ? { min: min - 30, max: max + 30 } : { min, max });
      }),
    );
    getElement("relative").parentNode.hidden = labels;
    getElement("season").hidden = !points.season;
  }

  renderHeading(maxShownCount) {
    const { series, cohort, coverage, alerts, points, readings, next, labels } = this.series;
    const pointCount = points.time.length;
    const status = coverage === null ? "warming up" : `coverage ${formatPercent(coverage)}`;
    const isTruncated = maxShownCount > pointCount && readings > pointCount;
    const subtitleParts = [
      cohort && `cohort ${cohort}`,
      pointCount || next ? status : "no readings since this worker restored its partition",
      isTruncated && `last ${formatCount(pointCount)} of ${formatCount(readings)} readings`,
    ];
    getElement("name").title = series;
    setChildren("name", series);
    setChildren("subtitle", subtitleParts.filter(Boolean).join(" · "));
    setChildren(
      "legend",
      createElement("li", {}, labels ? "Labels in the set" : "Reading"),
      !labels && createElement("li.forecast", {}, "Forecast"),
      !labels && createElement("li.band", {}, `${formatShortPercent(1 - this.getAlpha())} band`),
      points.trend && createElement("li.trend", {}, "Trend"),
      createElement("li.miss", {}, "Miss"),
      alerts.length && createElement("li.alert", {}, "Alert"),
    );
  }

  /** Show the reading at the cursor's `index`, or else the latest reading and the next band. */
  renderReadout(index) {
    if (!this.series) return;
    const { points, next, labels } = this.series;
    const isHovered = index != null && index < points.time.length;
    const point = Object.fromEntries(Object.entries(points).map(([name, column]) => [name, column.at(isHovered ? index : -1)]));
    const isScored = point.covered != null;
    const formatValue = (value) => (labels ? formatQuantity(value, "label") : formatNumber(value));
    setChildren(
      "readout",
      points.time.length && createStatistic(formatTime(point.time), point.value === null ? "–" : formatValue(point.value), point.covered === false),
      isScored && !labels && createStatistic("Band", formatBand(point.lower, point.upper)),
      isScored && isHovered && point.adjustment !== null && createStatistic("Adjustment", formatNumber(point.adjustment)),
      isScored && isHovered && createStatistic("Coverage", formatPercent(point.coverage)),
      next && !isHovered && createStatistic("Next band", formatBand(next.lower, next.upper)),
    );
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width > 2) this.setZoom([left, left + width].map((x) => plot.posToVal(x, "x")));
  }

  setZoom(timeRange) {
    this.zoomRange = timeRange;
    for (const plot of this.plots) plot.setSelect({ width: 0, height: 0 }, false);
    this.render();
  }

  /** Shade the time ranges during which an alert was firing. */
  shadeAlerts(plot) {
    for (const { since, time, state } of this.series?.alerts ?? []) {
      const timeRange = [parseTime(since), state === "firing" ? Infinity : parseTime(time)];
      fillRegion(plot, "alert", timeRange, [-Infinity, Infinity]);
    }
  }

  /** Extend a band with an infinite bound to the edge of the chart. */
  shadeUnboundedBands(plot) {
    if (plot !== this.plots?.[0] || !this.series || this.series.labels) return;
    const [times, upper, lower] = plot.data;
    this.series.points.covered.forEach((covered, i) => {
      if (!covered || (lower[i] !== null && upper[i] !== null)) return;
      const timeRange = [i - 1, i + 1].map((j) => (times[i] + (times[j] ?? times[i])) / 2);
      fillRegion(plot, "band", timeRange, [lower[i] ?? -Infinity, upper[i] ?? Infinity]);
    });
  }
}
