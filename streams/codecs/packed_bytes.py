"""Byte strings packed into one array, which kernels can process with no Python object each."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...conformal.jit import Array, kernel


class PackedBytes(Sequence[bytes]):
    """A sequence whose item i is `byte_buffer[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, byte_buffer: NDArray[np.uint8], offsets: NDArray[np.int64]) -> None:
        self.byte_buffer = byte_buffer
        self.offsets = offsets

    @classmethod
    def from_items(cls, items: Sequence[bytes]) -> PackedBytes:
        """Pack `items`, or return them if they are already packed."""
        if isinstance(items, PackedBytes):
            return items
        offsets = np.zeros(len(items) + 1, np.int64)
        np.fromiter(map(len, items), np.int64, len(items)).cumsum(out=offsets[1:])
        return cls(np.frombuffer(bytearray().join(items), np.uint8), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[bytes]:
        text = self.byte_buffer.tobytes()
        return (text[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[item_index] for item_index in selection]
        return self.byte_buffer[self.offsets[selection] : self.offsets[selection + 1]].tobytes()


@kernel
def copy_bytes(target: Array, offset: int, source: Array, start: int, stop: int) -> int:
    """Copy `source[start:stop]` to `target[offset:]`, and return the offset after the copy."""
    # Unsigned indices avoid the check for negative ones, so that the loop is vectorized.
    for i in range(stop - start):
        target[np.uint64(offset + i)] = source[np.uint64(start + i)]
    return offset + stop - start
