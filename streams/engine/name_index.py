"""Maps names to array indices."""

import heapq
from itertools import repeat
from typing import Any, override

import numpy as np
import orjson
from numpy.typing import NDArray

from ...conformal.rows import StateComponent


class NameIndex(StateComponent):
    """A two-way map between names and indices. A new name gets the lowest free index."""

    def __init__(self) -> None:
        self._replace_names([])

    @property
    def size(self) -> int:
        """An exclusive upper bound of the indices in use."""
        return len(self.indices) + len(self._free_indices)

    @property
    def next_index(self) -> int:
        """The index that the next new name will get."""
        return self._free_indices[0] if self._free_indices else len(self.indices)

    @property
    @override
    def array(self) -> NDArray[Any]:
        return np.frombuffer(orjson.dumps(self._names[: self.size].tolist()), np.uint8)

    @override
    def load(self, array: NDArray[Any]) -> None:
        self._replace_names(orjson.loads(array.tobytes()))

    def find_indices(self, names: list[Any]) -> NDArray[np.int32]:
        """Return the index of each name, or -1 if it is unknown."""
        return np.fromiter(map(self.indices.get, names, repeat(-1)), np.int32, len(names))

    def __getitem__(self, indices: Any) -> Any:
        """Return the name at an index, or an object array of names. A free index gives None."""
        return self._names[indices]

    def add_name(self, name: str) -> int:
        """Return the index of `name`, adding it if it is new."""
        if name not in self.indices:
            index = heapq.heappop(self._free_indices) if self._free_indices else len(self.indices)
            if index == len(self._names):
                self._names = np.concatenate((self._names, np.full(index, None)))
            self._names[index] = name
            self.indices[name] = index
        return self.indices[name]

    def remove_index(self, index: int) -> None:
        """Remove the name at `index`, and free the index."""
        del self.indices[self[index]]
        self._names[index] = None
        heapq.heappush(self._free_indices, index)

    def _replace_names(self, names: list[str | None]) -> None:
        self._names = np.array([*names, None], object)
        self.indices = {name: index for index, name in enumerate(names) if name is not None}
        self._free_indices = [index for index, name in enumerate(names) if name is None]
