"""Detects series that have stopped reporting.

Time advances only between ticks, and ticks occur only while there is no input backlog. A long gap
between two ticks means that the service was lagging or stopped, so it does not count as silence.
"""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ....conformal.drift.detectors import FIRING, INACTIVE, PENDING
from ....conformal.jit import Array, kernel
from ....conformal.numerics.time_bins import DAY_NS, SECOND_NS
from ....conformal.rows import Rows, StateComponent, Stateful
from ....conformal.typed_records import Float32, Struct, StructArray, UInt8, create_dtype
from ..series_clock import SeriesClock

MAX_TICK_NS = 15 * SECOND_NS
"""Derived: three tick periods. At most this much of the time between two ticks is running time."""
MIN_SILENCE_NS = 30 * SECOND_NS
"""Tuned. The lower limit of the silence timeout."""
TIMEOUT_INTERVAL_COUNT = 10
"""Tuned. The silence timeout is at least this many sampling intervals."""
TIMEOUT_GAP_RATIO = 3
"""Tuned. The silence timeout is at least this multiple of the longest recurring gap."""
MIN_READING_COUNT = 8
"""Tuned. With fewer readings, the sampling interval is too uncertain for an alert."""
_GAP_TIME_CONSTANT_NS = 14 * DAY_NS
"""Tuned. The exponential decay of the recorded gaps; long enough to retain weekends."""


class SilenceState(Struct):
    """The silence detector of one series."""

    silence_ns: int  # running time since the latest record
    longest_gap_ns: Float32
    recurring_gap_ns: Float32  # the longest gap that has occurred twice
    state: UInt8  # INACTIVE, PENDING or FIRING


SERIES_DTYPE = create_dtype(SilenceState)


class SilenceDetector(Stateful):
    """The silence detectors of all series, by slot."""

    def __init__(self) -> None:
        self.series = Rows(SERIES_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"series": self.series}

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete the state of `slots`."""
        self.series.clear(slots)

    def process_tick(
        self, elapsed_ns: int, received_mask: NDArray[np.bool_], clocks: NDArray[Any]
    ) -> list[tuple[int, int, int]]:
        """Advance every detector, and return `(slot, state, silence_ns)` for each state change.

        Parameters
        ----------
        elapsed_ns : int
            The running time since the previous tick.
        received_mask : ndarray of bool
            Per slot, whether a record arrived since the previous tick.
        clocks : ndarray of SeriesClock
            Per slot.
        """
        return _process_tick(
            self.series.reach(len(received_mask)),
            elapsed_ns,
            received_mask,
            np.ascontiguousarray(clocks),
        )


@kernel
def _process_tick(
    detectors: StructArray[SilenceState],
    elapsed_ns: int,
    received_mask: Array,
    clocks: StructArray[SeriesClock],
) -> list[tuple[int, int, int]]:
    transitions = []
    for slot in range(len(received_mask)):
        detector = detectors[slot]
        detector.silence_ns += elapsed_ns
        if received_mask[slot]:
            _update_gaps(detector, detector.silence_ns)
            detector.silence_ns = 0
        state = _compute_state(detector, clocks[slot])
        if state != detector.state:
            detector.state = state
            transitions.append((slot, state, detector.silence_ns))
    return transitions


@kernel
def _update_gaps(detector: SilenceState, gap_ns: int) -> None:
    """Update the longest and second-longest gaps. One long gap is an outage; two are a schedule."""
    decay = np.exp(-gap_ns / _GAP_TIME_CONSTANT_NS)
    repeated_gap_ns = min(detector.longest_gap_ns, gap_ns)
    detector.recurring_gap_ns = max(detector.recurring_gap_ns * decay, repeated_gap_ns)
    detector.longest_gap_ns = max(detector.longest_gap_ns * decay, gap_ns)


@kernel
def _compute_state(detector: SilenceState, clock: SeriesClock) -> int:
    """Return FIRING past the series' timeout, PENDING past half of it, and otherwise INACTIVE."""
    if detector.silence_ns < MIN_SILENCE_NS / 2 or clock.count < MIN_READING_COUNT:
        return INACTIVE
    recurring_gap_ns = max(detector.recurring_gap_ns, np.sort(clock.cadence.gaps)[-2])
    timeout_ns = max(
        MIN_SILENCE_NS,
        TIMEOUT_INTERVAL_COUNT * float(clock.cadence.sampling_interval_ns),
        TIMEOUT_GAP_RATIO * recurring_gap_ns,
    )
    if detector.silence_ns > timeout_ns:
        return FIRING
    return PENDING if detector.silence_ns > timeout_ns / 2 else INACTIVE
