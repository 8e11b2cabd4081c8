// The uPlot configuration that all charts share. Times are seconds since 1970, shown in UTC.
"use strict";

/** Return a getter for a CSS color variable, so that a redraw follows the color scheme. */
const getColor = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const hasSinglePoint = (plot) => plot.data[0].length === 1;

const createLine = (color, width, options) => ({
  stroke: getColor(color),
  width,
  points: { show: hasSinglePoint, size: 4, fill: getColor(color) },
  ...options,
});

const INVISIBLE_LINE = { stroke: "transparent", points: { show: false } };

const AXIS = {
  stroke: getColor("muted"),
  font: "11px Inter, system-ui, sans-serif",
  grid: { stroke: getColor("grid"), width: 1 },
  ticks: { show: false },
};

// Each row: the minimum tick interval, the default label, then the labels for a new year, month and day.
const TIME_LABELS = [
  [365 * 86400, "{YYYY}"],
  [28 * 86400, "{MMM}", "{MMM} {YYYY}"],
  [86400, "{D} {MMM}", "{D} {MMM} {YYYY}"],
  [60, "{HH}:{mm}", "{D} {MMM} {HH}:{mm}", null, "{D} {MMM} {HH}:{mm}"],
  [1, "{HH}:{mm}:{ss}"],
  [0.001, "{mm}:{ss}.{fff}"],
].map((labels) => [...Array.from({ length: 8 }, (_, i) => labels[i] ?? null), 0]);

/** uPlot's default range for a single point spans years. */
const getTimeRange = ({ data: [times] }, min, max) => (times.length === 1 ? [times[0] - 30, times[0] + 30] : [min, max]);

/** Create a chart that fills the element `id`, and follows its size and the color scheme. */
function createChart(id, series, { range, formatTick, getReference, showTimes = false, getAxisWidth = () => 46, cursor, hooks, bands }) {
  const plot = new uPlot(
    {
      width: 0,
      height: 0,
      padding: [7, 22, showTimes ? 0 : 7, 0],
      tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
      legend: { show: false },
      cursor: { y: false, points: { show: false }, ...cursor },
      scales: { x: { range: getTimeRange }, y: { range } },
      axes: [
        { ...AXIS, size: showTimes ? 22 : 0, gap: 6, space: 100, values: showTimes ? TIME_LABELS : () => [] },
        {
          ...AXIS,
          size: getAxisWidth,
          space: (plot) => Math.min(plot.height / 4, 40),
          values: (_, ticks) => ticks.map((tick) => formatTick(tick)),
        },
      ],
      series: [{}, ...series],
      bands,
      hooks: { drawAxes: getReference ? [(plot) => drawReferenceLine(plot, getReference())] : [], ...hooks },
    },
    [[], ...series.map(() => [])],
    getElement(id),
  );
  new ResizeObserver(([{ contentRect }]) => plot.setSize(contentRect)).observe(getElement(id));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false, true));
  return plot;
}

/** Draw a dashed horizontal line at `value`. */
function drawReferenceLine(plot, value) {
  const { ctx, bbox } = plot;
  const y = Math.round(plot.valToPos(value, "y", true)) + 0.5;
  ctx.save();
  ctx.strokeStyle = getColor("muted")();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3 * devicePixelRatio, 4 * devicePixelRatio]);
  ctx.stroke(new Path2D(`M${bbox.left} ${y}h${bbox.width}`));
  ctx.restore();
}

/** Fill the rectangle of `timeRange` and `valueRange`, clipped to the plot's scales. */
function fillRegion(plot, color, timeRange, valueRange) {
  const toPixels = (scale, range) => {
    const { min, max } = plot.scales[scale];
    return range.map((value) => Math.round(plot.valToPos(Math.min(Math.max(value, min), max), scale, true)));
  };
  const [left, right] = toPixels("x", timeRange);
  const [bottom, top] = toPixels("y", valueRange);
  plot.ctx.save();
  plot.ctx.fillStyle = getColor(color)();
  plot.ctx.fillRect(left, top, right - left, bottom - top);
  plot.ctx.restore();
}

/** Return a range function that includes the data, and at least `getRadius()` on both sides of `getCenter()`. */
const createCenteredRange = (getCenter, getRadius) => (_, min, max) => [
  Math.min(min ?? Infinity, getCenter() - getRadius()),
  Math.max(max ?? -Infinity, getCenter() + getRadius()),
];

/** Create a chart of coverage, with a reference line at its target. */
function createCoverageChart(id, getAlpha, options) {
  const getTarget = () => 1 - getAlpha();
  return createChart(id, [createLine("accent", 1.5)], {
    range: createCenteredRange(getTarget, () => Math.min(getAlpha(), getTarget()) / 2),
    formatTick: formatShortPercent,
    getReference: getTarget,
    showTimes: true,
    ...options,
  });
}

/** Create a 72 by 22 pixel line of `values`, with a dot at each of `missIndices`. */
function createSparkline(values, missIndices) {
  const min = Math.min(...values);
  const range = Math.max(...values) - min;
  const getX = (i) => (72 - 3 * (values.length - 1 - i)).toFixed(1);
  const getY = (i) => (range ? 20 - (18 * (values[i] - min)) / range : 11).toFixed(1);
  return createElement(
    "svg",
    { "aria-hidden": true },
    createElement("polyline", { points: values.map((_, i) => `${getX(i)},${getY(i)}`).join(" ") }),
    ...missIndices.map((i) => createElement("circle", { cx: getX(i), cy: getY(i), r: 1.8 })),
  );
}
