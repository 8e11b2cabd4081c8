"""Comparison of interval methods on one file, with the same forecasts and the same readings."""

import importlib.util
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from ...conformal.intervals.cohort import COHORT_RULES
from ...conformal.limits import validate_alphas
from ...conformal.metrics import compute_inverse_efficiency, compute_winkler_score, tail_coverage
from ...conformal.numerics.time_bins import DAY_NS
from ...conformal.presets import METHODS, WINDOWED_METHODS
from ..engine import Engine
from ..engine.settings import ForecastSettings
from ..files.chunk import FileChunk
from ..files.reader import read_file
from ..files.settings import FileSettings
from ..schema.errors import ConfigurationError, InputFormatError
from ..schema.results import Results, Table, filter_rows
from ..schema.time import NO_TIME
from .training_data import collect_scored_columns, group_row_indices, process_chunks, run_engine

log = logging.getLogger(__name__)

METHOD_CHOICES = (*METHODS, "hopcpt", "spci")
SPCI_FIT_COUNT = 300
"""Tuned for run time: on a long file, SPCI refits less often to stay near this many fits."""
MAX_DEFAULT_SPCI_CALIBRATORS = 100
"""Tuned for run time: with more series times horizons, SPCI runs only if `--methods` names it."""
MIN_COHORT_SERIES = 20
"""Tuned by inspection: with this many series, the cohort methods are included by default."""
MIN_INTERVALS_PER_HOUR = 20
"""Tuned by inspection: an hour of the day with fewer intervals is excluded from `worst_hour`."""


