"""The record that `auto` keeps for each pending prediction."""

from typing import Annotated

from ...jit import Array
from ...typed_records import Float32, Int32, Struct, create_dtype
from .hopfield import KEY_SIZE
from .scale_features import SCALE_FEATURE_COUNT


class PredictionContext(Struct):
    """What an update needs to know about the prediction that it scores."""

    scale_features: Annotated[Array, "f4", SCALE_FEATURE_COUNT]
    key: Annotated[Array, "i1", KEY_SIZE]
    center: float  # the corrected forecast
    lower_scale: float  # the predicted absolute residual on each side; 0 before a nonzero residual
    upper_scale: float
    max_scale: float  # the limit that applied to the predicted scale
    spread: Float32  # the forecaster's
    correction_block_index: Int32  # the first block of its correction context, or 0


PREDICTION_CONTEXT_DTYPE = create_dtype(PredictionContext)
