"""Radix trees of counts of non-negative values, for ranks and quantiles in constant time.

A value's *key* is the 16 bits of its float32 that follow the sign, rounded up. Keys sort as the
values do, and a key decodes to a value at most 0.4% larger. A tree has one level per hexadecimal
digit of the key. A node exists only while its subtree has a nonzero count, so memory depends on
the range of the values and not on their number. All trees share one node array. Node 0 is the
allocator: it holds the number of nodes (`counts[0]`) and the start of the free list (`next_free`).

Counts are additive, so a tree can also hold *remote entries*: the counts of the same tree in
another process.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ..jit import Array, kernel
from ..rows import Rows, StateComponent, Stateful
from ..typed_records import Int32, Struct, StructArray, create_dtype

DIGIT_COUNT = 4
"""Derived. The hexadecimal digits in a key, which is the depth of a tree."""
_DROPPED_BIT_COUNT = 15


class TreeEntry(Struct):
    """The count of one key in one tree, as exchanged between processes."""

    tree_index: Annotated[int, "<i4"]
    key: Annotated[int, "<i4"]
    count: Annotated[int, "<i4"]


class Node(Struct):
    """The count and the child node index for each value of one digit."""

    counts: Annotated[Array, "i4", 16]
    children: Annotated[Array, "i4", 16]
    next_free: Int32


class Tree(Struct):
    """A root node index, the total count, and the count without remote entries."""

    root: Int32
    size: Int32
    local_size: Int32


class TreeMember(Struct):
    """The one key that a member, such as a series, currently has in a tree."""

    tree_index: Int32
    key: Annotated[int, "u2"]
    is_counted: bool


TREE_ENTRY_DTYPE = create_dtype(TreeEntry)
NODE_DTYPE = create_dtype(Node)
TREE_DTYPE = create_dtype(Tree)
TREE_MEMBER_DTYPE = create_dtype(TreeMember)


class TreeArrays(NamedTuple):
    """The arrays of a `QuantileTree`, as kernels receive them."""

    trees: StructArray[Tree]
    nodes: StructArray[Node]


class QuantileTree(Stateful, ABC):
    """A set of trees. Subclasses define which local values are counted."""

    def __init__(self) -> None:
        self.trees = Rows(TREE_DTYPE)
        self.nodes = Rows(NODE_DTYPE)
        self.remote_entries = Rows(TREE_ENTRY_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {"trees": self.trees, "nodes": self.nodes, "remote_entries": self.remote_entries}

    @contextmanager
    def edit_trees(self, tree_indices: NDArray[np.integer]) -> Iterator[TreeArrays]:
        """Yield the arrays, with capacity for one more key per element of `tree_indices`."""
        nodes = self.nodes.reach(len(self.nodes.reach(1)) + DIGIT_COUNT * len(tree_indices))
        yield TreeArrays(self.trees.reach(int(tree_indices.max(initial=-1)) + 1), nodes)
        self.nodes.shrink_to(int(nodes["counts"][0, 0]) + 1)

    def get_local_entries(self) -> NDArray[Any]:
        """Return one `TreeEntry` for each local value."""
        tree_indices, keys = self._get_local_keys()
        entries = np.ones(len(tree_indices), TREE_ENTRY_DTYPE)
        entries["tree_index"] = tree_indices
        entries["key"] = keys
        return entries

    def replace_remote_entries(self, entries: NDArray[Any]) -> None:
        """Count `entries` instead of the previous remote entries."""
        with self.edit_trees(entries["tree_index"]) as arrays:
            _add_entries(arrays, self.remote_entries.array, -1)
            _add_entries(arrays, entries, 1)
        self.remote_entries.load(entries)

    @abstractmethod
    def _get_local_keys(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the tree index and the key of every local value."""


class RankTree(QuantileTree):
    """Counts the latest value of each member."""

    def __init__(self) -> None:
        super().__init__()
        self.members = Rows(TREE_MEMBER_DTYPE)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {**super().get_state(), "members": self.members}

    def rank_many(
        self,
        member_indices: NDArray[np.int32],
        tree_indices: NDArray[np.int32],
        values: NDArray[np.float64],
    ) -> NDArray[np.float64]:
        """Update each member's value in order, and return its rank just after that update."""
        members = self.members.reach(int(member_indices.max(initial=-1)) + 1)
        with self.edit_trees(tree_indices) as arrays:
            return _rank_many(arrays, members, member_indices, tree_indices, values)

    def remove_members(self, member_indices: NDArray[np.integer]) -> None:
        """Stop counting the members at `member_indices`, ignoring unknown ones."""
        members = self.members.array
        known_indices = member_indices[member_indices < len(members)].astype(np.int64)
        _remove_members(TreeArrays(self.trees.array, self.nodes.array), members, known_indices)

    def _get_local_keys(self) -> tuple[NDArray[Any], NDArray[Any]]:
        members = self.members.array
        return members["tree_index"][members["is_counted"]], members["key"][members["is_counted"]]


def downsample_entries(entries: NDArray[Any], limit: int) -> NDArray[Any]:
    """Return at most `limit` entries per tree, with the same total counts.

    A count is only ever merged into a larger key. Its rank rises by at most `2 / limit`, and by
    less near the top of the tree.
    """
    order = np.argsort(entries["tree_index"].astype(np.int64) << 16 | entries["key"])[::-1]
    entries = entries.take(order)
    return entries[: _merge_entries(entries, limit)]


@kernel
def quantize_key(value: float) -> int:
    """Return the key of a non-negative `value`."""
    bits = np.float32(value).view(np.int32)
    return (int(bits) + (1 << _DROPPED_BIT_COUNT) - 1) >> _DROPPED_BIT_COUNT


