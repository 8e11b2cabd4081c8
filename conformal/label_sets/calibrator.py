"""The library API that converts a classifier's probabilities into sets of labels."""

import inspect
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..limits import MAX_MAGNITUDE, validate_alphas
from .kernels import (
    SPLIT_METHOD,
    SetMethodConfig,
    are_all_within,
    find_set_members,
    hash_embeddings,
    predict_set,
    process_sets,
    update_set_state,
)
from .state import (
    DEPTH_COLUMN,
    EXAMPLE_CAPACITY,
    FIRST_STACKING_COLUMN,
    KEY_BLOCK_SIZE,
    MAX_KEY_SIZE,
    PROBABILITY_COLUMN,
    SCORE_CAPACITY,
    SET_CALIBRATOR_DTYPE,
    SET_LEVEL_DTYPE,
    STACKING_FEATURE_COUNT,
)

SET_METHODS = ("auto", "split", "ncp")
SET_SCORES = ("lac", "aps", "raps")
MAX_CLASSES = 4096
MAX_CLASS_TEXT = 100_000
MAX_EMBEDDING = 4096
MAX_PROBABILITY = 1.0001
"""Allows for rounding in the classifier's output."""
_MAX_CHUNK_ELEMENTS = 50_000
_EMPTY_KEY = np.empty(0, np.float32)


class SetContext(NamedTuple):
    """What an update needs from a prediction; see `kernels.py`. A batch adds a leading axis."""

    classes: NDArray[np.float32]
    key: NDArray[np.float32]
    terms: NDArray[np.float32]


class SetCalibratorSnapshot(NamedTuple):
    """The learned state of a `SetCalibrator`, in types that MessagePack can encode."""

    classes: list[Any]
    dimensions: int
    state_bytes: bytes
    level_bytes: bytes
    keys: tuple[Sequence[int], bytes]
    """The shape and the bytes of the stored keys."""


@dataclass(slots=True)
class LabelSet:
    """A set of labels, likeliest first. With several alphas, each field has an item per alpha."""

    labels: Any
    calibrated: Any
    """False while there are too few scores; the set then holds every known class."""
    context: SetContext = field(repr=False, compare=False)


@dataclass(frozen=True)
class LabelSets:
    """A batch of sets: `members[row, class]` and `calibrated[row]`. Alphas add a last axis."""

    members: NDArray[np.bool_]
    calibrated: NDArray[np.bool_]
    contexts: SetContext | None = field(repr=False, compare=False)


