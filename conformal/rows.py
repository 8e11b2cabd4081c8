"""State is stored in arrays indexed by slot. A row of zeros is the initial state."""

from abc import ABC, abstractmethod
from typing import Any, override

import numpy as np
from numpy.typing import DTypeLike, NDArray


def record(**fields: Any) -> np.dtype[np.void]:
    """Return an aligned structured dtype, from `name=dtype` or `name=(dtype, shape)`."""
    return np.dtype(list(fields.items()), align=True)


class StateComponent(ABC):
    """A piece of state that a checkpoint stores as one array."""

    @property
    @abstractmethod
    def array(self) -> NDArray[Any]:
        """The whole state, as an array that holds no Python objects."""

    @abstractmethod
    def load(self, array: NDArray[Any]) -> None:
        """Replace the state with an earlier value of `array`, taking ownership of it."""


class Rows(StateComponent):
    """An array that grows along its first axis on demand. New rows are zero.

    Parameters
    ----------
    dtype : dtype
        The element type, usually from `record`.
    *shape : int
        The shape of one row.
    """

    def __init__(self, dtype: DTypeLike, *shape: int) -> None:
        self._buffer = np.zeros((0, *shape), dtype)
        self._view = self._buffer

    @property
    def array(self) -> NDArray[Any]:
        """The rows in use."""
        return self._view

    def reach(self, size: int) -> NDArray[Any]:
        """Grow to at least `size` rows, and return all rows. Earlier views may become stale."""
        if size <= len(self._view):
            return self._view
        if size > len(self._buffer):
            buffer = np.zeros((size + size // 2, *self._buffer.shape[1:]), self._buffer.dtype)
            if len(self._view):
                _view_bytes(buffer[: len(self._view)])[:] = _view_bytes(self._view)
            self._buffer = buffer
        self._view = self._buffer[:size]
        return self._view

    def __getstate__(self) -> dict[str, Any]:
        """Drop spare capacity, because a deep copy of a view would not share its memory."""
        return {"_buffer": self._view, "_view": self._view}

    def shrink_to(self, size: int) -> None:
        """Keep the first `size` rows. The others must still be zero."""
        self._view = self._buffer[:size]

    def clear(self, row_indices: NDArray[np.integer]) -> None:
        """Zero the rows at `row_indices`, ignoring any past the end."""
        self.array[row_indices[row_indices < len(self.array)]] = np.zeros((), self.array.dtype)

    @override
    def load(self, array: NDArray[Any]) -> None:
        if (array.dtype, array.shape[1:]) != (self._buffer.dtype, self._buffer.shape[1:]):
            raise ValueError(f"cannot load rows of {array.dtype} into rows of {self._buffer.dtype}")
        self._buffer = self._view = array


def _view_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """View `array` as bytes, which NumPy copies many times faster than structured rows."""
    return array.reshape(-1).view(np.uint8)


class Stateful(ABC):
    """A component whose whole state is a fixed set of `StateComponent`s."""

    @abstractmethod
    def get_state(self) -> dict[str, StateComponent]:
        """Return every part by its key. Checkpoints store the keys: a change needs a migration."""


def prefix_keys(prefix: str, component: Stateful) -> dict[str, StateComponent]:
    """Return the state of `component`, with `prefix` and a dot before each key."""
    return {f"{prefix}.{key}": part for key, part in component.get_state().items()}


class RowAllocator(Stateful):
    """A pool of rows that are allocated and freed by index. Index 0 means no row."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.rows = Rows(dtype)
        self.allocated = Rows(np.bool_)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"rows": self.rows, "allocated": self.allocated}

    def free_rows(self, row_indices: NDArray[np.integer]) -> None:
        """Zero the rows at `row_indices`, and make them available to `allocate_rows`."""
        self.rows.clear(row_indices)
        self.allocated.clear(row_indices)

    def allocate_rows(self, count: int) -> NDArray[np.intp]:
        """Allocate `count` zeroed rows, and return their indices."""
        free = np.flatnonzero(~self.allocated.reach(1)[1:])[:count] + 1
        size = len(self.allocated.array)
        free = np.r_[free, size : size + count - len(free)]
        self.allocated.reach(int(free.max(initial=0)) + 1)[free] = True
        self.rows.reach(len(self.allocated.array))
        return free
