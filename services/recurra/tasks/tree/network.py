"""The recursive network. Its three modules are exported as three graphs with a row a node."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec, rows_graph
from recurra.nn.layers import Dropout, Hidden
from recurra.tasks.tree.forest import Forest
from recurra.tasks.tree.recipe import TreeRecipe

_MAX_CELL_STATE = 20.0


class _Leaf(nn.Module):
    """Computes a leaf's state from its word's features."""

    def __init__(self, recipe: TreeRecipe, embedding: Any) -> None:
        super().__init__()
        self.embedding, self.dropout = embedding, Dropout(recipe.dropout)
        self.gated = recipe.cell == "lstm"
        self.gates = Hidden(embedding.embedding_dim, recipe.hidden * (1 + self.gated))

    def forward(self, x: Tensor) -> tuple[Tensor]:
        gates = self.gates(self.dropout(self.embedding(x)))
        if not self.gated:
            return (torch.tanh(gates),)
        c, output_gate = gates.chunk(2, 2)
        return (torch.cat([torch.sigmoid(output_gate) * torch.tanh(c), c], 2),)


class _Plain(nn.Module):
    """Composes two children with one tanh layer."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gates = Hidden(2 * hidden, hidden)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor]:
        return (torch.tanh(self.gates(torch.cat([left, right], 2))),)


class _TreeLSTM(nn.Module):
    """Composes two children with a binary Tree-LSTM cell. A node's state is h and then c."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden, self.gates = hidden, Hidden(2 * hidden, 5 * hidden)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor]:
        (left_h, left_c), (right_h, right_c) = left.chunk(2, 2), right.chunk(2, 2)
        gates = self.gates(torch.cat([left_h, right_h], 2))
        gates, candidate = torch.split(gates, [4 * self.hidden, self.hidden], 2)
        input_gate, forget_left, forget_right, output_gate = torch.sigmoid(gates).chunk(4, 2)
        c = input_gate * torch.tanh(candidate) + forget_left * left_c + forget_right * right_c
        # Both children may be kept in full, which would let c grow with a tree's size.
        c = c.clamp(-_MAX_CELL_STATE, _MAX_CELL_STATE)
        return (torch.cat([output_gate * torch.tanh(c), c], 2),)


class _Head(nn.Module):
    """Computes a node's logits from its hidden state."""

    def __init__(self, recipe: TreeRecipe, classes: int) -> None:
        super().__init__()
        self.dropout, self.linear = Dropout(recipe.dropout), nn.Linear(recipe.hidden, classes)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.linear(self.dropout(x[..., : self.linear.in_features])),)


class TreeNetwork(nn.Module):
    """Labels every node of a batch of trees, from the leaves upwards."""

    def __init__(self, recipe: TreeRecipe, embedding: Any, features: int, classes: int) -> None:
        super().__init__()
        self.features, self.size = features, recipe.hidden * (1 + (recipe.cell == "lstm"))
        self.leaf, self.head = _Leaf(recipe, embedding), _Head(recipe, classes)
        self.compose = (_TreeLSTM if recipe.cell == "lstm" else _Plain)(recipe.hidden)

    def forward(self, leaves: Tensor, forest: Forest) -> Tensor:
        """Return each node's logits, in the forest's order. `leaves` is [1, leaves, features].

        Each height's outputs are split up and handed to their parents' heights. Indexing one table
        of all nodes would make backpropagation copy that table at every height.
        """
        # The children in the order that they reach their parents' heights.
        arrival = np.lexsort([forest.children, forest.parent_heights[forest.children]])
        parents, weights = (
            torch.tensor(one[arrival], device=leaves.device)
            for one in (forest.parents, forest.weights())
        )
        levels, waiting, at = [], defaultdict[int, list[Tensor]](list), 0
        for height, (start, end) in enumerate(pairwise(forest.level_starts)):
            if height:
                children = torch.cat(waiting.pop(height))
                own = slice(at, at := at + len(children))
                parts = children[:, None] * weights[own, :, None]
                blends = parts.new_zeros(end - start, 2, self.size)
                blends = blends.index_add(0, parents[own] - start, parts)
                (y,) = self.compose(*blends[None].unbind(2))
            else:
                (y,) = self.leaf(leaves)
            levels.append(y.float())
            heights, counts = np.unique(forest.parent_heights[start:end], return_counts=True)
            for to, part in zip(heights, torch.split(levels[-1][0], counts.tolist()), strict=True):
                waiting[to].append(part)
        logits: Tensor = self.head(torch.cat(levels, 1))[0][0]
        return logits

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the three graphs to export."""

        def ids(rows: int) -> Tensor:
            size = self.leaf.embedding.num_embeddings
            return torch.randint(size, (1, rows, self.features), dtype=torch.int32)

        def nodes(rows: int) -> Tensor:
            return torch.rand(1, rows, self.size) * 2 - 1

        return {
            "leaf": rows_graph(self.leaf, x=ids),
            "compose": rows_graph(self.compose, left=nodes, right=nodes),
            "head": rows_graph(self.head, x=nodes),
        }