class CompareSettings(FileSettings, ForecastSettings):
    """The settings of `driftband compare`."""

    alpha: tuple[float, ...] = (0.1,)
    """The target miss rate. Repeat it for a table each."""
    methods: Annotated[
        tuple[str, ...],
        Field(description=f"A method to compare. May repeat. Any of {', '.join(METHOD_CHOICES)}."),
    ] = ()
    model: Path | None = None
    """Include hopcpt, with this file from `driftband train hopcpt`."""

    @field_validator("alpha")
    @classmethod
    def _validate_alpha(cls, alphas: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(validate_alphas(alphas).tolist())

    @field_validator("methods")
    @classmethod
    def _validate_methods(cls, methods: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in methods if name not in METHOD_CHOICES]:
            raise ConfigurationError(
                f"choose among {', '.join(METHOD_CHOICES)}, not {unknown[0]!r}"
            )
        return tuple(dict.fromkeys(methods))


class MethodBands(NamedTuple):
    """One method's intervals, indexed by [reading, alpha]."""

    lower: NDArray[np.float64]
    upper: NDArray[np.float64]
    calibrated: NDArray[np.bool_]
    cpu_s: float


class MethodScore(NamedTuple):
    """One method's metrics. A metric that the file cannot determine is NaN."""

    method: str
    coverage: float
    worst_hour: float
    tail_coverage: float
    unbounded: float
    width: float
    inverse_efficiency: float
    winkler: float
    relative: float
    """The Winkler score divided by the best method's, as a geometric mean over series."""
    cpu_us: float


class Comparison(NamedTuple):
    """The scores of all methods at one alpha, with the counts of intervals and series scored."""

    alpha: float
    intervals: int
    series: int
    scores: list[MethodScore]
    """In ascending order of `relative`."""


def compare_methods(
    file: Path, settings: CompareSettings, on_method_start: Callable[[str], None] = lambda _: None
) -> list[Comparison]:
    """Run each method on `file`, and return a comparison per alpha.

    Only the in-order readings at which every method is calibrated are scored.

    Parameters
    ----------
    file : Path
        The input, which is held in memory.
    settings : CompareSettings
        The methods, alphas, forecaster and file format.
    on_method_start : callable
        Called with the name of each method before it runs.
    """
    if "hopcpt" in settings.methods and not settings.model:
        raise ConfigurationError("hopcpt requires --model FILE, from `driftband train hopcpt`")
    if settings.sort == "auto":  # Otherwise a series' later scores would leak to its cohort.
        settings = settings.model_copy(update={"sort": "always"})
    engine = Engine(settings.for_engine(method="split"))
    chunks = list(read_file(file, settings, max(engine.batch_size // len(settings.alpha), 1)))
    readings = _collect_in_order_rows(
        process_chunks(engine, chunks), "slot", "horizon", "time", "value", "forecast"
    )
    if all((chunk.records.time == NO_TIME).all() for chunk in chunks):
        del readings["time"]
    calibrator_rows = group_row_indices(
        readings["slot"].astype(np.int64) * settings.horizon + readings["horizon"]
    )
    bands = {}
    for name in _select_methods(settings, len(np.unique(readings["slot"])), len(calibrator_rows)):
        on_method_start(name)
        if name == "spci":
            bands[name] = _run_spci(readings, calibrator_rows, np.array(settings.alpha))
        else:
            bands[name] = _run_engine_method(chunks, settings, name)
    return [
        _build_comparison(readings, bands, alpha_index, alpha)
        for alpha_index, alpha in enumerate(settings.alpha)
    ]


def _collect_in_order_rows(batches: Iterable[Results], *names: str) -> Table:
    """Concatenate the scored columns `names`, without the rows of late readings.

    A late reading is scored by a temporary calibrator, which need not use the compared method.
    """
    table = collect_scored_columns(batches, "late", *names)
    return filter_rows(table, ~table.pop("late"))


def _select_methods(
    settings: CompareSettings, series_count: int, calibrator_count: int
) -> list[str]:
    cohort_methods = COHORT_RULES if series_count >= MIN_COHORT_SERIES else ()
    names = list(settings.methods or ("auto", *WINDOWED_METHODS, *cohort_methods, "spci"))
    if settings.model and "hopcpt" not in names:
        names.insert(0, "hopcpt")
    if "spci" in names and not importlib.util.find_spec("quantile_forest"):
        log.warning('Skipping spci: run `pip install ".[spci]"` in a clone of Driftband.')
        names.remove("spci")
    elif not settings.methods and calibrator_count > MAX_DEFAULT_SPCI_CALIBRATORS:
        log.warning("Skipping spci, which is slow on this many series; include it with --methods.")
        names.remove("spci")
    if not names:
        raise ConfigurationError("no method in --methods is available")
    return names


def _run_engine_method(
    chunks: Sequence[FileChunk], settings: CompareSettings, name: str
) -> MethodBands:
    model = settings.model if name == "hopcpt" else None
    engine_settings = settings.for_engine(method=name, alpha=settings.alpha, model=model)
    # Load the kernels before timing.
    Engine(engine_settings).process_records(chunks[0].records)
    engine = Engine(engine_settings)
    start_cpu_s = time.process_time()
    table = _collect_in_order_rows(run_engine(engine, chunks), "lower", "upper", "status")
    cpu_s = time.process_time() - start_cpu_s
    columns = table["lower"], table["upper"], table["status"] == "calibrated"
    lower, upper, calibrated = (column.reshape(-1, len(settings.alpha)) for column in columns)
    return MethodBands(lower, upper, calibrated, cpu_s)


def _run_spci(
    readings: Table, calibrator_rows: list[NDArray[np.intp]], alphas: NDArray[np.float64]
) -> MethodBands:
    from ...models.spci import compute_spci_offsets

    residuals = readings["value"] - readings["forecast"]
    start_cpu_s = time.process_time()
    offsets = np.full((2, len(residuals), len(alphas)), np.nan)
    refit_every = max(100, len(residuals) // SPCI_FIT_COUNT)
    for row_indices in calibrator_rows:
        rows = row_indices[~np.isnan(residuals[row_indices])]
        horizon = int(readings["horizon"][row_indices[0]])
        offsets[:, rows] = compute_spci_offsets(residuals[rows], alphas, horizon, refit_every)
    lower, upper = readings["forecast"][:, None] + offsets
    return MethodBands(lower, upper, np.isfinite(upper), time.process_time() - start_cpu_s)


def _build_comparison(
    readings: Table, bands: dict[str, MethodBands], alpha_index: int, alpha: float
) -> Comparison:
    calibrated_bands = {
        name: method_bands
        for name, method_bands in bands.items()
        if method_bands.calibrated[:, alpha_index].any()
    }
    rows = np.all(
        [method_bands.calibrated[:, alpha_index] for method_bands in calibrated_bands.values()],
        axis=0,
    )
    if not calibrated_bands or not rows.any():
        raise InputFormatError(
            f"the series are too short for the methods to warm up at alpha {alpha:g}"
        )
    if uncalibrated_names := [name for name in bands if name not in calibrated_bands]:
        log.warning(
            "Skipping %s at alpha %g: too few readings.", ", ".join(uncalibrated_names), alpha
        )
    common_readings = {name: column[rows] for name, column in readings.items()}
    common_readings["slot"] = np.unique(common_readings["slot"], return_inverse=True)[1]
    reading_count = np.count_nonzero(readings["horizon"] == readings["horizon"].min())
    scores = []
    series_totals = []
    for name, method_bands in calibrated_bands.items():
        lower = method_bands.lower[rows, alpha_index]
        upper = method_bands.upper[rows, alpha_index]
        cpu_us = 1e6 * method_bands.cpu_s / reading_count
        score, totals = _score_method(name, common_readings, lower, upper, alpha, cpu_us)
        scores.append(score)
        series_totals.append(totals)
    ranked = (
        score._replace(relative=ratio)
        for score, ratio in zip(scores, _compute_relative_scores(series_totals), strict=True)
    )
    ordered = sorted(ranked, key=lambda score: score.relative)
    return Comparison(alpha, int(rows.sum()), len(series_totals[0]), ordered)


def _score_method(
    method: str,
    readings: Table,
    lower: NDArray[np.float64],
    upper: NDArray[np.float64],
    alpha: float,
    cpu_us: float,
) -> tuple[MethodScore, NDArray[np.float64]]:
    """Return the method's metrics, and the total Winkler score of each series.

    An unbounded side counts as the widest bounded interval of its series.
    """
    slot = readings["slot"]
    value = readings["value"]
    forecast = readings["forecast"]
    covered = (lower <= value) & (value <= upper)
    bounded = np.isfinite(upper - lower)
    max_width = np.zeros(slot.max() + 1)
    np.maximum.at(max_width, slot[bounded], (upper - lower)[bounded])
    max_width[np.bincount(slot, bounded) == 0] = max_width.max()
    lower = np.where(np.isfinite(lower), lower, np.minimum(forecast, upper) - max_width[slot])
    upper = np.where(np.isfinite(upper), upper, np.maximum(forecast, lower) + max_width[slot])
    width = upper - lower
    scores = compute_winkler_score(lower, upper, value, alpha)
    coverage = float(covered.mean())
    return MethodScore(
        method,
        coverage,
        _compute_worst_hour_coverage(readings["time"], covered) if "time" in readings else np.nan,
        tail_coverage(np.bincount(slot, covered) / np.bincount(slot)),
        1 - float(bounded.mean()),
        float(width.mean()),
        compute_inverse_efficiency(coverage, float(width.sum()), len(width)),
        float(scores.mean()),
        np.nan,
        cpu_us,
    ), np.bincount(slot, scores).astype(np.float64)


def _compute_worst_hour_coverage(
    times: NDArray[np.datetime64], covered: NDArray[np.bool_]
) -> float:
    hour = times.view(np.int64) % DAY_NS // (DAY_NS // 24)
    counts = np.bincount(hour)
    has_enough = counts >= MIN_INTERVALS_PER_HOUR
    coverages = np.bincount(hour, covered)[has_enough] / counts[has_enough]
    return float(coverages.min()) if len(coverages) > 1 else np.nan


def _compute_relative_scores(series_totals: Sequence[NDArray[np.float64]]) -> list[float]:
    """Return each method's geometric mean score, divided by the best method's.

    A series on which any method scores zero has no ratio, and is excluded.
    """
    scores = np.array(series_totals)
    is_positive = (scores > 0).all(axis=0)
    mean_log_scores = np.log(scores[:, is_positive]).sum(axis=1) / (is_positive.sum() or np.nan)
    return np.exp(mean_log_scores - mean_log_scores.min()).tolist()
