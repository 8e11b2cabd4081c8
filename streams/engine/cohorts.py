"""Ranks series within their cohorts, and exchanges cohort summaries between partitions.

There is a quantile tree per cohort and horizon. A summary identifies cohorts by name, because their
indices differ between engines. Remote summaries arrive as a journaled event, so replay is exact.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, override

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import Method
from ...conformal.intervals.cohort import CohortMethod
from ...conformal.numerics.quantile_tree import (
    TREE_ENTRY_DTYPE,
    QuantileTree,
    RankTree,
    downsample_entries,
)
from ...conformal.rows import StateComponent, Stateful, prefix_keys
from ..schema.errors import CheckpointError
from ..schema.events import ControlEvent
from ..schema.results import Table
from .alerts.grouping import GROUP_MEMBER_DTYPE, AlertGrouper
from .name_index import NameIndex

# Derived: together these limits keep a summary below the 1 MB of a default Kafka message.
MAX_ENTRIES = 16_000
"""Per `QuantileTree` in a summary. Above it, the largest trees are downsampled further."""
MAX_ENTRIES_PER_TREE = 512
MAX_NAME_BYTES = 300_000
MAX_MEMBERS = 1500
_STRING_HEADER_BYTES = 5
_FORMAT_VERSION = b"\x01"


class CohortSummary(NamedTuple):
    """What one partition shares. Tree `i` belongs to `cohorts[i // horizon]`."""

    cohorts: list[str]
    tree_entries: list[bytes]
    """An array of `TreeEntry` per `QuantileTree`."""
    members: bytes
    """An array of `GroupMember`, for grouping alerts."""

    def to_bytes(self) -> bytes:
        """Encode as a version byte followed by MessagePack."""
        return _FORMAT_VERSION + msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, payload: bytes) -> CohortSummary:
        """Decode the output of `to_bytes`. Raises `CheckpointError` for another format version."""
        if payload[:1] != _FORMAT_VERSION:
            raise CheckpointError(
                f"cohort summary has format version {payload[:1]!r}, expected {_FORMAT_VERSION!r}"
            )
        return msgspec.msgpack.decode(payload[1:], type=cls)


class CohortTracker(Stateful):
    """The cohort ranks of one engine, and its side of the exchange of summaries.

    Parameters
    ----------
    cohort_names : NameIndex
        The engine's cohorts.
    method : Method
        The trees of a `CohortMethod` are exchanged too.
    groups : AlertGrouper
        Its members are exchanged too.
    horizon : int
        The number of trees per cohort.
    """

    def __init__(
        self, cohort_names: NameIndex, method: Method, groups: AlertGrouper, horizon: int
    ) -> None:
        self.horizon = horizon
        self.ranking = RankTree()
        method_trees = [method.scores, method.ranking] if isinstance(method, CohortMethod) else []
        self._cohort_names = cohort_names
        self._method = method
        self._shared_components: list[QuantileTree | AlertGrouper] = [
            self.ranking,
            *method_trees,
            groups,
        ]

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return prefix_keys("ranking", self.ranking)

    def flatten_indices(self, indices: NDArray[Any], horizons: NDArray[Any]) -> NDArray[np.int32]:
        """Return one index per pair of a cohort index or slot, and a horizon that starts at 1."""
        return (indices * self.horizon + horizons - 1).astype(np.int32)

    def compute_ranks(self, scored: Table, alpha_count: int) -> NDArray[np.float64]:
        """Update the trees, and rank each row's `decayed_residual` in its cohort and horizon."""
        rows = np.flatnonzero(scored["has_interval"][::alpha_count]) * alpha_count
        horizons = scored["horizon"][rows]
        ranks = np.full(len(scored["has_interval"]) // alpha_count, np.nan)
        ranks[rows // alpha_count] = self.ranking.rank_many(
            self.flatten_indices(scored["slot"][rows], horizons),
            self.flatten_indices(scored["cohort_index"][rows], horizons),
            scored["decayed_residual"][rows],
        )
        return ranks.round(4).repeat(alpha_count)

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Remove the series in `slots` from the ranking."""
        self.ranking.remove_members(
            self.flatten_indices(slots[:, None], np.arange(1, self.horizon + 1)).ravel()
        )

    def reset_cohorts(self, cohorts: NDArray[np.integer]) -> None:
        """Delete the state of the empty `cohorts`, so that their indices can be reused."""
        tree_indices = self.flatten_indices(cohorts[:, None], np.arange(1, self.horizon + 1))
        self._method.reset_cohorts(tree_indices.ravel())
        if not len(cohorts):
            return
        for component in self._shared_components:
            if isinstance(component, AlertGrouper):
                component.reset_cohorts(cohorts)
            else:
                entries = component.remote_entries.array
                is_removed = np.isin(entries["tree_index"], tree_indices)
                component.replace_remote_entries(entries[~is_removed])

    def encode_summary(self) -> bytes:
        """Return the encoded `CohortSummary` of the local series."""
        return self._encode_entries(
            [component.get_local_entries() for component in self._shared_components]
        )

    def create_merge_event(self, summaries: Iterable[bytes]) -> ControlEvent:
        """Merge other engines' `summaries` into one event, keeping only the local cohorts."""
        by_component = zip(*map(self._decode_entries, summaries), strict=True)
        merged = [np.concatenate(arrays) for arrays in by_component]
        return ControlEvent("cohorts", self._encode_entries(merged))

    def merge_summary(self, payload: bytes) -> None:
        """Replace all remote entries with those of the encoded summary `payload`."""
        arrays = self._decode_entries(payload)
        for component, entries in zip(self._shared_components, arrays, strict=True):
            component.replace_remote_entries(entries)

    def _encode_entries(self, arrays: list[NDArray[Any]]) -> bytes:
        """Encode an array per shared component. Above the limits, the last cohorts are omitted."""
        *tree_entries, members = arrays
        names = [name or "" for name in self._cohort_names[: self._cohort_names.size]]
        sizes = np.cumsum([len(name.encode()) + _STRING_HEADER_BYTES for name in names])
        cohort_count = min(int((sizes <= MAX_NAME_BYTES).sum()), MAX_ENTRIES // self.horizon)
        packed_entries = [
            _pack_entries(entries[entries["tree_index"] < cohort_count * self.horizon])
            for entries in tree_entries
        ]
        members = members[members["cohort"] <= cohort_count]
        members = members[np.argsort(members["cohort"], kind="stable")[:MAX_MEMBERS]]
        summary = CohortSummary(names[:cohort_count], packed_entries, members.tobytes())
        return summary.to_bytes()

    def _decode_entries(self, payload: bytes) -> list[NDArray[Any]]:
        """Return an array per shared component, with local indices and only local cohorts."""
        summary = CohortSummary.from_bytes(payload)
        local_indices = self._cohort_names.find_indices(summary.cohorts)
        arrays = []
        for packed_entries in summary.tree_entries:
            entries = np.frombuffer(packed_entries, TREE_ENTRY_DTYPE).copy()
            cohorts, steps = np.divmod(entries["tree_index"], self.horizon)
            entries["tree_index"] = self.flatten_indices(local_indices[cohorts], steps + 1)
            arrays.append(entries[entries["tree_index"] >= 0])
        members = np.frombuffer(summary.members, GROUP_MEMBER_DTYPE).copy()
        members["cohort"] = local_indices[members["cohort"] - 1] + 1
        return [*arrays, members[members["cohort"] > 0]]


def _pack_entries(entries: NDArray[Any]) -> bytes:
    """Downsample `entries` to at most `MAX_ENTRIES`, with an equal limit for each tree."""
    tree_sizes = np.bincount(entries["tree_index"])
    limit = MAX_ENTRIES_PER_TREE
    while np.minimum(tree_sizes, limit).sum() > MAX_ENTRIES:
        limit //= 2
    return downsample_entries(entries, limit).tobytes()
