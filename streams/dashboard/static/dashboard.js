// The page. It polls the server about once a second, or reads the views embedded in a report.
"use strict";

const REFRESH_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 15_000;
const SEARCH_DEBOUNCE_MS = 150;
const SMOOTHING_MISS_COUNT = 50; // A timeline point averages enough intervals to expect this many misses.
const MAX_EMPTY_BUCKETS = 30; // A longer run of empty timeline buckets is drawn as a gap.

const report = getElement("report") && JSON.parse(getElement("report").textContent);

let alpha = 0.1;
let overview = null;
let selectedName = null; // The series in the URL, or else the first in the list when the page opened.
const seriesView = new SeriesView(() => alpha);
const timelineChart = createCoverageChart("timeline", () => alpha, { cursor: { show: false } });

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** Return the JSON at `api/path`, or null if it is not found. */
async function fetchJson(path, query) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  setLoginVisible(response.status === 401);
  if (response.status === 404) return null;
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const serverSource = {
  getOverview: (search) => fetchJson("overview", { search }),
  /** Fetch only the readings after the latest one held, unless that leaves out some that arrived since. */
  async getSeries(name) {
    const after = seriesView.getLatestTime(name);
    const update = after === undefined ? undefined : await fetchJson("series", { name, after });
    return update === null || (update && seriesView.isCompleteUpdate(update)) ? update : fetchJson("series", { name });
  },
};

const reportSource = {
  getOverview(search) {
    const matchesSearch = (text) => text?.toLowerCase().includes(search.toLowerCase());
    const worst = report.overview.worst.filter((row, i) => matchesSearch(row.series) || matchesSearch(report.series[i].cohort));
    return { ...report.overview, worst, matches: search ? worst.length : report.overview.series };
  },
  getSeries: (name) => report.series.find((view) => view.series === name),
};

const source = report ? reportSource : serverSource;

function setLoginVisible(isVisible) {
  const wasHidden = getElement("login").hidden;
  getElement("login").hidden = !isVisible;
  document.querySelector("main").hidden = isVisible;
  if (isVisible && wasHidden) getElement("token").focus();
}

function setStatus(text, className) {
  setChildren("status", text);
  getElement("status").className = className;
}

function renderStatus() {
  const missingCount = overview.partitions - overview.served.length;
  if (report) setStatus("Report of a replay · times in UTC", "");
  else if (missingCount > 0) setStatus(`Partial view: no reply for ${missingCount} of ${formatQuantity(overview.partitions, "partition")}`, "error");
  else setStatus(`Live · ${formatQuantity(overview.workers, "worker")} · times in UTC`, "live");
}

function renderTotals() {
  const { scored, covered } = overview.timeline;
  setChildren("coverage", formatPercent(sum(covered) / sum(scored)));
  setChildren("target", `target ${formatShortPercent(1 - alpha)} · ${formatCount(sum(scored))} scored`);
  setChildren(
    "totals",
    createStatistic("Series", formatCount(overview.series)),
    report && createStatistic("Readings", formatCount(overview.readings)),
    report && createStatistic("Alerts", formatCount(overview.fired), overview.fired),
    !report && createStatistic("Readings/s", formatApproximate(overview.readings_per_s)),
    !report && createStatistic("Alerts firing", formatCount(overview.firing), overview.firing),
    createStatistic("Rejects", formatCount(sum(Object.values(overview.refused)))),
    report && createStatistic("Tail coverage", formatPercent(overview.tail_coverage)),
    report && createStatistic("Inverse efficiency", formatApproximate(overview.inverse_efficiency)),
  );
}

/** Plot a trailing mean of coverage, over as many buckets as hold `minCount` intervals. */
function renderTimeline() {
  const { time, scored, covered } = overview.timeline;
  const minCount = Math.min(SMOOTHING_MISS_COUNT / alpha, sum(scored) / 4);
  const coverages = time.map((_, last) => {
    if (!sum(scored.slice(Math.max(last - MAX_EMPTY_BUCKETS, 0), last + 1))) return null;
    let scoredCount = 0;
    let coveredCount = 0;
    for (let i = last; i >= 0 && scoredCount < minCount; i--) {
      scoredCount += scored[i];
      coveredCount += covered[i];
    }
    return scoredCount >= minCount ? coveredCount / scoredCount : null;
  });
  timelineChart.setData([time, coverages]);
}

/** Draw a bar per percentage point around the target. The outer bars include everything beyond them. */
function renderHistogram() {
  const target = Math.round(100 * (1 - alpha));
  const start = Math.max(target - 20, 0);
  const end = Math.min(target + 10, 100);
  const bins = overview.histogram.slice(start, end);
  bins[0] += sum(overview.histogram.slice(0, start));
  bins[bins.length - 1] += sum(overview.histogram.slice(end));
  const bars = bins.map((seriesCount, i) => {
    const title = `${formatCount(seriesCount)} series at ${i ? start + i : 0} to ${start + i + 1 < end ? start + i + 1 : 100}%`;
    const bar = createElement(start + i < target - 5 ? "i.low" : "i", { title });
    bar.style.height = seriesCount ? `${5 + (95 * seriesCount) / Math.max(...bins)}%` : 0;
    return bar;
  });
  bars.splice(target - start, 0, createElement("b", {}));
  setChildren("histogram", ...bars);
  const endLabels = [`${start ? "≤ " : ""}${start}%`, `${end < 100 ? "≥ " : ""}${end}%`];
  setChildren("histogram-ends", ...endLabels.map((label) => createElement("span", {}, label)));
}

