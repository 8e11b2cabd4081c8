"""Variable-length storage for the correction contexts of pending predictions.

A context is stored as 64-bit words in a linked list of fixed-size blocks: its scalar fields, the
used part of `query`, then the used part of `terms`. It takes one block without features, and 2.5
words more per feature. Block 0 holds no data: its `next_index` is the head of the free list.
"""

from typing import Annotated

from ...jit import Array, allocation_free_kernel
from ...typed_records import Int32, Struct, StructArray, create_dtype
from .residual_regression import CORRECTION_CONTEXT_DTYPE, count_terms

WORDS_PER_BLOCK = 12
"""Derived. The size of a context without features."""

_QUERY_START, _TERMS_START = (
    (CORRECTION_CONTEXT_DTYPE.fields or {})[name][1] // 8 for name in ("query", "terms")
)


class ContextBlock(Struct):
    """A part of one stored context, or a free block."""

    next_index: Int32  # 0 ends the list
    calibrator_index: Int32  # the owner; -1 if unknown, in a context from a migrated checkpoint
    words: Annotated[Array, "i8", WORDS_PER_BLOCK]


CONTEXT_BLOCK_DTYPE = create_dtype(ContextBlock)


@allocation_free_kernel
def count_blocks(query_size: int) -> int:
    """Return the number of blocks that a context with `query_size` inputs occupies."""
    return (_count_words(query_size) + WORDS_PER_BLOCK - 1) // WORDS_PER_BLOCK


@allocation_free_kernel
def store_context(
    blocks: StructArray[ContextBlock], block_count: int, calibrator_index: int, words: Array
) -> tuple[int, int]:
    """Copy a context into free blocks, or into new blocks once the free list is empty.

    Parameters
    ----------
    blocks : array of ContextBlock
        Modified in place. Must have `count_blocks` zeroed rows from `block_count` on.
    block_count : int
        The number of blocks that are allocated or in the free list, including block 0.
    calibrator_index : int
        The owner of the context.
    words : array of int64
        A view of the `CorrectionContext`.

    Returns
    -------
    first_index, block_count : int
        The context's first block, and the new `block_count`.
    """
    query_size = words[0]
    word_count = _count_words(query_size)
    first_index = 0
    for start in range((count_blocks(query_size) - 1) * WORDS_PER_BLOCK, -1, -WORDS_PER_BLOCK):
        index = blocks[0].next_index
        if index:
            blocks[0].next_index = blocks[index].next_index
        else:
            index = block_count
            block_count += 1
        block = blocks[index]
        block.next_index = first_index
        block.calibrator_index = calibrator_index
        for j in range(min(WORDS_PER_BLOCK, word_count - start)):
            block.words[j] = words[_get_word_index(start + j, query_size)]
        first_index = index
    return first_index, block_count


@allocation_free_kernel
def load_context(blocks: StructArray[ContextBlock], first_index: int, words: Array) -> None:
    """Copy the context at `first_index` into `words`, a view of a `CorrectionContext`."""
    block = blocks[first_index]
    query_size = block.words[0]
    word_count = _count_words(query_size)
    for start in range(0, word_count, WORDS_PER_BLOCK):
        for j in range(min(WORDS_PER_BLOCK, word_count - start)):
            words[_get_word_index(start + j, query_size)] = block.words[j]
        block = blocks[block.next_index]


@allocation_free_kernel
def free_context(blocks: StructArray[ContextBlock], first_index: int) -> None:
    """Zero the blocks of the context at `first_index`, if not 0, and add them to the free list."""
    index = first_index
    while index:
        block = blocks[index]
        next_index = block.next_index
        block.calibrator_index = 0
        for j in range(WORDS_PER_BLOCK):
            block.words[j] = 0
        block.next_index = blocks[0].next_index
        blocks[0].next_index = index
        index = next_index


@allocation_free_kernel
def _count_words(query_size: int) -> int:
    """Return the stored 64-bit words: one per scalar field and input, and one per two terms."""
    return _QUERY_START + query_size + (count_terms(query_size) + 1) // 2


@allocation_free_kernel
def _get_word_index(stored_index: int, query_size: int) -> int:
    """Map an index among the stored words to an index in the `CorrectionContext`."""
    query_end = _QUERY_START + query_size
    return stored_index if stored_index < query_end else stored_index - query_end + _TERMS_START
