"""Migrations of the pending predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Arrays, change_fields

_WORDS_PER_BLOCK = 12
_BLOCK_DTYPE = np.dtype(
    [("next_index", "i4"), ("calibrator_index", "i4"), ("words", "i8", _WORDS_PER_BLOCK)]
)
_SCALAR_FIELDS = ("query_size", "scale", "shift", "kernel_estimate", "kernel_spread")


def migrate_from_version_1(arrays: Arrays, settings: Mapping[str, Any]) -> None:
    """Pack the fixed-size correction contexts of `auto` into linked lists of blocks."""
    if settings["method"] != "auto":
        return
    contexts = arrays["pending.contexts"] = change_fields(
        arrays["pending.contexts"], {"overlap": None, "correction_block_index": "i4"}
    )
    corrections = arrays["pending.correction_contexts"]
    query_sizes = corrections["query_size"]
    block_groups = [np.zeros(1, _BLOCK_DTYPE)]  # Block 0 heads the free list, which is empty.
    for query_size in np.unique(query_sizes[query_sizes > 0]).tolist():
        prediction_indices = np.flatnonzero(query_sizes == query_size)
        blocks = _pack_contexts(corrections[prediction_indices], query_size)
        block_indices = sum(map(len, block_groups)) + np.arange(blocks.size).reshape(blocks.shape)
        blocks["next_index"][:, :-1] = block_indices[:, 1:]
        contexts["correction_block_index"][prediction_indices] = block_indices[:, 0]
        block_groups.append(blocks.ravel())
    arrays["pending.correction_contexts"] = np.concatenate(block_groups)


def _pack_contexts(corrections: NDArray[Any], query_size: int) -> NDArray[Any]:
    """Return a row of unlinked blocks for each of `corrections`, which have `query_size`."""
    count = len(corrections)
    term_count = 9 + 3 * (query_size - 2)
    fields = [corrections[name][:, None] for name in _SCALAR_FIELDS]
    fields += [corrections["query"][:, :query_size], corrections["terms"][:, :term_count]]
    packed = np.hstack([field.copy().view(np.uint8) for field in fields])
    padding = -packed.shape[1] % (8 * _WORDS_PER_BLOCK)
    words = np.pad(packed, ((0, 0), (0, padding))).view(np.int64)
    blocks = np.zeros((count, words.shape[1] // _WORDS_PER_BLOCK), _BLOCK_DTYPE)
    blocks["words"] = words.reshape(count, -1, _WORDS_PER_BLOCK)
    blocks["calibrator_index"] = -1  # Version 1 did not store the owner.
    return blocks
