"""The state of a set calibrator, and the columns of a set's class table."""

from typing import Annotated

from ..jit import Array
from ..numerics.score_buffer import ScoreBuffer, create_score_buffer_dtype
from ..typed_records import Struct, create_dtype

SCORE_CAPACITY = 2048
EXAMPLE_CAPACITY = 4096
KEY_BLOCK_SIZE = 256
MAX_KEY_SIZE = 128
RECENT_LABEL_COUNT = 128
STACKING_FEATURE_COUNT = 7

# A class table has one float32 row per class, with these columns. Checkpoints store this order.
DEPTH_COLUMN = 0  # the number of nested sets that contain the class
PROBABILITY_COLUMN = 1
RAW_SCORE_COLUMN = 2
SCORE_COLUMN = 3  # the calibrated score; for `ncp`, the weight of neighbors with lower raw scores
FIRST_STACKING_COLUMN = 4  # followed by the other stacking features, for `auto` only


class SetCalibratorState(Struct):
    """The fixed-size state of one classifier. An *example* is an embedding with its label."""

    score_buffer: ScoreBuffer
    prediction_count: int
    example_count: int
    example_labels: Annotated[Array, "i2", EXAMPLE_CAPACITY]  # a ring buffer, like the next two
    example_scores: Annotated[Array, "f4", EXAMPLE_CAPACITY]
    recent_labels: Annotated[Array, "i2", RECENT_LABEL_COUNT]
    center: Annotated[Array, "f4", MAX_KEY_SIZE]  # the mean of each dimension of the keys
    deviation: Annotated[Array, "f4", MAX_KEY_SIZE]  # and its mean absolute deviation
    squared_gap_sums: Annotated[Array, "f4", (2, MAX_KEY_SIZE)]  # see `update_class_distances`
    stacking_weights: Annotated[Array, "f8", STACKING_FEATURE_COUNT]
    stacking_covariance: Annotated[Array, "f8", (STACKING_FEATURE_COUNT, STACKING_FEATURE_COUNT)]


class SetLevel(Struct):
    """The feedback state and the running coverage at one alpha."""

    alpha: float
    adjustment: float
    coverage: float
    scored_count: int


SET_CALIBRATOR_DTYPE = create_dtype(
    SetCalibratorState, score_buffer=create_score_buffer_dtype(SCORE_CAPACITY, "f4")
)
SET_LEVEL_DTYPE = create_dtype(SetLevel)
