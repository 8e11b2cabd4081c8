"""The rank of a residual among a series' recent residuals, from a small logarithmic histogram.

There is one row of bins per sign. The range of the bins slides to follow the largest residuals,
so it suits any scale, and all much smaller residuals share the lowest bin. Residuals in one bin
are tied, so a rank is a range.
"""

import math
from typing import Annotated

import numpy as np

from ..jit import Array, kernel
from ..typed_records import Int16, Struct, create_dtype

BIN_COUNT, BINS_PER_OCTAVE = 30, 3
"""Tuned. The histogram spans ten octaves."""
HALVING_COUNT = 4096
"""Tuned. All counts are halved when they represent this many residuals."""
RESIDUAL_WEIGHT = 15
"""Derived. The count added per residual: the most that fits 16 bits, to limit rounding errors."""
HEADROOM_BIN_COUNT = 4
"""Tuned. The unit of the margin between the largest residuals and the top bin."""
SLIDE_UP_DIVISOR, SLIDE_DOWN_DIVISOR = 100, 50
"""Tuned. The range slides up if over 1/100 of the total is in the top bin, and down if less than
1/50 reaches a bin far below that."""


class RankHistogram(Struct):
    """Weighted counts by [is negative, bin]."""

    counts: Annotated[Array, "u2", (2, BIN_COUNT)]
    total: Annotated[int, "u2"]
    bin_offset: Int16  # the logarithm of the lowest bin, in units of one bin


RANK_HISTOGRAM_DTYPE = create_dtype(RankHistogram)


@kernel
def rank_residual(histogram: RankHistogram, residual: float) -> tuple[float, float, float]:
    """Add `residual` to `histogram`, and rank it among all counted residuals, itself included.

    Returns
    -------
    larger_fraction, at_least_fraction : float
        The fractions whose magnitude is larger, and at least as large.
    signed_rank : float
        The mid-rank of the signed residual, from -1 to 1.
    """
    side = int(residual < 0)
    unclipped_bin = _find_bin(histogram, abs(residual))
    bin_index = min(unclipped_bin, BIN_COUNT - 1)
    counts = histogram.counts
    counts[side, bin_index] += RESIDUAL_WEIGHT
    histogram.total += RESIDUAL_WEIGHT
    same_sign_count = opposite_sign_count = 0
    for i in range(bin_index + 1, BIN_COUNT):
        same_sign_count += counts[side, i]
        opposite_sign_count += counts[1 - side, i]
    inverse_total = 1 / histogram.total
    larger_count = same_sign_count + opposite_sign_count
    tied_count = counts[0, bin_index] + counts[1, bin_index]
    at_least_count = larger_count + tied_count
    signed_rank = (1 - 2 * side) * (
        1 - (2 * same_sign_count + counts[side, bin_index]) * inverse_total
    )
    _slide_range(histogram, unclipped_bin, at_least_count)
    _decay_counts(histogram)
    return larger_count * inverse_total, at_least_count * inverse_total, signed_rank


@kernel
def _find_bin(histogram: RankHistogram, magnitude: float) -> int:
    """Return the bin of `magnitude`, which may be past the top one.

    If only the lowest bin has counts, the range is first moved to suit `magnitude`.
    """
    if magnitude == 0:
        return 0
    absolute_bin = math.floor(BINS_PER_OCTAVE * math.log2(magnitude))
    counts = histogram.counts
    if counts[0, 0] + counts[1, 0] == histogram.total:
        histogram.bin_offset = absolute_bin - BIN_COUNT + 2 * HEADROOM_BIN_COUNT
    return max(absolute_bin - histogram.bin_offset, 0)


@kernel
def _slide_range(histogram: RankHistogram, unclipped_bin: int, at_least_count: int) -> None:
    """Shift the bins by at most one, to keep the largest residuals near the top bin."""
    counts = histogram.counts
    if (
        unclipped_bin >= BIN_COUNT - 1
        and at_least_count > RESIDUAL_WEIGHT + histogram.total // SLIDE_UP_DIVISOR
    ):
        histogram.bin_offset += 1
        # Residuals past the range stay tied in the top bin.
        emptied_bin = BIN_COUNT - 1 if unclipped_bin < BIN_COUNT else BIN_COUNT - 2
        for side in range(2):
            counts[side, 1] += counts[side, 0]
            for i in range(emptied_bin):
                counts[side, i] = counts[side, i + 1]
            counts[side, emptied_bin] = 0
    elif (
        unclipped_bin < BIN_COUNT - 3 * HEADROOM_BIN_COUNT
        and at_least_count < RESIDUAL_WEIGHT + histogram.total // SLIDE_DOWN_DIVISOR
    ):
        histogram.bin_offset -= 1
        for side in range(2):
            counts[side, BIN_COUNT - 2] += counts[side, BIN_COUNT - 1]
            for i in range(BIN_COUNT - 1, 1, -1):
                counts[side, i] = counts[side, i - 1]
            counts[side, 1] = 0


@kernel
def _decay_counts(histogram: RankHistogram) -> None:
    if histogram.total >= HALVING_COUNT * RESIDUAL_WEIGHT:
        histogram.total = 0
        for side, i in np.ndindex(2, BIN_COUNT):
            histogram.counts[side, i] //= 2
            histogram.total += histogram.counts[side, i]
