"""A batch of trees, laid out so that all the nodes of one height are computed together.

A parent sees two blends of its children. Of n children, the k-th from 0 has a weight of k / (n - 1)
in the right blend and the rest in the left, and each blend's weights are scaled to add up to 1. So
two children are the blends themselves, an only child is both, and order always matters.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from recurra.tasks.tree.brackets import Tree


class Forest:
    """Nodes are numbered by height, and within one by their parents' heights."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        sizes = np.array([len(tree.words) for tree in trees])
        heights = np.fromiter(chain.from_iterable([tree.heights for tree in trees]), np.int64)
        parents = np.fromiter(chain.from_iterable([tree.parents for tree in trees]), np.int64)
        self.roots = np.cumsum(sizes) - sizes  # as written
        children = np.flatnonzero(parents >= 0)
        parents += np.repeat(self.roots, sizes)
        goes_to = heights[parents]
        goes_to[self.roots] = 0

        self.order = np.lexsort([goes_to, heights])  # each node's place as written
        self.number = np.empty_like(self.order)  # the other way round
        self.number[self.order] = np.arange(len(heights))
        self.edges: list[int] = [0, *np.cumsum(np.bincount(heights)).tolist()]  # of each height
        self.goes_to = goes_to[self.order]  # the parent's height, or 0

        owners = self.number[parents[children]]
        by_parent = np.argsort(owners, kind="stable")
        self.children, self.parents = self.number[children[by_parent]], owners[by_parent]
        self.counts = np.bincount(owners, minlength=len(heights))  # of each node's children
        self.firsts = np.cumsum(self.counts) - self.counts  # where they start in `children`

    def weights(self) -> np.ndarray:
        """For each of `children`, in the left and the right blend."""
        count = self.counts[self.parents]
        right = (np.arange(len(count)) - self.firsts[self.parents]) / np.maximum(count - 1, 1)
        both = np.stack([1 - right, right], 1) * 2 / count[:, None]
        return np.where(count[:, None] == 1, 1, both).astype(np.float32)


def leaves_of(trees: Sequence[Tree], forest: Forest) -> list[str]:
    words = list(chain.from_iterable([tree.words for tree in trees]))
    return list(map(words.__getitem__, forest.order[: forest.edges[1]].tolist()))
