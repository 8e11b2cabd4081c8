"""Re-aligns forecasts and values that have no time, after one of them is lost.

They pair in order of arrival, so a loss would shift every later pair. A calibrator's *backlog* is
the number of forecasts that still wait when a new one follows a value. A producer keeps it
constant: 0 if it alternates or sends whole batches, and h - 1 if it forecasts h steps ahead. A
lost value raises it, and a lost forecast lowers it.
"""

from ...conformal.jit import kernel
from ...conformal.typed_records import StructArray
from .pending_queue import remove_pending
from .planner_state import CalibratorQueues, Link, Pairing

STABLE_CHECK_COUNT = 16
"""Tuned: equal backlogs in a row that establish one other than 0 or h - 1."""
MAX_TIMEOUT = 63
"""Tuned: the most deviating checks that are tolerated before a correction."""


@kernel
def check_backlog(queues: CalibratorQueues, links: StructArray[Link], horizon: int) -> None:
    """Drop forecasts whose values were lost, or mark the next value as having lost its forecast.

    Call it before queueing a forecast that has no time.

    Parameters
    ----------
    queues : CalibratorQueues
        Of the forecast's calibrator. Its `pairing` and `queue` are modified.
    links : array of Link
        The storage of `queues.queue`.
    horizon : int
        The forecast's horizon.
    """
    pairing, backlog = queues.pairing, queues.queue.size
    if not pairing.follows_value:
        return
    pairing.follows_value = False
    if pairing.stable_count < STABLE_CHECK_COUNT:
        pairing.stable_count = pairing.stable_count * (backlog == pairing.expected_backlog) + 1
        pairing.expected_backlog = backlog
        if backlog == 0 or backlog == horizon - 1:
            pairing.stable_count = STABLE_CHECK_COUNT
        return
    pairing.correction_age = min(pairing.correction_age + 1, MAX_TIMEOUT + 2)
    sign = (backlog > pairing.expected_backlog) - (backlog < pairing.expected_backlog)
    is_continued = sign * pairing.deviation_count > 0
    pairing.deviation_count = sign + (pairing.deviation_count if is_continued else 0)
    if abs(pairing.deviation_count) > pairing.timeout:
        record_correction(pairing, sign)
        pairing.is_value_unpaired = sign < 0
        while queues.queue.size > pairing.expected_backlog:
            remove_pending(queues.queue, links, queues.queue.first)


@kernel
def record_correction(pairing: Pairing, sign: int) -> None:
    """Record that forecasts were dropped (`sign` 1), or that a value had no forecast (-1).

    A value without a forecast soon after a drop shows that the value was delayed and not lost.
    The timeout then doubles, so that a producer with variable delays keeps its pairs.
    """
    is_recent = pairing.correction_age <= pairing.timeout + 1
    if sign < 0 and pairing.correction_sign > 0 and is_recent:
        pairing.timeout = min(2 * pairing.timeout + 1, MAX_TIMEOUT)
    pairing.correction_sign = sign
    pairing.correction_age = pairing.deviation_count = 0