class SetCalibrator:
    """Sets that hold a classifier's true label with probability 1 - alpha or more.

    A set always holds the likeliest class, so a classifier that is right more often than
    1 - alpha gets sets of one label, and coverage equal to its accuracy.

    Parameters
    ----------
    method : str
        `split` calibrates on the last 2,048 scores, and is valid for exchangeable records. `ncp`
        (Ghosh et al., 2023) ranks a score among its neighbors' first. `auto` first improves the
        probabilities with the labels of neighbors and of the latest records. Those two adjust
        their level by feedback; docs/labels.md has the guarantees.
    alpha : float or sequence of float
        The target miss rate, or several for nested sets.
    score : str
        `lac` gives the smallest sets; `aps` and `raps` spread coverage more evenly over inputs.

    Examples
    --------
    >>> calibrator = SetCalibrator("split", alpha=0.1)
    >>> for label in ["cat"] * 7 + ["dog"] * 2:
    ...     issued = calibrator.predict_one({"cat": 0.7, "dog": 0.2, "fox": 0.1})
    ...     calibrator.learn_one(issued, label)
    >>> calibrator.predict_one({"cat": 0.3, "dog": 0.1, "fox": 0.6})
    LabelSet(labels=['fox', 'cat'], calibrated=True)
    """

    def __init__(
        self, method: str = "auto", alpha: float | Sequence[float] = 0.1, score: str = "lac"
    ) -> None:
        if method not in SET_METHODS:
            raise ValueError(f"method must be one of {', '.join(SET_METHODS)}, not {method!r}")
        if score not in SET_SCORES:
            raise ValueError(f"score must be one of {', '.join(SET_SCORES)}, not {score!r}")
        alphas = validate_alphas(np.atleast_1d(alpha))
        if alphas[0] * SCORE_CAPACITY < 1:
            raise ValueError(f"label sets need an alpha of 1/{SCORE_CAPACITY} or more")
        self.classes: list[Any] = []
        """In order of first occurrence, which is the column order of the `_many` methods."""
        self.dimensions = 0
        """The length of an embedding, or 0 before the first one."""
        self.state = np.zeros(1, SET_CALIBRATOR_DTYPE)
        self.levels = np.zeros(len(alphas), SET_LEVEL_DTYPE)
        self.levels["alpha"] = alphas
        self.keys = np.zeros((0, 0, KEY_BLOCK_SIZE), np.float32)
        self._config = SetMethodConfig(SET_METHODS.index(method), SET_SCORES.index(score))
        self._column_count = FIRST_STACKING_COLUMN + STACKING_FEATURE_COUNT * (method == "auto")
        self._alpha_indices = np.searchsorted(alphas, alpha).tolist()  # An int for a scalar alpha.
        self._class_indices: dict[Hashable, int] = {}

    def predict_one(
        self, probabilities: Mapping[Any, float], embedding: ArrayLike | None = None
    ) -> LabelSet:
        """Return the set for one record.

        Parameters
        ----------
        probabilities : mapping
            The probability of each class. A known class that is omitted has probability zero.
        embedding : array_like, optional
            A vector in which similar inputs are close. Its length must not change.
        """
        values = np.fromiter(probabilities.values(), np.float64, len(probabilities))
        _validate_probabilities(values)
        embeddings = None if embedding is None else self._validate_embeddings([embedding], 1)
        classes = list(probabilities)
        class_indices = slice(None) if classes == self.classes else self.enrol(classes)
        key = _EMPTY_KEY if embeddings is None else self._compute_keys(embeddings)[0]
        class_table = np.zeros((len(self.classes), self._column_count), np.float32)
        class_table[class_indices, PROBABILITY_COLUMN] = values
        context = SetContext(class_table, key, np.empty(len(self.levels) + 1, np.float32))
        warming_count = predict_set(*self._config, self.state, self.levels, self.keys, *context)
        if isinstance(self._alpha_indices, int):
            return LabelSet(self.get_labels(context, 0), not warming_count, context)
        labels = [self.get_labels(context, index) for index in self._alpha_indices]
        return LabelSet(labels, [index >= warming_count for index in self._alpha_indices], context)

    def learn_one(self, issued: LabelSet, label: Hashable) -> None:
        """Score `label` against the set that was `issued` for it, after any delay."""
        context = issued.context
        self._validate_context(context)
        index = self._class_indices.get(label)
        if index is None:
            index = self.enrol([label])[0]
        self._reserve_keys(1)
        update_set_state(*self._config, self.state, self.levels, self.keys, *context, index)

    def predict_many(
        self, probabilities: ArrayLike, embeddings: ArrayLike | None = None
    ) -> LabelSets:
        """Return the sets for `probabilities[row, class]` and optional `embeddings[row]`."""
        matrix, keys = self._prepare_batch(probabilities, embeddings)
        contexts = self._create_contexts(matrix, keys)
        warming_counts = self._process_sets(contexts, np.full(len(matrix), -1), should_predict=True)
        return self._create_sets(contexts.classes[..., DEPTH_COLUMN], warming_counts, contexts)

    def learn_many(self, issued: LabelSets, labels: ArrayLike) -> None:
        """Score `labels` against the `issued` sets. A label is a column index, or -1 if missing."""
        if issued.contexts is None:
            raise ValueError("these sets came from calibrate_many, which has learned already")
        self._validate_context(issued.contexts)
        class_indices = self._validate_labels(labels, len(issued.members))
        self._process_sets(issued.contexts, class_indices, should_predict=False)

    def calibrate_many(
        self, probabilities: ArrayLike, labels: ArrayLike, embeddings: ArrayLike | None = None
    ) -> LabelSets:
        """Predict and then learn each row in order, so that no set depends on its own label.

        Parameters
        ----------
        probabilities : array_like of shape (rows, classes)
            The classifier's output.
        labels : array_like of int
            The column index of each row's true class, or -1 if it is missing.
        embeddings : array_like of shape (rows, dimensions), optional
            As for `predict_one`.
        """
        matrix, keys = self._prepare_batch(probabilities, embeddings)
        class_indices = self._validate_labels(labels, len(matrix))
        depths = np.empty((len(matrix), len(self.classes)), np.uint8)
        warming_counts = np.empty(len(matrix), np.int64)
        chunk_size = _MAX_CHUNK_ELEMENTS // len(self.classes)
        for start in range(0, len(matrix), chunk_size):
            rows = slice(start, start + chunk_size)
            contexts = self._create_contexts(matrix[rows], keys[rows])
            warming_counts[rows] = self._process_sets(
                contexts, class_indices[rows], should_predict=True
            )
            depths[rows] = contexts.classes[..., DEPTH_COLUMN]
        return self._create_sets(depths, warming_counts, None)

    def enrol(self, classes: Iterable[Hashable]) -> list[int]:
        """Return the column index of each of `classes`, adding those that are new."""
        classes = list(classes)
        new_classes = {name: None for name in classes if name not in self._class_indices}
        names = [str(name) for name in (*self.classes, *new_classes)] if new_classes else []
        if len(names) > MAX_CLASSES or sum(map(len, names)) > MAX_CLASS_TEXT:
            raise ValueError(
                f"a classifier may have {MAX_CLASSES:,} classes, "
                f"whose names have {MAX_CLASS_TEXT:,} characters in all"
            )
        for name in new_classes:
            self._class_indices[name] = len(self.classes)
            self.classes.append(name)
        return [self._class_indices[name] for name in classes]

    def get_labels(self, context: SetContext, alpha_index: int, compiled: bool = True) -> list[Any]:
        """Return the labels in the set of `context`, likeliest first.

        Parameters
        ----------
        context : SetContext
            The context of one prediction.
        alpha_index : int
            The index of the alpha, in ascending order.
        compiled : bool
            False is slower, but never waits for a kernel to compile.
        """
        find_members = find_set_members if compiled else inspect.unwrap(find_set_members)
        return [self.classes[i] for i in find_members(context.classes, alpha_index).tolist()]

    def export_state(self) -> SetCalibratorSnapshot:
        """Return a copy of the learned state."""
        return SetCalibratorSnapshot(
            list(self.classes),
            self.dimensions,
            self.state.tobytes(),
            self.levels.tobytes(),
            (self.keys.shape, self.keys.tobytes()),
        )

    def import_state(self, snapshot: Sequence[Any]) -> None:
        """Replace the learned state with the fields of a `SetCalibratorSnapshot`.

        The snapshot must come from a calibrator with the same method, alphas and score.

        Raises
        ------
        ValueError
            If its arrays do not have this calibrator's sizes. The state is then unchanged.
        """
        classes, dimensions, state_bytes, level_bytes, (key_shape, key_bytes) = snapshot
        sizes = len(state_bytes), len(level_bytes)
        expected_sizes = self.state.nbytes, self.levels.nbytes
        if sizes != expected_sizes:
            raise ValueError(
                f"the snapshot's state and levels have {sizes} bytes, expected {expected_sizes}"
            )
        self.keys = np.frombuffer(bytearray(key_bytes), np.float32).reshape(key_shape)
        self.state = np.frombuffer(bytearray(state_bytes), SET_CALIBRATOR_DTYPE)
        self.levels = np.frombuffer(bytearray(level_bytes), SET_LEVEL_DTYPE)
        self.dimensions = dimensions
        self.classes = list(classes)
        self._class_indices = {name: index for index, name in enumerate(classes)}

    def _prepare_batch(
        self, probabilities: ArrayLike, embeddings: ArrayLike | None
    ) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """Validate a batch, enroll its new columns, and return its probabilities and keys."""
        matrix = np.ascontiguousarray(probabilities, np.float64)
        if matrix.ndim != 2 or not matrix.shape[1]:
            raise ValueError(f"probabilities must have a column per class, not {matrix.shape}")
        if len(matrix):
            _validate_probabilities(matrix.ravel())
        vectors = None if embeddings is None else self._validate_embeddings(embeddings, len(matrix))
        self.enrol(range(len(self.classes), matrix.shape[1]))
        if matrix.shape[1] > len(self.classes):
            raise ValueError("name the classes of the new columns with enrol()")
        if vectors is None:
            return matrix, np.empty((len(matrix), 0), np.float32)
        return matrix, self._compute_keys(vectors)

    def _validate_embeddings(self, embeddings: Any, row_count: int) -> NDArray[np.float64]:
        rows = np.ascontiguousarray(embeddings, np.float64)
        if rows.ndim != 2 or len(rows) != row_count or not 0 < rows.shape[1] <= MAX_EMBEDDING:
            raise ValueError(f"each record's embedding must be 1 to {MAX_EMBEDDING:,} numbers")
        if self.dimensions not in (0, rows.shape[1]):
            raise ValueError(
                f"this classifier's embeddings have {self.dimensions} numbers, not "
                f"{rows.shape[1]}; another model needs a calibration of its own"
            )
        if not are_all_within(rows.ravel(), -MAX_MAGNITUDE, MAX_MAGNITUDE):
            raise ValueError(f"an embedding must be finite and below {MAX_MAGNITUDE:g}")
        return rows

    def _compute_keys(self, embeddings: NDArray[np.float64]) -> NDArray[np.float32]:
        """Hash `embeddings` into keys. The first call fixes the key size, unless it is unused."""
        if not self.dimensions and self._config.method != SPLIT_METHOD:
            self.dimensions = embeddings.shape[1]
            key_size = min(self.dimensions, MAX_KEY_SIZE)
            self.keys = np.zeros((0, key_size, KEY_BLOCK_SIZE), np.float32)
        return hash_embeddings(embeddings, self.keys.shape[1])

    def _validate_labels(self, labels: ArrayLike, row_count: int) -> NDArray[np.int64]:
        indices = np.asarray(labels)
        class_count = len(self.classes)
        is_valid = indices.dtype.kind in "iu" and ((indices >= -1) & (indices < class_count)).all()
        if indices.shape != (row_count,) or (row_count and not is_valid):
            raise ValueError(
                f"labels must be {row_count} column numbers below {class_count}, or -1"
            )
        return indices.astype(np.int64)

    def _create_contexts(
        self, probabilities: NDArray[np.float64], keys: NDArray[np.float32]
    ) -> SetContext:
        row_count, class_count = probabilities.shape
        class_tables = np.zeros((row_count, len(self.classes), self._column_count), np.float32)
        class_tables[:, :class_count, PROBABILITY_COLUMN] = probabilities
        terms = np.empty((row_count, len(self.levels) + 1), np.float32)
        return SetContext(class_tables, keys, terms)

    def _validate_context(self, context: SetContext) -> None:
        """Check the shapes of `context`, because kernels do not check bounds."""
        class_count, column_count = context.classes.shape[-2:]
        if (
            class_count > len(self.classes)
            or column_count != self._column_count
            or context.key.shape[-1] not in (0, self.keys.shape[1])
            or context.terms.shape[-1] != len(self.levels) + 1
        ):
            raise ValueError("this set was issued by another calibrator")

    def _reserve_keys(self, new_key_count: int) -> None:
        block_count, key_size, _ = self.keys.shape
        if not key_size or block_count * KEY_BLOCK_SIZE == EXAMPLE_CAPACITY:
            return
        key_count = min(self.state["example_count"].item() + new_key_count, EXAMPLE_CAPACITY)
        missing_block_count = math.ceil(key_count / KEY_BLOCK_SIZE) - block_count
        if missing_block_count > 0:
            self.keys = np.pad(self.keys, ((0, missing_block_count), (0, 0), (0, 0)))

    def _process_sets(
        self, contexts: SetContext, labels: NDArray[np.int64], should_predict: bool
    ) -> NDArray[np.int64]:
        self._reserve_keys(int((labels >= 0).sum()))
        state_arrays = self.state, self.levels, self.keys
        return process_sets(self._config, state_arrays, *contexts, labels, should_predict)

    def _create_sets(
        self, depths: NDArray[Any], warming_counts: NDArray[Any], contexts: SetContext | None
    ) -> LabelSets:
        members = np.greater.outer(depths, self._alpha_indices)
        calibrated = np.less_equal.outer(warming_counts, self._alpha_indices)
        return LabelSets(members, calibrated, contexts)


def _validate_probabilities(probabilities: NDArray[np.float64]) -> None:
    if not (len(probabilities) and are_all_within(probabilities, 0.0, MAX_PROBABILITY)):
        raise ValueError("probabilities must be one or more numbers from 0 to 1")
