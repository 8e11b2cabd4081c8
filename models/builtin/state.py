"""The per-series state of the built-in forecaster."""

from typing import Annotated

from ...conformal.jit import Array
from ...conformal.numerics.least_squares import Regression, Shrinkage, create_regression_dtype
from ...conformal.numerics.outliers import Sentinel
from ...conformal.typed_records import Float32, Int32, Struct, StructArray, create_dtype
from .period_detection import Period

INPUT_COUNT = 24
DAILY_BIN_COUNT, WEEKLY_BIN_COUNT = 96, 336


class CleanedPath(Struct):
    """The state of the cleaned path: all that changes when a forecast is fed back as a reading."""

    value: float
    changes: Annotated[Array, "f8", 4]  # the latest first
    short_term_level: float  # the value minus its mean over the last few readings
    level: float  # the value minus its mean over the last few hundred
    trend: float
    seasonal_residual: float  # the last change minus the mean change at its time of day
    anomaly: float  # `level` minus its mean at this time of day
    error: float  # of the regression, at the last reading


class DailyBin(Struct):
    """Running means for one bin of the day."""

    mean_change: Float32  # over the whole width of the bin
    mean_absolute_change: Float32  # per reading
    mean_level: Float32
    count: Int32


class ForecasterState(Struct):
    """The state of one series. The fields before `period` are read at every reading."""

    path: CleanedPath
    excess: float  # the last value minus the cleaned path
    excess_decay: float  # the mean fraction of an excess that is gone at the next reading
    excess_count: int
    fast_ewma: float  # of absolute changes
    slow_ewma: float
    recent_error: float  # an EWMA of absolute errors
    baseline_error: float  # a slower one
    level_deviation: float  # an EWMA of the absolute `path.level`
    nonzero_count: int  # of changes
    predicted_change: float  # by the regression, in units of `scale`
    scale: float
    noise_sd: float  # of that prediction's error, in the same units
    shrinkage: Shrinkage
    inputs: Annotated[Array, "f4", INPUT_COUNT]  # of that prediction
    regression: Regression
    lasting_excess: float  # the magnitude of the largest recent excess that persisted
    sentinel: Sentinel
    small_error_run: Int32
    clock_offset: Int32  # in minutes, at the latest reading
    period: Period
    daily_profile: Annotated[StructArray[DailyBin], DailyBin, DAILY_BIN_COUNT]
    weekly_profile: Annotated[Array, "f4", WEEKLY_BIN_COUNT]  # the mean seasonal residual
    weekly_counts: Annotated[Array, "u1", WEEKLY_BIN_COUNT]


CLEANED_PATH_DTYPE = create_dtype(CleanedPath)
FORECASTER_STATE_DTYPE = create_dtype(
    ForecasterState, regression=create_regression_dtype(INPUT_COUNT)
)
