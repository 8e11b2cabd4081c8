"""The input and the per-series state of the drift detectors."""

from typing import Annotated

from ..jit import Array, kernel
from ..numerics.outliers import Sentinel
from ..typed_records import Float32, Int8, Int16, Int32, Struct, StructArray, UInt8, create_dtype
from .rank_histogram import RankHistogram

TEST_COUNT = 5
LOW_COVERAGE_TEST, HIGH_COVERAGE_TEST, ERROR_SCALE_TEST, POSITIVE_BIAS_TEST, NEGATIVE_BIAS_TEST = (
    range(TEST_COUNT)
)
INACTIVE, PENDING, FIRING = range(3)
DAY_BIN_COUNT = 12
"""Tuned. The resolution of the daily cycle: two hours."""


class DetectorInput(Struct):
    """One scored reading. For a label set, the value, the forecast and the bounds are NaN."""

    slot: Int32
    horizon: Int16
    covered: bool
    time: int
    value: float
    forecast: float
    lower: float
    upper: float


class EDetector(Struct):
    """The state of one Shiryaev-Roberts test."""

    evidence: float
    drawdown: Float32  # the factor by which the evidence has fallen from its peak
    run_length: Float32  # readings since the change, averaged over the possible change points
    mean: Float32  # of the monitored statistic, over those readings
    state: UInt8  # INACTIVE, PENDING or FIRING


class RankAutocorrelation(Struct):
    """Estimates the sum of the autocovariances of centered ranks."""

    rank_ewma: Float32  # the decayed sum of earlier ranks
    covariance: Float32  # of a rank with that sum
    baseline_covariance: Float32  # `covariance` when the evidence was last low


class DiurnalScale(Struct):
    """A daily sinusoid fitted to the log magnitude of the residuals."""

    coefficients: Annotated[Array, "f4", 2]  # of the cosine and the sine
    log_scale: Float32  # the sinusoid's value in the current bin of the day
    rank_sum: Float32  # of the centered magnitude ranks in that bin
    reading_count: Float32  # in that bin


class DriftState(Struct):
    """All tests of one series, and the statistics that they share."""

    tests: Annotated[StructArray[EDetector], EDetector, TEST_COUNT]
    rank_histogram: RankHistogram
    # For the ranks of magnitudes, and for signed ranks.
    autocorrelations: Annotated[StructArray[RankAutocorrelation], RankAutocorrelation, 2]
    diurnal_scale: DiurnalScale
    baseline_means: Annotated[Array, "f4", 2]  # the mean absolute residual, and the mean residual
    diurnal_peak_log_evidence: Annotated[Array, "u2", DAY_BIN_COUNT]  # reached on earlier days
    peak_evidence: float  # in the current bin of the day
    time: int
    value: float
    sampling_interval_ns: Float32  # the mean time between readings
    resolution: Float32  # the smallest nonzero change of value so far
    recent_error: Float32  # the mean magnitude of the last few residuals
    transient_bound: Float32  # the largest residual that is attributed to the last spike
    count: Int32
    horizon: Int16
    last_sign: Int8  # of the last residual, or 0 after a spike
    sentinel: Sentinel


DETECTOR_INPUT_DTYPE = create_dtype(DetectorInput)
DRIFT_STATE_DTYPE = create_dtype(DriftState)


@kernel
def get_error_test_state(series: DriftState) -> int:
    """Return the highest state of the three error tests, which share one alert."""
    tests = series.tests
    return max(
        tests[ERROR_SCALE_TEST].state,
        tests[POSITIVE_BIAS_TEST].state,
        tests[NEGATIVE_BIAS_TEST].state,
    )
