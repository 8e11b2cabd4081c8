"""Label sets in an engine: a calibrator per classifier series, and the sets that await a label."""

from collections import OrderedDict
from typing import Any, override

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...conformal.jit import Array, kernel
from ...conformal.label_sets.calibrator import SET_METHODS, LabelSet, SetCalibrator, SetContext
from ...conformal.rows import Rows, StateComponent, Stateful
from ...conformal.typed_records import StructArray
from ..schema.errors import CheckpointError
from ..schema.records import ClassificationRecord, Records
from ..schema.rejections import (
    ACCEPTED,
    BAD_FIELD,
    DUPLICATE,
    TOO_MANY_SERIES,
    UNMATCHED_LABEL,
    create_rejection,
)
from ..schema.results import ISSUED_SET_COLUMNS, SCORED_SET_COLUMNS, Rejection, Table
from ..schema.time import NO_TIME
from .admission import PROBATION_READING_COUNT
from .result_tables import TableBuilder
from .series_clock import SERIES_CLOCK_DTYPE, SeriesClock, advance_clock
from .settings import EngineSettings
from .supplied_forecasts import MAX_PENDING

MAX_CLASSIFIERS = 10_000
MAX_PENDING_BYTES = 64 << 20
"""Per series. Above this size, or above `MAX_PENDING` sets, the oldest pending set is dropped."""
_FORMAT_VERSION = b"\x01"
_MILLISECOND_NS = 10**6
_ISSUED_FIELDS = ("record_index", "time", "alpha", "status", "labels")
_SCORED_FIELDS = (*_ISSUED_FIELDS, "label", "covered", "adjustment", "coverage")
_ISSUED_ROW_DTYPE = np.dtype([(name, ISSUED_SET_COLUMNS[name]) for name in _ISSUED_FIELDS])
_SCORED_ROW_DTYPE = np.dtype([(name, SCORED_SET_COLUMNS[name]) for name in _SCORED_FIELDS])


class _RejectedRecordError(Exception):
    """Raised with a status code, and optionally a detail that replaces the default one."""


class _Classifier:
    """The calibrator and the pending label sets of one series."""

    def __init__(self, settings: EngineSettings) -> None:
        method = settings.method if settings.method in SET_METHODS else "auto"
        self.calibrator = SetCalibrator(method, settings.alpha, settings.score)
        self.pending_sets: OrderedDict[int, LabelSet] = OrderedDict()
        self.pending_bytes = 0
        self.labeled_times: OrderedDict[int, None] = OrderedDict()
        """The most recent times that received a label, to detect duplicates."""
        self.latest_time_ns = -_MILLISECOND_NS

    def infer_timestamp(self, record: ClassificationRecord, arrival_ns: int) -> int:
        """Return a time for an undated `record`. A label alone matches the oldest pending set."""
        if record.probabilities is None:
            return next(iter(self.pending_sets), NO_TIME)
        return max(arrival_ns, self.latest_time_ns + _MILLISECOND_NS)

    def predict_set(self, time: int, record: ClassificationRecord) -> LabelSet | None:
        """Issue the set for `time`, or return None if `record` labels one that is pending."""
        if time in self.labeled_times or (time in self.pending_sets and record.label is None):
            raise _RejectedRecordError(DUPLICATE)
        if time in self.pending_sets:
            return None
        if record.probabilities is None:
            raise _RejectedRecordError(UNMATCHED_LABEL)
        label_set = self.calibrator.predict_one(record.probabilities, record.embedding or None)
        self.latest_time_ns = max(time, self.latest_time_ns)
        self._add_pending_set(time, label_set)
        return label_set

    def learn_label(self, time: int, label: Any) -> LabelSet:
        """Update the calibrator with `label`, and remove and return the pending set for `time`."""
        self.calibrator.learn_one(self.pending_sets[time], label)
        self.labeled_times[time] = None
        if len(self.labeled_times) > MAX_PENDING:
            self.labeled_times.popitem(last=False)
        return self._pop_pending_set(time)

    def get_size_bytes(self) -> int:
        """Return the size of the arrays."""
        return self.calibrator.state.nbytes + self.calibrator.keys.nbytes + self.pending_bytes

    def serialize_state(self) -> list[Any]:
        """Return the state as MessagePack types. Checkpoints store the items by position."""
        pending_sets = [
            (time, label_set.calibrated, *map(_pack_array, label_set.context))
            for time, label_set in self.pending_sets.items()
        ]
        return [
            *self.calibrator.export_state(),
            pending_sets,
            list(self.labeled_times),
            self.latest_time_ns,
        ]

    def restore_state(self, stored: list[Any]) -> _Classifier:
        """Load the output of `serialize_state` into a new classifier, and return `self`."""
        calibrator = self.calibrator
        *calibrator_state, pending_sets, labeled_times, latest_ns = stored
        calibrator.import_state(calibrator_state)
        self.labeled_times = OrderedDict.fromkeys(labeled_times)
        self.latest_time_ns = latest_ns
        for time, calibrated, *arrays in pending_sets:
            context = SetContext(*map(_unpack_array, arrays))
            labels = [
                calibrator.get_labels(context, depth, compiled=False)
                for depth in range(len(calibrated))
            ]
            self._add_pending_set(time, LabelSet(labels, calibrated, context))
        return self

    def _add_pending_set(self, time: int, label_set: LabelSet) -> None:
        self.pending_sets[time] = label_set
        self.pending_bytes += label_set.context.classes.nbytes
        while len(self.pending_sets) > MAX_PENDING or self.pending_bytes > MAX_PENDING_BYTES:
            self._pop_pending_set(next(iter(self.pending_sets)))

    def _pop_pending_set(self, time: int) -> LabelSet:
        label_set = self.pending_sets.pop(time)
        self.pending_bytes -= label_set.context.classes.nbytes
        return label_set