@kernel
def add_key_count(arrays: TreeArrays, tree_index: int, key: int, count: int) -> None:
    """Add `count`, which may be negative, to the count of `key`. Frees nodes that become empty."""
    trees, nodes = arrays
    allocator, tree = nodes[0], trees[tree_index]
    tree.root = tree.root or _allocate_node(allocator, nodes[allocator.next_free])
    tree.size += count
    node = nodes[tree.root]
    for shift in range(4 * (DIGIT_COUNT - 1), 0, -4):
        digit = key >> shift & 15
        child_index = node.children[digit] or _allocate_node(allocator, nodes[allocator.next_free])
        node.counts[digit] += count
        node.children[digit] = child_index
        if not node.counts[digit]:
            node.children[digit] = 0
            nodes[child_index].next_free = allocator.next_free
            allocator.next_free = child_index
        node = nodes[child_index]
    node.counts[key & 15] += count


@kernel
def find_order_statistic(arrays: TreeArrays, tree_index: int, count_above: int) -> float:
    """Return the value with `count_above` values above it. Requires `count_above < tree.size`."""
    node_index = arrays.trees[tree_index].root
    key = 0
    for _ in range(DIGIT_COUNT):
        node = arrays.nodes[node_index]
        digit = 15
        while count_above >= node.counts[digit]:
            count_above -= node.counts[digit]
            digit -= 1
        node_index = node.children[digit]
        key = key << 4 | digit
    return float(np.int32(key << _DROPPED_BIT_COUNT).view(np.float32))


@kernel
def update_member(arrays: TreeArrays, member: TreeMember, tree_index: int, value: float) -> None:
    """Count `value` for `member`, instead of its previous value."""
    remove_member(arrays, member)
    member.tree_index = tree_index
    member.key = quantize_key(value)
    member.is_counted = True
    arrays.trees[tree_index].local_size += 1
    add_key_count(arrays, tree_index, int(member.key), 1)


@kernel
def remove_member(arrays: TreeArrays, member: TreeMember) -> None:
    """Stop counting the value of `member`, if it has one."""
    if member.is_counted:
        member.is_counted = False
        arrays.trees[member.tree_index].local_size -= 1
        add_key_count(arrays, int(member.tree_index), int(member.key), -1)


@kernel
def compute_member_rank(arrays: TreeArrays, member: TreeMember) -> float:
    """Return the fraction of the tree's other values that are below the value of `member`.

    A tie counts as a half, and the only value in a tree has rank 0.5.
    """
    tree = arrays.trees[member.tree_index]
    below_count, equal_count = np.int32(0), 0
    node_index = tree.root
    for shift in range(4 * (DIGIT_COUNT - 1), -1, -4):
        node = arrays.nodes[node_index]
        digit = np.int32(member.key >> shift & 15)
        for i in range(16):  # A fixed length vectorizes, and avoids a mispredicted branch.
            below_count = np.int32(below_count + node.counts[i] * (np.int32(i) < digit))
        node_index = node.children[digit]
        equal_count = node.counts[digit]
    return float(below_count + (equal_count - 1) / 2) / (tree.size - 1) if tree.size > 1 else 0.5


@kernel
def _allocate_node(allocator: Node, first_free_node: Node) -> int:
    """Return the index of an empty node, from the free list if that has one."""
    if allocator.next_free:
        node_index = allocator.next_free
        allocator.next_free = first_free_node.next_free
        return node_index
    allocator.counts[0] += 1
    return allocator.counts[0]


@kernel
def _rank_many(
    arrays: TreeArrays,
    members: StructArray[TreeMember],
    member_indices: Array,
    tree_indices: Array,
    values: Array,
) -> Array:
    ranks = np.empty(len(member_indices))
    for i in range(len(member_indices)):
        update_member(arrays, members[member_indices[i]], tree_indices[i], values[i])
        ranks[i] = compute_member_rank(arrays, members[member_indices[i]])
    return ranks


@kernel
def _remove_members(
    arrays: TreeArrays, members: StructArray[TreeMember], member_indices: Array
) -> None:
    for member_index in member_indices:
        remove_member(arrays, members[member_index])


@kernel
def _add_entries(arrays: TreeArrays, entries: StructArray[TreeEntry], sign: int) -> None:
    for entry in entries:
        add_key_count(arrays, int(entry.tree_index), int(entry.key), sign * entry.count)


@kernel
def _merge_entries(entries: StructArray[TreeEntry], limit: int) -> int:
    """Merge `entries` in place into at most `limit` per tree, and return how many remain.

    `entries` must be in descending order of tree index and key. Buckets are equally wide in the
    square root of the fraction above them, so the upper tail has the highest resolution.
    """
    output_count = start = 0
    while start < len(entries):
        stop, total_count = start, 0
        while stop < len(entries) and entries[stop].tree_index == entries[start].tree_index:
            total_count += entries[stop].count
            stop += 1
        count_above, previous_bucket = 0, -1
        for i in range(start, stop):
            count = entries[i].count
            bucket = int(limit * np.sqrt(count_above / total_count)) if stop - start > limit else i
            if i > start and (
                bucket == previous_bucket or entries[i].key == entries[output_count - 1].key
            ):
                entries[output_count - 1].count += count
            else:
                output = entries[output_count]
                output.tree_index = entries[i].tree_index
                output.key = entries[i].key
                output.count = count
                output_count += 1
            count_above += count
            previous_bucket = bucket
        start = stop
    return output_count
