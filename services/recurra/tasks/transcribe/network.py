"""The recogniser's acoustic network, and the graphs that it is exported as."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from recurra.audio.codec import STEP_HOPS, SpeechCodec
from recurra.audio.features import LogMel
from recurra.export.spec import GraphSpec, sample_lengths
from recurra.nn.layers import BoundedNorm, Dropout
from recurra.nn.stack import RecurrentStack
from recurra.nn.time_delay import TimeDelay
from recurra.tasks.transcribe.recipe import TranscribeRecipe

_CHANNELS = 32, 40

# Applies a time-delay layer: to a whole sequence, or to one step with the layer's state.
Delay = Callable[[TimeDelay, Tensor], Tensor]


def _neighbours(x: Tensor, stride: int) -> Tensor:
    """Gather windows of three bands: [time, batch, bands, n] to [time, batch * windows, 3 * n]."""
    bands = torch.arange(x.shape[2], device=x.device).unfold(0, 3, stride)
    return x.index_select(2, bands.flatten()).reshape(x.shape[0], -1, 3 * x.shape[3])


class FrontEnd(nn.Module):
    """Four time-delay (TDNN) layers, which come before the recurrent ones.

    The first two see a few bands each and share their weights along frequency, so a sound learned
    from one voice is recognised in a higher or lower one.
    """

    def __init__(self, mels: int, width: int, dropout: float) -> None:
        super().__init__()
        self._mels, self._bands = mels, (mels // 2 - 2, (mels // 2 - 3) // 2)
        self.delays: Any = nn.ModuleList(
            [
                TimeDelay(3 * 2 * STEP_HOPS, _CHANNELS[0], 2),
                TimeDelay(3 * _CHANNELS[0], _CHANNELS[1], 3),
                TimeDelay(self._bands[1] * _CHANNELS[1] + STEP_HOPS, width, 3),
                TimeDelay(width, width, 3),
            ]
        )
        self.norms: Any = nn.ModuleList(BoundedNorm(width) for _ in range(2))
        self.dropout = Dropout(dropout)
        copies: Iterable[tuple[Any, int]] = zip(self.delays, (*self._bands, 1, 1), strict=True)
        self.state_sizes = [int(layer.state_size) * count for layer, count in copies]

    def forward(self, x: Tensor, delay: Delay) -> Tensor:
        time, (first, second, third, fourth) = x.shape[0], self.delays
        frames = x.reshape(time, -1, STEP_HOPS, self._mels + 1).transpose(2, 3)
        shape, level = torch.split(frames, [self._mels, 1], 2)
        x = (shape * 3).reshape(time, -1, self._mels // 2, 2 * STEP_HOPS)
        x = delay(first, _neighbours(x, 1)).relu().reshape(time, -1, self._bands[0], _CHANNELS[0])
        x = delay(second, _neighbours(x, 2)).relu().reshape(time, -1, self._bands[1] * _CHANNELS[1])
        x = self.norms[0](delay(third, torch.cat([x, level.squeeze(2)], -1).tanh()).relu())
        y: Tensor = self.norms[1](delay(fourth, self.dropout(x)).relu())
        return y


class SpeechNetwork(nn.Module):
    """The CTC acoustic network: the front end, and then residual recurrent layers.

    With a look-ahead of k, the output at step t + k is about the audio of step t.
    """

    def __init__(self, recipe: TranscribeRecipe, codec: SpeechCodec) -> None:
        super().__init__()
        width, self.bidirectional = recipe.hidden, recipe.bidirectional
        self.features = LogMel(codec.hop, recipe.mels)
        self.front = FrontEnd(recipe.mels, width, recipe.dropout)
        hidden = width // 2 if self.bidirectional else width
        stacks = [
            RecurrentStack(recipe.cell, width, hidden, 1, bidirectional=self.bidirectional)
            for _ in range(recipe.layers)
        ]
        self.stacks: Any = nn.ModuleList(stacks)
        self.norms: Any = nn.ModuleList(BoundedNorm(width) for _ in range(recipe.layers))
        self.dropout = Dropout(recipe.dropout)
        # CTC learns to spike as soon as a word ends, whatever look-ahead it has. This layer starts
        # as a plain delay, so the spikes stay late, and can use the audio that follows them.
        self.review_steps = 0 if self.bidirectional else recipe.lookahead // 2
        self.review = TimeDelay(width, width, 1 + self.review_steps)
        self.review.start_as_delay()
        self.review_norm = BoundedNorm(width)
        self.head = nn.Linear(width, codec.size)
        self.recurrent_size = sum(stack.state_size for stack in stacks)

    def forward(
        self, x: Tensor, state: Tensor, lengths: Tensor, delay: Delay = TimeDelay.whole
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden sequence, which `logits` takes, and the recurrent layers' next state.

        x: [time, batch, STEP_HOPS * features]. A one-way network takes `state` and ignores
        `lengths`, and a bidirectional one does the reverse.
        """
        total = y = self.front(x, delay)
        parts = list(torch.split(state, self.recurrent_size // len(self.stacks), 1))
        for depth, (stack, norm) in enumerate(zip(self.stacks, self.norms, strict=True)):
            if self.bidirectional:
                y = stack.whole(self.dropout(y), lengths)
            else:
                y, parts[depth] = stack.step(self.dropout(y), parts[depth])
            total = total + y
            y = norm(total)
        return self.dropout(y), torch.cat(parts, 1)

    def logits(self, y: Tensor, delay: Delay = TimeDelay.whole) -> Tensor:
        """Return the units' logits from the hidden sequence, after the delaying `review` layer."""
        y = self.review_norm(delay(self.review, y)) if self.review_steps else y
        return self.head.forward(y)

    def graphs(self) -> dict[str, GraphSpec]:
        """Describe the graphs to export: `features`, and either `step` or `whole`."""

        def frames(time: int, batch: int) -> tuple[Tensor]:
            # A click keeps each band's power from zero, where a logarithm magnifies rounding.
            noise = torch.randn(time * batch, self.features.length) / 100
            noise[:, self.features.length // 2] = 1
            return (noise * torch.rand(time * batch, 1),)

        def inputs(time: int, batch: int) -> Tensor:
            return torch.randn(time, batch, STEP_HOPS * self.features.outputs) / 2

        def padded(time: int, batch: int) -> tuple[Tensor, Tensor]:
            lengths = sample_lengths(time, batch)
            return inputs(time, batch), lengths

        def with_state(_: int, batch: int) -> tuple[Tensor, Tensor]:
            size = sum(self.front.state_sizes) + self.review.state_size + self.recurrent_size
            return inputs(1, batch), torch.rand(batch, size) * 2 - 1

        features = GraphSpec(self.features, {"frames": {0: "frames"}}, ["features"], frames)
        graphs = {"features": features}
        if self.bidirectional:
            axes = {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}}
            return graphs | {"whole": GraphSpec(_Whole(self), axes, ["probabilities"], padded)}
        axes, outputs = {"x": {1: "batch"}, "state": {0: "batch"}}, ["probabilities", "next_state"]
        return graphs | {"step": GraphSpec(_Step(self), axes, outputs, with_state)}


class _Whole(nn.Module):
    """The exported form of a bidirectional network, which takes a padded batch."""

    def __init__(self, network: SpeechNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor]:
        y, _ = self.network(x, x.new_zeros(1, self.network.recurrent_size), lengths)
        return (self.network.logits(y).softmax(-1),)


class _Step(nn.Module):
    """The exported step of a unidirectional network.

    Its state is each time-delay layer's past inputs, and then the recurrent state.
    """

    def __init__(self, network: SpeechNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        network, after = self.network, list[Tensor]()
        sizes = [*network.front.state_sizes, network.review.state_size, network.recurrent_size]
        *lines, recurrent = torch.split(state, [size for size in sizes if size], 1)

        def delay(layer: TimeDelay, x: Tensor) -> Tensor:
            line = lines[len(after)]
            y, later = layer.step(x, line.reshape(-1, layer.state_size))
            after.append(later.reshape(-1, line.shape[1]))
            return y

        y, recurrent = network(x, recurrent, state, delay)
        return network.logits(y, delay).softmax(-1), torch.cat([*after, recurrent], 1)