function createSeriesRow({ series, coverage, alerts, values, misses }) {
  const name = createElement("p.name", {}, createElement("bdi", {}, series));
  const alertKinds = alerts.length && createElement("p.error", {}, alerts.map(formatIdentifier).join(", "));
  return createElement(
    "a",
    { href: formatSeriesLink(series), title: series, "aria-current": series === selectedName || null },
    createElement("div", {}, name, alertKinds),
    createSparkline(values.map(Number), misses),
    coverage === null ? createElement("span.muted", {}, values.length ? "warming" : "–") : createElement("span", {}, formatPercent(coverage)),
  );
}

function renderSeriesList() {
  const { worst, matches } = overview;
  const placeholder = !worst.length && createElement("p.empty", {}, overview.series ? "No series matches." : "No series yet.");
  setChildren("matches", `${worst.length < matches ? `${formatCount(worst.length)} of ` : ""}${formatCount(matches)} series`);
  setChildren("rows", ...worst.map(createSeriesRow), placeholder);
}

function createLogEntry(headingElements, time, ...text) {
  const heading = createElement("div.heading", {}, ...headingElements, time && createElement("time.muted", {}, formatTime(time)));
  return createElement("li", {}, heading, createElement("p.muted", {}, ...text));
}

function renderAlerts() {
  const entries = overview.alerts.map(({ series, cohort, kind, state, time, since, message, measure, observed, expected }) => {
    const subject = series
      ? createElement("a.name", { href: formatSeriesLink(series) }, series)
      : createElement("span.name", {}, cohort === "fleet" ? "the fleet" : `cohort ${cohort}`);
    const tags = [createElement(`span.tag.${state}`, {}, state), createElement("span.tag", {}, formatIdentifier(kind))];
    const evidence = measure ? `, with ${formatIdentifier(measure)} at ${observed} against ${expected}` : "";
    const history = state === "resolved" && ` It fired at ${formatTime(parseTime(since))}${evidence}.`;
    return createLogEntry([...tags, subject], parseTime(time), message, history);
  });
  setChildren("alert-count", `${formatCount(overview.firing)} firing${report ? " at the end" : ""}`);
  setChildren("alert-rows", ...entries, !entries.length && createElement("li.empty", {}, "No alerts."));
}

function renderRejects() {
  const entries = overview.rejects.toReversed().map(({ reason, detail, text, time }) => {
    const heading = [createElement("span.tag", {}, formatIdentifier(reason)), createElement("code.name", { title: text }, text)];
    return createLogEntry(heading, time, detail);
  });
  const counts = Object.entries(overview.refused).map(([reason, count]) => `${formatCount(count)} ${formatIdentifier(reason)}`);
  setChildren("reasons", counts.join(" · "));
  setChildren("reject-rows", ...entries, !entries.length && createElement("li.empty", {}, "No rejects."));
}

async function refreshOverview() {
  const search = getElement("search").value;
  const update = await source.getOverview(search);
  if (search !== getElement("search").value) return;
  // Keep the row order while the pointer is over the list, so that a click selects the intended row.
  if (overview?.search === search && getElement("rows").matches(":hover")) {
    const rows = new Map(update.worst.map((row) => [row.series, row]));
    update.worst = overview.worst.map((row) => rows.get(row.series) ?? row);
  }
  overview = { ...update, search };
  alpha = overview.alpha;
  if (selectedName === null && overview.worst.length) selectSeries(overview.worst[0].series);
  renderStatus();
  renderTotals();
  renderTimeline();
  renderHistogram();
  renderSeriesList();
  renderAlerts();
  renderRejects();
}

async function refreshSeries() {
  const name = selectedName;
  if (name === null || !overview) return;
  const series = await source.getSeries(name);
  if (name !== selectedName) return;
  if (series) seriesView.setSeries(series);
  else if (seriesView.getLatestTime(name) === undefined) seriesView.showPlaceholder(`No series called ${name} was found.`);
}

function selectSeries(name) {
  selectedName = name;
  if (overview) renderSeriesList();
  runRefreshes(refreshSeries);
}

/** Run `refreshes` concurrently. If one fails, mark the page as stale and show the error. */
async function runRefreshes(...refreshes) {
  const failure = (await Promise.allSettled(refreshes.map((refresh) => refresh()))).find((result) => result.reason);
  document.querySelector("main").classList.toggle("stale", Boolean(failure));
  if (failure) setStatus(getElement("login").hidden ? `Not updating: ${failure.reason.message}` : "Locked", "error");
}

/** Return the series in the URL fragment. Move a token from the fragment to this tab's session storage. */
function readUrlFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (parameters.has("token")) {
    sessionStorage.setItem("token", parameters.get("token"));
    parameters.delete("token");
    history.replaceState(null, "", `#${parameters}`);
  }
  return parameters.get("series");
}

async function main() {
  selectedName = readUrlFragment();
  window.onhashchange = () => selectSeries(readUrlFragment() ?? selectedName);
  let searchTimer;
  getElement("search").oninput = () => {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(runRefreshes, SEARCH_DEBOUNCE_MS, refreshOverview);
  };
  // A row may be replaced between pointerdown and pointerup, so select it on pointerdown.
  getElement("rows").onpointerdown = (event) => event.button === 0 && event.pointerType === "mouse" && event.target.closest("a")?.click();
  getElement("login").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", getElement("token").value);
    getElement("login").reset();
  };
  if (report) document.querySelector("#span [value=Infinity]").checked = true;
  await runRefreshes(refreshOverview);
  await runRefreshes(refreshSeries);
  while (!report) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
    if (!document.hidden) await runRefreshes(refreshOverview, refreshSeries);
  }
}

main();
