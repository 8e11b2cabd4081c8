"""Control events: inputs other than records that change an engine, and so are journaled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from .errors import CheckpointError


@dataclass(frozen=True)
class Tick:
    """The wall-clock time, in nanoseconds since 1970, at a moment with no input backlog."""

    now_ns: int


@dataclass(frozen=True)
class ModelUpdate:
    """The contents of a new model file for the interval method."""

    weights: bytes


@dataclass(frozen=True)
class RemoteCohorts:
    """The merged `CohortSummary` of the other partitions, encoded."""

    summary: bytes


@dataclass(frozen=True)
class SeriesReassigned:
    """Series that belong to other partitions."""

    series: list[str]


@dataclass(frozen=True)
class SeriesLimit:
    """The number of series that fit in the partition's share of the memory budget."""

    series_count: int


@dataclass(frozen=True)
class Flush:
    """The input has ended, so no held reading is to wait for an earlier one."""


type DecodedEvent = Flush | Tick | ModelUpdate | RemoteCohorts | SeriesReassigned | SeriesLimit


class ControlEvent(NamedTuple):
    """A `DecodedEvent` as the journal stores it. The tags and payload formats must not change."""

    kind: str
    payload: bytes

    @classmethod
    def create_tick(cls, now_ns: int) -> ControlEvent:
        """Return an encoded `Tick`."""
        return cls("tick", str(now_ns).encode())

    @classmethod
    def create_series_limit(cls, series_count: int) -> ControlEvent:
        """Return an encoded `SeriesLimit`."""
        return cls("series_limit", str(series_count).encode())

    @classmethod
    def create_flush(cls) -> ControlEvent:
        """Return an encoded `Flush`."""
        return cls("flush", b"")

    def decode(self) -> DecodedEvent:
        """Return the typed event.

        Raises
        ------
        CheckpointError
            If `kind` is unknown, as in a journal that a later version wrote.
        """
        match self.kind:
            case "tick":
                return Tick(int(self.payload))
            case "flush":
                return Flush()
            case "model":
                return ModelUpdate(self.payload)
            case "cohorts":
                return RemoteCohorts(self.payload)
            case "leaving":
                return SeriesReassigned(msgspec.json.decode(self.payload, type=list[str]))
            case "series_limit":
                return SeriesLimit(int(self.payload))
            case _:
                raise CheckpointError(
                    f"journal event kind {self.kind!r} is unknown: "
                    "run the Driftband version that wrote it"
                )


def create_reassignment_event(series: Sequence[str]) -> ControlEvent:
    """Return an encoded `SeriesReassigned`."""
    return ControlEvent("leaving", msgspec.json.encode(series))
