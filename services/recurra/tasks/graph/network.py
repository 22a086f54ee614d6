"""The message-passing network.

Its four modules are exported as four ONNX graphs. The sums of messages and the pooling lie between
them, and the pipeline computes those in NumPy.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recurra.export.spec import GraphSpec, rows_graph
from recurra.nn.layers import Dropout, Hidden
from recurra.tasks.graph.features import width_of
from recurra.tasks.graph.recipe import GraphRecipe
from recurra.tasks.graph.union import Union

_MOMENTUM = 0.1


class _Embed(nn.Linear):
    """Computes a node's initial state from its features."""

    def forward(self, x: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        return (torch.tanh(super().forward(x)),)


class _Message(nn.Module):
    """Computes each message from the states of its receiver and sender, and its edge's features."""

    def __init__(self, hidden: int, features: int) -> None:
        super().__init__()
        self.own, self.other = Hidden(hidden, hidden), Hidden(hidden, hidden, bias=False)
        self.edge = nn.Linear(features, hidden, bias=False)

    def forward(
        self, h: Tensor, senders: Tensor, receivers: Tensor, edges: Tensor
    ) -> tuple[Tensor]:
        ends = self.own(h).index_select(1, receivers) + self.other(h).index_select(1, senders)
        return (torch.relu(ends + self.edge(edges)),)


class _Update(nn.Module):
    """Updates a node's state by a GRU step, whose input is the sum of its messages."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gates = Hidden(2 * hidden, 2 * hidden)
        self.inward, self.recurrent = Hidden(hidden, hidden), Hidden(hidden, hidden)

    def forward(self, h: Tensor, total: Tensor) -> tuple[Tensor]:
        reset, update = torch.sigmoid(self.gates(torch.cat([total, h], 2))).chunk(2, 2)
        candidate = torch.tanh(self.inward(total) + reset * self.recurrent(h))
        return (candidate + update * (h - candidate),)


class _RunningNorm(nn.Module):
    """Standardises by running statistics, even in training.

    A sum over a graph's nodes varies little about its mean, and a batch of a few graphs is too
    small to give statistics of its own.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.variance = (
            nn.Parameter(torch.full((width,), one), requires_grad=False) for one in (0.0, 1.0)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            deviation = x.detach()[0].float() - self.mean
            self.mean.data = self.mean + _MOMENTUM * deviation.mean(0)
            self.variance.data = self.variance.lerp(deviation.square().mean(0), _MOMENTUM)
        return (x - self.mean) * (self.variance + 0.01) ** -0.5


class _Readout(nn.Module):
    """Computes outputs from a node's state, or a graph's pooled sum, maximum and node count."""

    def __init__(self, recipe: GraphRecipe, outputs: int, usual_nodes: float) -> None:
        super().__init__()
        self.hidden, self.typical_nodes = recipe.hidden, usual_nodes
        self.pooled = recipe.predicts != "nodes"
        width = 3 * self.hidden + 1 if self.pooled else self.hidden
        self.layers = nn.Sequential(
            _RunningNorm(width),
            Hidden(width, self.hidden),
            nn.ReLU(),
            Dropout(recipe.dropout),
            nn.Linear(self.hidden, outputs),
        )

    def forward(self, x: Tensor) -> tuple[Tensor]:
        if self.pooled:
            total, largest, count = torch.split(x, [self.hidden, self.hidden, 1], 2)
            size = (count - self.typical_nodes) / (count + self.typical_nodes) * 4
            x = torch.cat([total / self.typical_nodes, total / count, largest, size], 2)
        return (self.layers(x),)


class GraphNetwork(nn.Module):
    """A gated graph network: rounds of message passing with shared weights, and then a readout."""

    def __init__(self, recipe: GraphRecipe) -> None:
        super().__init__()
        fitted, self.rounds, self.hidden = recipe.fitted, recipe.rounds, recipe.hidden
        assert fitted
        self.start, self.update = _Embed(width_of(fitted.nodes), self.hidden), _Update(self.hidden)
        self.message = _Message(self.hidden, width_of(fitted.edges))
        outputs = len(fitted.value.mean if fitted.value else fitted.classes)
        self.readout = _Readout(recipe, outputs, fitted.usual_nodes)

    def forward(self, union: Union, device: torch.device) -> Tensor:
        """Return a row of outputs for each graph, or for each node."""
        nodes, sizes, senders, receivers, edges = (
            torch.from_numpy(one).to(device) for one in union
        )
        (h,) = self.start(nodes[None])
        for _ in range(self.rounds):
            (messages,) = self.message(h, senders, receivers, edges[None])
            (h,) = self.update(h, torch.zeros_like(h).index_add(1, receivers, messages.to(h.dtype)))
        if self.readout.pooled:
            pools = [
                torch.segment_reduce(h[0].float(), how, lengths=sizes) for how in ("sum", "max")
            ]
            h = torch.cat([*pools, sizes[:, None]], 1)[None]
        outputs: Tensor = self.readout(h)[0][0]
        return outputs

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the four graphs to export."""

        def rows(width: int) -> Callable[[int], Tensor]:
            return lambda count: torch.rand(1, count, width) + 0.1

        def messages(count: int, nodes: int) -> tuple[Tensor, ...]:
            edges = rows(self.message.edge.in_features)(count)
            return states(nodes), *(torch.randint(nodes, (count,)) for _ in range(2)), edges

        states, each = rows(self.hidden), {0: "messages"}
        inputs = {"h": {1: "nodes"}, "senders": each, "receivers": each, "edges": {1: "messages"}}
        pooled = rows(2 * self.hidden + 1) if self.readout.pooled else states
        return {
            "start": rows_graph(self.start, x=rows(self.start.in_features)),
            "message": GraphSpec(self.message, inputs, ["y"], messages),
            "update": rows_graph(self.update, h=states, total=states),
            "readout": rows_graph(self.readout, x=pooled),
        }
