"""An engine's input: batches of decoded records."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

MAX_NAME_LENGTH = 512
"""The maximum number of characters in the name of a series or cohort."""
UNCERTAINTY_FIELDS = ("forecast_sd", "forecast_lower", "forecast_upper")
"""The columns of `Records.uncertainty`."""
_NUMERIC_COLUMNS = ("message_index", "time", "arrival", "value", "forecast", "horizon")
_ClassName = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]


class ClassificationRecord(msgspec.Struct, gc=False):
    """A classifier's output, its true label, or both."""

    probabilities: dict[_ClassName, float] | None = None
    embedding: list[float] | None = None
    label: _ClassName | int | bool | None = None


class SparseFeatures(NamedTuple):
    """Sparse rows: record i has `key[start[i]:start[i + 1]]`, with those `value`s."""

    start: NDArray[np.int64]
    key: NDArray[np.uint32]
    value: NDArray[np.float64]

    @classmethod
    def create_empty(cls, count: int) -> SparseFeatures:
        """Return `count` rows with no features."""
        return cls(np.zeros(count + 1, np.int64), np.empty(0, np.uint32), np.empty(0))

    @classmethod
    def from_objects(cls, rows: Sequence[Mapping[str, float | None] | None]) -> SparseFeatures:
        """Convert one mapping from feature name to value, or None, per record."""
        nonempty_rows = [row for row in rows if row]
        if not nonempty_rows:
            return cls.create_empty(len(rows))
        return cls(
            np.cumsum([0, *(len(row or ()) for row in rows)]),
            np.array([hash_feature_name(name) for row in nonempty_rows for name in row], np.uint32),
            np.array([value for row in nonempty_rows for value in row.values()], np.float64),
        )

    @classmethod
    def from_columns(cls, names: Sequence[str], matrix: NDArray[np.float64]) -> SparseFeatures:
        """Convert `matrix[record, name]`, which is NaN where a feature is missing."""
        keys = np.array([hash_feature_name(name) for name in names], np.uint32)
        start = np.arange(len(matrix) + 1) * len(names)
        return cls(start, np.tile(keys, len(matrix)), matrix.astype(np.float64).flatten())

    def select_rows(self, rows: NDArray[np.integer]) -> SparseFeatures:
        """Return the rows at the indices `rows`, in that order."""
        sizes = np.diff(self.start)[rows]
        start = np.append(0, sizes.cumsum())
        entries = (self.start[rows] - start[:-1]).repeat(sizes) + np.arange(start[-1])
        return SparseFeatures(start, self.key[entries], self.value[entries])

    def append_rows(self, other: SparseFeatures) -> SparseFeatures:
        """Return these rows followed by those of `other`."""
        return SparseFeatures(
            np.append(self.start, other.start[1:] + self.start[-1]),
            np.append(self.key, other.key),
            np.append(self.value, other.value),
        )

    def to_matrix(self, keys: Sequence[int]) -> NDArray[np.float64]:
        """Return the dense `matrix[record, key]`, with NaN where a feature is missing."""
        rows = np.arange(len(self.start) - 1).repeat(np.diff(self.start))
        matrix = np.full((len(self.start) - 1, len(keys)), np.nan)
        for column, key in enumerate(keys):
            entries = np.flatnonzero(self.key == key)
            matrix[rows[entries], column] = self.value[entries]
        return matrix


@functools.lru_cache(maxsize=4096)
def hash_feature_name(name: str) -> int:
    """Return the nonzero 32-bit key of `name`. Checkpoints and model files store these keys."""
    return zlib.crc32(name.encode()) or 1


class Records(NamedTuple):
    """A batch of decoded records, by column. An absent number is NaN."""

    message_index: NDArray[np.int64]
    """The index of the source message or file row. Several records may share one."""
    series: list[str]
    time: NDArray[np.int64]
    """Nanoseconds since 1970, or `NO_TIME`."""
    arrival: NDArray[np.int64]
    """Nanoseconds since 1970. It is used where `time` is `NO_TIME`."""
    value: NDArray[np.float64]
    forecast: NDArray[np.float64]
    horizon: NDArray[np.int64]
    features: SparseFeatures
    cohort: list[str | None] | None = None
    classifications: dict[int, ClassificationRecord | str] | None = None
    """By ascending row: a classifier's record, or the error from decoding it."""
    uncertainty: NDArray[np.float64] | None = None
    """[record, 3]: the standard deviation, lower quantile and upper quantile of the forecast."""
    heartbeats: Sequence[str] = ()
    """Series whose sender repeated an unchanged value. Only their idle time is reset."""

    @classmethod
    def create_empty(cls) -> Records:
        """Return a batch that holds no records."""
        integers = np.empty(0, np.int64)
        floats = np.empty(0)
        return cls(
            integers,
            [],
            integers,
            integers,
            floats,
            floats,
            integers,
            SparseFeatures.create_empty(0),
        )

    def select_rows(self, rows: NDArray[np.integer]) -> Records:
        """Return the records at the indices `rows`, in that order."""
        indices, classifications = rows.tolist(), self.classifications
        return self._replace(
            **{name: getattr(self, name)[rows] for name in _NUMERIC_COLUMNS},
            series=[self.series[row] for row in indices],
            features=self.features.select_rows(rows),
            cohort=[self.cohort[row] for row in indices] if self.cohort else None,
            classifications=classifications
            and {
                position: classifications[row]
                for position, row in enumerate(indices)
                if row in classifications
            },
            uncertainty=None if self.uncertainty is None else self.uncertainty[rows],
        )

    def append_rows(self, other: Records) -> Records:
        """Return these records followed by `other`."""
        parts, offset = (self, other), len(self.series)
        cohort = uncertainty = None
        if self.cohort or other.cohort:
            cohort = [name for part in parts for name in part.cohort or [None] * len(part.series)]
        if self.uncertainty is not None or other.uncertainty is not None:
            uncertainty = np.full((offset + len(other.series), len(UNCERTAINTY_FIELDS)), np.nan)
            for part, rows in zip(parts, np.split(uncertainty, [offset]), strict=True):
                if part.uncertainty is not None:
                    rows[:] = part.uncertainty
        shifted = {offset + row: record for row, record in (other.classifications or {}).items()}
        return Records(
            **{
                name: np.append(getattr(self, name), getattr(other, name))
                for name in _NUMERIC_COLUMNS
            },
            series=self.series + other.series,
            features=self.features.append_rows(other.features),
            cohort=cohort,
            classifications=(self.classifications or {}) | shifted or None,
            uncertainty=uncertainty,
            heartbeats=(*self.heartbeats, *other.heartbeats),
        )
