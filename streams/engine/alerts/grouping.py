"""Decides whether a series' alert is published, or suppressed by one alert for its cohort.

When the first series of a cohort-wide fault fires, most of the others are already pending. They
are counted at that moment, so the cohort's alert replaces even the first series' alert. Only
series that became pending at a similar time count, so unrelated alerts never form a group.
Members on other partitions are counted too, if those partitions have few of them.
"""

from typing import Annotated, Any, override

import numpy as np
import orjson
from numpy.typing import NDArray

from ....conformal.jit import Array
from ....conformal.rows import Rows, StateComponent, Stateful
from ....conformal.typed_records import Struct, create_dtype
from ...schema.alerts import ALERT_KINDS, Alert
from ..series_registry import SeriesRegistry
from .messages import (
    DEFAULT_COHORT_NAME,
    create_firing_alert,
    create_resolved_alert,
    describe_cohort_alert,
)

MIN_GROUP_SIZE = 5
"""Tuned. Fewer affected series always alert individually."""
SUFFICIENT_FRACTION = 0.2
"""Tuned. This fraction of a cohort is always enough for a group."""
MIN_EXCESS_FRACTION = 0.02
"""Tuned. Otherwise the affected count must exceed the baseline count by this fraction."""
BASELINE_WINDOW_COUNT = 5
"""Tuned. The baseline counts series that became pending between 1 and this many windows ago."""
SUPPRESSION_WINDOW_COUNT = 4
"""Tuned. An alert within this many windows of its cohort's alert belongs to the same fault."""
REMNANT_FRACTION = 0.25
"""Tuned. A group that stays at or below this fraction of its peak size is dissolved."""
MAX_SHARED_MEMBERS = 50
"""Tuned. A partition with at most this many members of a cohort shares them with the others."""
EXAMPLE_COUNT = 3


class GroupMember(Struct):
    """A series, as the grouping sees it."""

    pending_times: Annotated[Array, "i8", len(ALERT_KINDS)]  # by kind: when last pending, or 0
    cohort: int  # the cohort index + 1, or 0 if the series is not counted


GROUP_MEMBER_DTYPE = create_dtype(GroupMember)


class JsonStateDict(StateComponent, dict[str, Any]):
    """A dict of JSON values, stored as JSON."""

    @property
    @override
    def array(self) -> NDArray[Any]:
        return np.frombuffer(orjson.dumps(self), np.uint8)

    @override
    def load(self, array: NDArray[Any]) -> None:
        self.clear()
        self.update(orjson.loads(array.tobytes()))


