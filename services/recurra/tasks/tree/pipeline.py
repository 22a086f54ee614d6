"""Serving a recursive network: one run of its graph for each height, however many the trees."""

from itertools import chain, pairwise, repeat

import numpy as np

from recurra.core.limits import MAX_TREE_CHARS
from recurra.kinds.columns import Columns, make_all
from recurra.kinds.tokens import Token
from recurra.kinds.verdicts import Verdict
from recurra.pipelines.documents import Document, DocumentPipeline
from recurra.pipelines.probabilities import probabilities_of, top_labels, verdict_fields
from recurra.runtime.loader import Loader
from recurra.runtime.session import Array, Graph
from recurra.tasks.tree.brackets import Tree, parse
from recurra.tasks.tree.forest import Forest, leaves_of
from recurra.text.word_features import FILE, WordCodec

_TILE_ROWS = 512  # the most in one run of a graph, so that its work fits the CPU's cache


def _run_tiled(graph: Graph, **inputs: Array) -> Array:
    """Run a graph on inputs of shape [1, rows, ...], a tile of rows at a time."""
    count = next(iter(inputs.values())).shape[1]
    feeds = (
        {k: v[:, at : at + _TILE_ROWS] for k, v in inputs.items()}
        for at in range(0, count, _TILE_ROWS)
    )
    parts: list[Array] = [graph.run(["y"], feed)[0] for feed in feeds]
    return np.concatenate(parts, 1) if parts[1:] else parts[0]


class TreeLabeller(DocumentPipeline):
    """Answers each bracketed tree with a verdict on its root, which lists every node's label."""

    answer_kind, sample = Verdict, "((A) ((first) (try)))"

    def __init__(self, loader: Loader) -> None:
        super().__init__("a tree", MAX_TREE_CHARS)
        self._codec = WordCodec.from_bytes(loader.files[FILE])
        self.labels = self._codec.labels
        self._leaf, self._compose, self._head = (
            loader.graph(name, one_step=False) for name in ("leaf", "compose", "head")
        )

    def answer(self, documents: list[Document[str]]) -> Columns:
        trees = [parse(document.data) for document in documents]
        forest = Forest(trees)
        probabilities = probabilities_of(self._logits(trees, forest)[forest.index])
        offsets = np.repeat([one.start for one in documents], [len(one.words) for one in trees])
        columns = Tree._make(map(chain.from_iterable, zip(*trees, strict=True)))
        words, places = columns.words, (columns.starts, columns.ends)
        starts, ends = ((np.fromiter(one, np.int64) + offsets).tolist() for one in places)
        labelled = zip(words, starts, ends, *top_labels(probabilities, self.labels), repeat(0))
        nodes, roots = make_all(Token, labelled), forest.roots.tolist()
        firsts, lasts = [one.start for one in documents], [one.end for one in documents]
        fields = verdict_fields(probabilities[roots], self.labels, firsts, lasts)
        fields[Verdict._fields.index("nodes")] = [
            tuple(nodes[a:b]) for a, b in pairwise([*roots, len(nodes)])
        ]
        return Columns([1] * len(trees), fields, Verdict)

    def _logits(self, trees: list[Tree], forest: Forest) -> Array:
        """Return every node's logits, in the forest's order."""
        leaves = _run_tiled(self._leaf, x=self._codec.encode(leaves_of(trees, forest))[None])
        inner = slice(leaves.shape[1], None)
        nodes = np.empty((1, len(forest.order), leaves.shape[2]), np.float32)
        nodes[:, : inner.start] = leaves
        ends = np.zeros((2, 1, len(forest.order)), np.int64)  # each node's first and last child
        ends[0, 0, inner] = forest.children[forest.first_child[inner]]
        ends[1, 0, inner] = forest.children[(forest.first_child + forest.counts - 1)[inner]]
        # With one or two children, those are the blends. Only other nodes need a weighted sum.
        many_children = np.flatnonzero(forest.counts > 2).tolist()[::-1]
        weights = forest.weights()[:, :, None] if many_children else nodes
        for start, end in pairwise(forest.level_starts[1:]):
            blends = nodes[0].take(ends[:, :, start:end], 0)
            while many_children and many_children[-1] < end:
                node = many_children.pop()
                own = slice(
                    forest.first_child[node], forest.first_child[node] + forest.counts[node]
                )
                children = nodes[0, forest.children[own], None]
                blends[:, 0, node - start] = (weights[own] * children).sum(0)
            nodes[:, start:end] = _run_tiled(self._compose, left=blends[0], right=blends[1])
        logits: Array = _run_tiled(self._head, x=nodes)[0]
        return logits
