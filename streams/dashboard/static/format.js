// Formatting of numbers, times and identifiers. Times are seconds since 1970, shown in UTC.
"use strict";

const formatSeriesLink = (series) => `#${new URLSearchParams({ series })}`;
const formatIdentifier = (identifier) => identifier.replaceAll("_", " ");
const formatCount = (number) => Math.round(number).toLocaleString("en");
const formatQuantity = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
const formatPercent = (fraction) => (Number.isFinite(fraction) ? `${(100 * fraction).toFixed(1)}%` : "–");
const formatShortPercent = (fraction) => `${+(100 * fraction).toFixed(3)}%`;
const formatNumber = (number) => String(+number.toPrecision(12)).replace("-", "−");
const formatTime = (time) => new Date(time * 1000).toISOString().slice(0, 19).replace("T", " ");
const parseTime = (timestamp) => Date.parse(timestamp) / 1000;

/** Format with three significant digits. */
const formatApproximate = (number) =>
  number?.toLocaleString("en", { maximumSignificantDigits: 3, notation: number < 1e6 ? "standard" : "compact" }) ?? "–";

/** Format with the decimals that give `scale` three digits, or with six digits if `scale` is not positive. */
function formatToScale(number, scale) {
  if (number == null) return "–";
  const decimals = scale > 0 ? 2 - Math.floor(Math.log10(scale)) : NaN;
  const text = decimals <= 9 && Math.abs(number) < 1e15 ? number.toFixed(Math.max(decimals, 0)) : +number.toPrecision(6);
  return String(text).replace("-", "−");
}

/** Format a band. A null bound is infinite. */
const formatBand = (lower, upper) =>
  `${lower === null ? "−∞" : formatToScale(lower, upper - lower)} to ${upper === null ? "∞" : formatToScale(upper, upper - lower)}`;
