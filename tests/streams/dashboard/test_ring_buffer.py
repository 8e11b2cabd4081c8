"""The ring buffer, against sorted lists."""

import numpy as np
import pytest

from driftband.conformal.rows import record
from driftband.streams.dashboard.ring_buffer import RingBuffer

DTYPE = record(time="i8", arrival="i8")


@pytest.mark.parametrize("depth", [1, 2, 7, 500])
def test_buffer_keeps_latest_records_by_time_for_any_arrival_order(depth):
    rng = np.random.default_rng(depth)
    slots = rng.integers(0, 3, 600).astype(np.int32)
    times = np.arange(600) // 8 - rng.geometric(0.2, 600) * (rng.random(600) < 0.4)
    late_mask = np.array(
        [(times[:i][slots[:i] == slots[i]] > times[i]).any() for i in range(len(slots))]
    )
    table = {"slot": slots, "time": times, "arrival": np.arange(600), "late": late_mask}
    buffer = RingBuffer(DTYPE, depth)
    for rows in np.array_split(np.arange(600), 30):
        buffer.push_records({name: column[rows] for name, column in table.items()})
        for slot in range(3):
            arrivals = np.flatnonzero(slots[: rows[-1] + 1] == slot)
            expected = sorted(zip(times[arrivals], arrivals, strict=True))[-depth:]
            assert buffer.get_records(slot).tolist() == expected
            assert buffer.get_latest_field("arrival", np.array([slot])) == expected[-1][1]


def test_clock_reset_hides_misdated_records():
    buffer = RingBuffer(DTYPE, 3)
    times = np.array([0, 902, 903, 1, 2])
    buffer.push_records({"slot": np.zeros(5, np.int32), "time": times, "arrival": np.arange(5)})
    assert buffer.get_records(0)["time"].tolist() == [1, 2]
