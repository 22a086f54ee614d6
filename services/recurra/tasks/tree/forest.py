"""A batch of trees, laid out so that all the nodes of one height are computed together.

A parent's inputs are two weighted means of its children, called blends. Of n children, the k-th
from 0 has a weight of k / (n - 1) in the right blend and the rest in the left, and each blend's
weights are scaled to add up to 1. So two children are the blends themselves, an only child is both,
and order always matters.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from recurra.tasks.tree.brackets import Tree


class Forest:
    """The nodes of many trees, sorted by height and then by their parents' heights.

    A node's *position* counts through the trees as they are written, and its *index* through the
    sorted order.

        roots           each root's position
        order           the position of each index
        index           the index of each position
        level_starts    the first index of each height, and then the number of nodes
        parent_heights  by index; 0 for a root
        children        the indices of all nodes but the roots, grouped by parent
        parents         the index of the parent of each of `children`
        counts          the number of children, by index
        first_child     where a node's children start in `children`, by index
    """

    def __init__(self, trees: Sequence[Tree]) -> None:
        sizes = np.array([len(tree.words) for tree in trees])
        heights = np.fromiter(chain.from_iterable([tree.heights for tree in trees]), np.int64)
        parents = np.fromiter(chain.from_iterable([tree.parents for tree in trees]), np.int64)
        self.roots = np.cumsum(sizes) - sizes
        children = np.flatnonzero(parents >= 0)
        parents += np.repeat(self.roots, sizes)
        parent_heights = heights[parents]
        parent_heights[self.roots] = 0

        self.order = np.lexsort([parent_heights, heights])
        self.index = np.empty_like(self.order)
        self.index[self.order] = np.arange(len(heights))
        self.level_starts: list[int] = [0, *np.cumsum(np.bincount(heights)).tolist()]
        self.parent_heights = parent_heights[self.order]

        owners = self.index[parents[children]]
        by_parent = np.argsort(owners, kind="stable")
        self.children, self.parents = self.index[children[by_parent]], owners[by_parent]
        self.counts = np.bincount(owners, minlength=len(heights))
        self.first_child = np.cumsum(self.counts) - self.counts

    def weights(self) -> np.ndarray:
        """Return the weight of each of `children` in the left and right blend: [children, 2]."""
        count = self.counts[self.parents]
        right = (np.arange(len(count)) - self.first_child[self.parents]) / np.maximum(count - 1, 1)
        both = np.stack([1 - right, right], 1) * 2 / count[:, None]
        return np.where(count[:, None] == 1, 1, both).astype(np.float32)


def leaves_of(trees: Sequence[Tree], forest: Forest) -> list[str]:
    """Return the leaves' words, in the forest's order."""
    words = list(chain.from_iterable([tree.words for tree in trees]))
    return list(map(words.__getitem__, forest.order[: forest.level_starts[1]].tolist()))