class AlertGrouper(Stateful):
    """The firing alerts of one engine. The methods that change them return the alerts to publish.

    Attributes
    ----------
    members, remote_members : Rows of GroupMember
        The local series by slot, and the series that other partitions share.
    series_alerts : dict
        By "SLOT KIND": the published alert.
    suppressed_alerts : dict
        By "SLOT KIND": its group's key (None if that has resolved), and the unpublished alert.
    cohort_alerts : dict
        By "COHORT KIND": the group's `alert`, `size`, `peak` size, `time`, `timeout_ns`, and
        `unchanged_ns` since its size last changed.
    resolved_ranges : dict
        By "COHORT KIND": the start and end time of the last group that resolved.
    """

    def __init__(self) -> None:
        self.members = Rows(GROUP_MEMBER_DTYPE)
        self.remote_members = Rows(GROUP_MEMBER_DTYPE)
        self.series_alerts = JsonStateDict()
        self.suppressed_alerts = JsonStateDict()
        self.cohort_alerts = JsonStateDict()
        self.resolved_ranges = JsonStateDict()

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            "members": self.members,
            "remote_members": self.remote_members,
            "series_alerts": self.series_alerts,
            "suppressed_alerts": self.suppressed_alerts,
            "cohort_alerts": self.cohort_alerts,
            "resolved_ranges": self.resolved_ranges,
        }

    def get_firing_alerts(self) -> list[Alert]:
        """Return the published alerts that have not resolved."""
        return [*self.get_cohort_alerts(), *self.series_alerts.values()]

    def get_cohort_alerts(self) -> list[Alert]:
        """Return the firing alerts of whole cohorts."""
        return [group["alert"] for group in self.cohort_alerts.values()]

    def get_local_entries(self) -> NDArray[Any]:
        """Return the members to share with other partitions."""
        cohorts = self.members.array["cohort"]
        cohort_sizes = np.bincount(cohorts)[cohorts]
        return self.members.array[(cohorts > 0) & (cohort_sizes <= MAX_SHARED_MEMBERS)]

    def replace_remote_entries(self, entries: NDArray[Any]) -> None:
        """Replace the members that other partitions share."""
        self.remote_members.load(entries)

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Stop counting the series in `slots`."""
        self.members.clear(slots)

    def reset_cohorts(self, cohorts: NDArray[np.integer]) -> None:
        """Delete the remote members and the resolved groups of `cohorts`."""
        members = self.remote_members.array
        self.remote_members.load(members[~np.isin(members["cohort"], cohorts + 1)])
        for cohort in cohorts.tolist():
            for kind in range(len(ALERT_KINDS)):
                self.resolved_ranges.pop(f"{cohort} {kind}", None)

    def mark_pending(self, slot: int, kind: int, time: int) -> None:
        """Record that the series in `slot` showed evidence of a fault of `kind` at `time`."""
        self.members.array["pending_times"][slot, kind] = time

    def fire_alert(
        self,
        slot: int,
        kind: int,
        time: int,
        window_ns: float,
        evidence: Alert,
        registry: SeriesRegistry,
    ) -> list[Alert]:
        """Fire an alert for a series. Return it, or a new cohort alert, or nothing.

        Parameters
        ----------
        slot, kind, time : int
            The series, an index into `ALERT_KINDS`, and nanoseconds since 1970.
        window_ns : float
            The maximum time between two series' detections of the same fault.
        evidence : Alert
            The message and the evidence fields.
        registry : SeriesRegistry
            Supplies the names of series and cohorts.
        """
        self.mark_pending(slot, kind, time)
        cohort = int(self.members.array["cohort"][slot]) - 1
        cohort_name = registry.cohort_names[cohort] or DEFAULT_COHORT_NAME
        member_key = f"{slot} {kind}"
        group_key = f"{cohort} {kind}"
        alert = {"series": registry.series_names[slot]}
        alert |= create_firing_alert(kind, time, member_of=cohort_name) | evidence
        start, end = self.resolved_ranges.get(group_key, (np.inf, -np.inf))
        if start - window_ns <= time < end:  # It lags its group, as in a file sorted by series.
            self.suppressed_alerts[member_key] = [None, alert]
            return []
        group = self.cohort_alerts.get(group_key)
        published = []
        if not group or abs(time - group["time"]) > SUPPRESSION_WINDOW_COUNT * window_ns:
            affected, member_count = self._find_affected_series(cohort, kind, time, window_ns)
            if not len(affected):
                self.series_alerts[member_key] = alert
                return [alert]
            if not group:
                local_slots = affected[affected < len(self.members.array)]
                examples = registry.series_names[local_slots[:EXAMPLE_COUNT]].tolist()
                fields = describe_cohort_alert(
                    cohort_name, kind, len(affected), member_count, examples
                )
                published = [{"cohort": cohort_name} | create_firing_alert(kind, time, **fields)]
                group = {"alert": published[0], "size": 0, "peak": 0}
                self.cohort_alerts[group_key] = group
            group |= {"time": time, "timeout_ns": SUPPRESSION_WINDOW_COUNT * window_ns}
        group["size"] += 1
        group |= {"peak": max(group["peak"], group["size"]), "unchanged_ns": 0}
        self.suppressed_alerts[member_key] = [group_key, alert]
        return published

    def resolve_alert(self, slot: int, kind: int, time: int, expired: bool = False) -> list[Alert]:
        """Resolve a series' alert, if any, and its cohort's alert if it was the last member."""
        member_key = f"{slot} {kind}"
        if alert := self.series_alerts.pop(member_key, None):
            return [create_resolved_alert(alert, time, expired)]
        group_key, _ = self.suppressed_alerts.pop(member_key, (None, None))
        if not group_key:
            return []
        group = self.cohort_alerts[group_key]
        group |= {"size": group["size"] - 1, "unchanged_ns": 0}
        if group["size"]:
            return []
        del self.cohort_alerts[group_key]
        end = min(time, group["time"] + group["timeout_ns"])
        self.resolved_ranges[group_key] = (group["time"], end)
        return [create_resolved_alert(group["alert"], time, expired)]

    def process_tick(self, now_ns: int, elapsed_ns: int) -> list[Alert]:
        """Dissolve each group that has stayed small past its timeout, and publish its members."""
        published = []
        for group_key, group in list(self.cohort_alerts.items()):
            group["unchanged_ns"] += elapsed_ns
            is_remnant = group["size"] <= group["peak"] * REMNANT_FRACTION
            if is_remnant and group["unchanged_ns"] > group["timeout_ns"]:
                del self.cohort_alerts[group_key]
                published.append(create_resolved_alert(group["alert"], now_ns))
        for member_key, (group_key, alert) in list(self.suppressed_alerts.items()):
            if group_key not in self.cohort_alerts:
                del self.suppressed_alerts[member_key]
                self.series_alerts[member_key] = alert
                published.append(alert)
        return published

    def _find_affected_series(
        self, cohort: int, kind: int, time: int, window_ns: float
    ) -> tuple[NDArray[np.intp], int]:
        """Return the members that became pending within `window_ns` of `time`, and the cohort size.

        The first is empty if they are too few for a group. It holds slots, followed by indices of
        remote members, which are offset by the number of slots.
        """
        local, remote = self.members.array, self.remote_members.array
        indices = np.flatnonzero(np.r_[local["cohort"], remote["cohort"]] == cohort + 1)
        times = np.r_[local["pending_times"][:, kind], remote["pending_times"][:, kind]][indices]
        ages = np.where(times, float(time) - times, np.inf) / window_ns
        affected = indices[abs(ages) <= 1]
        baseline_count = np.count_nonzero((ages > 1) & (ages <= BASELINE_WINDOW_COUNT))
        member_count = len(indices)
        min_count = min(
            SUFFICIENT_FRACTION * member_count, MIN_EXCESS_FRACTION * member_count + baseline_count
        )
        is_group = len(affected) >= max(MIN_GROUP_SIZE, min_count)
        return affected if is_group else affected[:0], member_count