class _ClassifierMap(StateComponent, dict[int, _Classifier]):
    """The classifiers by slot."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.has_rejected_series = False
        """Since the last eviction. It only triggers a journaled event, so it is not stored."""

    @property
    def array(self) -> NDArray[Any]:
        states = {slot: classifier.serialize_state() for slot, classifier in self.items()}
        return np.frombuffer(_FORMAT_VERSION + msgspec.msgpack.encode(states), np.uint8)

    def load(self, array: NDArray[Any]) -> None:
        if (version := array[:1].tobytes()) != _FORMAT_VERSION:
            raise CheckpointError(
                f"label-set state has format version {version!r}, expected {_FORMAT_VERSION!r}"
            )
        self.clear()
        for slot, stored in msgspec.msgpack.decode(array[1:].data).items():
            self[slot] = _Classifier(self._settings).restore_state(stored)

    def get_or_create(self, slot: int) -> _Classifier:
        """Return the classifier of `slot`, or a new one that is not yet in the map."""
        if slot not in self and len(self) >= MAX_CLASSIFIERS:
            self.has_rejected_series = True
            detail = f"the limit is {MAX_CLASSIFIERS:,} classifiers"
            raise _RejectedRecordError(TOO_MANY_SERIES, detail)
        return self.get(slot) or _Classifier(self._settings)


class LabelSetProcessor(Stateful):
    """Issues and scores the label sets of every classifier series in an engine."""

    def __init__(self, settings: EngineSettings) -> None:
        self.alphas = settings.alpha
        self.by_slot = _ClassifierMap(settings)
        self.clocks = Rows(SERIES_CLOCK_DTYPE)
        """Used only to estimate each sampling interval: label sets may arrive in any order."""

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"by_slot": self.by_slot, "clocks": self.clocks}

    def process_records(
        self,
        records: Records,
        slots: NDArray[np.int32],
        status_codes: NDArray[np.uint8],
        tables: TableBuilder,
    ) -> tuple[Table, Table, list[Rejection]]:
        """Process the accepted entries of `records.classifications`.

        Parameters
        ----------
        records : Records
            The batch.
        slots, status_codes : ndarray
            The slot and the status code of each record.
        tables : TableBuilder
            The table builder of the batch.

        Returns
        -------
        tuple
            `Results.label_sets`, `Results.scored_label_sets`, and further rejections.
        """
        issued_rows, scored_rows, rejections = [], [], []
        columns = slots, records.time, records.arrival, status_codes
        record_fields = list(zip(*(column.tolist() for column in columns), strict=True))
        for index, record in (records.classifications or {}).items():
            slot, time, arrival_ns, status_code = record_fields[index]
            if status_code != ACCEPTED:
                continue
            try:
                if isinstance(record, str):
                    raise _RejectedRecordError(BAD_FIELD, record)
                classifier = self.by_slot.get_or_create(slot)
                if time == NO_TIME:
                    time = classifier.infer_timestamp(record, arrival_ns)
                if label_set := classifier.predict_set(time, record):
                    self.by_slot[slot] = classifier
                    issued_rows += self._build_rows(index, time, label_set)
                if (label := record.label) is not None:
                    rows = self._build_rows(index, time, classifier.learn_label(time, label))
                    for row, level in zip(rows, classifier.calibrator.levels.tolist(), strict=True):
                        adjustment, coverage = level[1:3]
                        scored_rows.append((*row, label, label in row[-1], adjustment, coverage))
            except _RejectedRecordError as error:
                rejections.append(create_rejection(records.message_index[index], *error.args))
            except ValueError as error:  # The calibrator validates probabilities and embeddings.
                message_index = records.message_index[index]
                rejections.append(create_rejection(message_index, BAD_FIELD, str(error)))
        issued = tables.build_label_sets(
            np.array(issued_rows, _ISSUED_ROW_DTYPE), ISSUED_SET_COLUMNS
        )
        scored = tables.build_label_sets(
            np.array(scored_rows, _SCORED_ROW_DTYPE), SCORED_SET_COLUMNS
        )
        clocks = self.clocks.reach(int(issued["slot"].max(initial=-1)) + 1)
        _advance_clocks(clocks, issued["slot"], issued["time"].view(np.int64))
        return issued, scored, rejections

    def merge_clocks(self, clocks: NDArray[Any]) -> NDArray[Any]:
        """Return the planner's `clocks`, with the classifier's clock where a slot has no value."""
        if not self.by_slot:
            return clocks
        return np.where(clocks["count"], clocks, self.clocks.reach(len(clocks))[: len(clocks)])

    def select_evictions(
        self, clocks: NDArray[Any], idle_ns: NDArray[np.int64]
    ) -> NDArray[np.intp]:
        """At `MAX_CLASSIFIERS`, return the slots of the idler half of the probationary classifiers.

        `clocks` is the output of `merge_clocks`, and `idle_ns` has the idle time of each slot.
        """
        self.by_slot.has_rejected_series = False
        if len(self.by_slot) < MAX_CLASSIFIERS:
            return np.empty(0, np.intp)
        slots = np.sort(np.fromiter(self.by_slot, np.intp))
        slots = slots[clocks["count"][slots] < PROBATION_READING_COUNT]
        return slots[np.argsort(-idle_ns[slots], kind="stable")][: len(slots) // 2]

    def get_size_bytes(self) -> int:
        """Return the size of the classifiers' arrays."""
        return sum(classifier.get_size_bytes() for classifier in self.by_slot.values())

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete the classifiers of `slots`."""
        self.clocks.clear(slots)
        for slot in slots.tolist():
            self.by_slot.pop(slot, None)

    def _build_rows(self, record_index: int, time: int, label_set: LabelSet) -> list[Any]:
        """Return a tuple of `_ISSUED_FIELDS` per alpha."""
        levels = zip(self.alphas, label_set.calibrated, label_set.labels, strict=True)
        return [
            (record_index, time, alpha, "calibrated" if is_calibrated else "warming", labels)
            for alpha, is_calibrated, labels in levels
        ]


def _pack_array(array: NDArray[np.float32]) -> tuple[Any, bytes]:
    return array.shape, array.tobytes()


def _unpack_array(packed: Any) -> NDArray[np.float32]:
    shape, data = packed
    return np.frombuffer(bytearray(data), np.float32).reshape(shape)


@kernel
def _advance_clocks(clocks: StructArray[SeriesClock], slots: Array, times: Array) -> None:
    for i in range(len(slots)):
        advance_clock(clocks[slots[i]], times[i])
