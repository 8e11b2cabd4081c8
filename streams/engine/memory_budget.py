"""Converts a worker's memory limit to a series limit for each of its engines.

An engine never reads the budget. It receives the series limit as a journaled event, so a replay on
another machine admits and evicts the same series.
"""

import functools
from collections.abc import Collection

import numpy as np

from ...conformal.limits import MAX_FEATURES
from ..schema.events import ControlEvent
from ..schema.records import Records, SparseFeatures
from .core import Engine
from .settings import EngineSettings

BASELINE_BYTES = 512 << 20
"""Tuned. The interpreter, compiled kernels, one batch and the dashboard, with no series."""
STATE_FRACTION = 0.5
"""Derived. State may use this fraction of the remaining memory. Growing or migrating an array holds
it twice, and the largest array is about half of the state. The rest is for checkpoint buffers."""
MIN_STATE_FRACTION = 1 / 8
"""Tuned. State may always use this fraction of the limit, even if it is below the baseline."""
GUARANTEED_FRACTION = 1 / 4
"""Tuned. Each engine is guaranteed this fraction of an equal share, whatever the others use."""
_PROBE_SERIES_COUNT = 2


class MemoryBudget:
    """The bytes of state that a worker's engines may hold in total.

    Parameters
    ----------
    settings : EngineSettings
        The engines' settings, which determine the size of a series.
    memory_limit_bytes : int
        The memory that the whole process may use.
    """

    def __init__(self, settings: EngineSettings, memory_limit_bytes: int) -> None:
        self._settings = settings
        self.state_bytes = max(
            (memory_limit_bytes - BASELINE_BYTES) * STATE_FRACTION,
            memory_limit_bytes * MIN_STATE_FRACTION,
        )

    @functools.cached_property
    def max_series_bytes(self) -> float:
        """The state of a new series with a cohort of its own and `MAX_FEATURES` features."""
        engine = Engine(self._settings)
        sizes = []
        for prefix in "ab":  # The first batch also allocates the fixed-size state.
            engine.process_records(_create_probe_records(prefix))
            sizes.append(engine.get_state_size_bytes())
        return (sizes[1] - sizes[0]) / _PROBE_SERIES_COUNT

    def compute_series_limit(self, engine: Engine, other_sizes: Collection[int] = ()) -> int:
        """Return how many series `engine` may have.

        Existing state counts at its measured size, and new series at `max_series_bytes`. So the
        limit is safe for any input, and it rises as smaller series are added.

        Parameters
        ----------
        engine : Engine
            One of the worker's engines.
        other_sizes : collection of int
            The state size of each of the others, in bytes.
        """
        size = engine.get_state_size_bytes()
        engine_count = len(other_sizes) + 1
        guaranteed_bytes = self.state_bytes * GUARANTEED_FRACTION / engine_count
        used_bytes = sum(max(other, guaranteed_bytes) for other in (size, *other_sizes))
        spare_bytes = (self.state_bytes - used_bytes) / engine_count
        allowed_bytes = max(max(size, guaranteed_bytes) + spare_bytes, guaranteed_bytes)
        slot_count = engine.registry.series_names.size
        if allowed_bytes < size:
            return max(int(slot_count * allowed_bytes / size), 1)
        return max(slot_count + int((allowed_bytes - size) / self.max_series_bytes), 1)

    def create_event(
        self, engine: Engine, other_sizes: Collection[int] = ()
    ) -> ControlEvent | None:
        """Return a `SeriesLimit` event if `engine` needs an eviction or its limit is out of date.

        The parameters are those of `compute_series_limit`.
        """
        limit = self.compute_series_limit(engine, other_sizes)
        current_limit = engine.registry.admission.budget_limit
        free_count = max(current_limit - len(engine.get_series_names()), 0)
        if engine.is_eviction_due or abs(limit - current_limit) > free_count / 4:
            return ControlEvent.create_series_limit(limit)
        return None


def _create_probe_records(prefix: str) -> Records:
    """Return one reading for each of `_PROBE_SERIES_COUNT` series whose names have `prefix`."""
    count = _PROBE_SERIES_COUNT
    names = [f"{prefix}{index}" for index in range(count)]
    feature_names = [str(index) for index in range(MAX_FEATURES)]
    return Records(
        message_index=np.arange(count),
        series=names,
        time=np.zeros(count, np.int64),
        arrival=np.zeros(count, np.int64),
        value=np.ones(count),
        forecast=np.full(count, np.nan),
        horizon=np.ones(count, np.int64),
        features=SparseFeatures.from_columns(feature_names, np.ones((count, MAX_FEATURES))),
        cohort=[*names],
    )
