"""The translator's side of training: batches, loss and dev score."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.nn.batching import length_buckets
from recurra.nn.losses import head_loss
from recurra.tasks.pieces import END, UNKNOWN, Vocabulary
from recurra.tasks.pretrained import start_words
from recurra.tasks.translate import data
from recurra.tasks.translate.network import TranslateNetwork
from recurra.tasks.translate.recipe import SOURCE_FILE, TARGET_FILE, TranslateRecipe

_PAD = -1
_MAX_DEV_PAIRS = 1000  # for choosing the epoch; the published score takes them all

Ids = NDArray[np.int64]
Batch = list[tuple[Ids, Ids]]  # sources and targets, each with END last


class _Side:
    """One language's sentences as ids, end to end."""

    def __init__(self, sentences: Sequence[list[int]], vocabulary: Vocabulary) -> None:
        self._ids = np.fromiter(chain.from_iterable([*ids, END] for ids in sentences), np.int64)
        known = {piece: i for i, piece in enumerate(vocabulary.pieces)}
        self._halves = np.full((vocabulary.size, 2), _PAD)
        for piece, i in known.items():
            parts = [(piece[:at], piece[at:]) for at in range(1, len(piece))]
            cuts = [(known[a], known[b]) for a, b in parts if a in known and b in known]
            # The commonest pieces have the lowest ids, and rare single characters the highest.
            self._halves[i] = min(cuts, key=sum, default=(_PAD, _PAD))

    def sample(self, splitting: float, rng: np.random.Generator) -> list[Ids]:
        """The sentences with some pieces split in two, so that the network learns spelling."""
        halves = self._halves[self._ids]
        kept = (rng.random(len(self._ids)) >= splitting) | (halves[:, 0] == _PAD)
        halves[kept, 0], halves[kept, 1] = self._ids[kept], _PAD
        ids = halves[halves != _PAD]
        return np.split(ids, np.flatnonzero(ids == END)[:-1] + 1)


def _padded(rows: Sequence[Sequence[int] | Ids], device: torch.device) -> tuple[Tensor, Tensor]:
    # [time, batch] and [batch]
    ids = pad_sequence([torch.as_tensor(row) for row in rows], padding_value=_PAD).to(device)
    return ids, (ids != _PAD).sum(0)


class TranslateTraining:
    higher_is_better = True

    def __init__(
        self,
        recipe: TranslateRecipe,
        train: Sequence[data.Pair],
        dev: Sequence[data.Pair],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe, self._dev = recipe, dev[:_MAX_DEV_PAIRS]
        sources, targets = zip(*train, strict=True)
        if base:
            self.source = Vocabulary(base[SOURCE_FILE])
            self.target = Vocabulary(base[TARGET_FILE])
        else:
            self.source = Vocabulary.fit(sources, recipe.source_pieces, normalise=True)
            self.target = Vocabulary.fit(
                targets, recipe.target_pieces, normalise=False, characters=recipe.target_characters
            )
        encoded = [(self.source.encode(a), self.target.encode(b)) for a, b in train]
        kept = [pair for pair in encoded if max(map(len, pair)) <= recipe.max_sentence_pieces]
        if not kept:
            raise BadInput("every training pair is longer than max_sentence_pieces; raise it")
        self._sources = _Side([source for source, _ in kept], self.source)
        self._targets = _Side([target for _, target in kept], self.target)
        self.network = TranslateNetwork(recipe, self.source.size, self.target.size)
        self.summary = (
            f"{self.source.size:,} source and {self.target.size:,} target pieces; "
            f"{len(encoded) - len(kept):,} pairs left out as longer than max_sentence_pieces"
        )
        for source, side, vocabulary in (
            (recipe.vectors, self.network.encoder, self.source),
            (recipe.target_vectors, self.network.decoder, self.target),
        ):
            table = side.embedding.table
            self.summary += start_words(table, vocabulary.words(), source, recipe, bool(base))

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        sources = self._sources.sample(self._recipe.piece_splitting, rng)
        targets = self._targets.sample(self._recipe.piece_splitting, rng)
        lengths = np.maximum(*(np.array([len(ids) for ids in side]) for side in (sources, targets)))
        return [
            [(sources[row], targets[row]) for row in rows]
            for rows in length_buckets(lengths, self._recipe.batch_tokens, rng)
        ]

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        def hide_some(ids: Tensor) -> Tensor:
            hidden = torch.rand(ids.shape, device=device) < self._recipe.piece_dropout
            return torch.where((hidden & (ids != END)) | (ids == _PAD), UNKNOWN, ids)

        (sources, lengths), (targets, _) = (
            _padded(side, device) for side in zip(*batch, strict=True)
        )
        state, memory = self.network.encode(hide_some(sources), lengths)
        before = torch.cat([torch.full_like(targets[:1], END), targets[:-1]])
        y, _ = self.network.decoder(hide_some(before), state, memory)
        real = (targets.flatten() != _PAD).nonzero().squeeze(1)
        y, targets = y.flatten(0, 1).index_select(0, real), targets.flatten()[real]
        head = self.network.decoder.head
        return head_loss(y, head.weight, head.bias, targets, self._recipe.label_smoothing)

    def dev_score(self, device: torch.device) -> float:
        """BLEU under greedy search."""
        longest = self._recipe.max_sentence_pieces
        sources = [[*self.source.encode(pair.source)[:longest], END] for pair in self._dev]
        order = sorted(range(len(sources)), key=lambda row: len(sources[row]))
        texts: list[str] = []
        for start in range(0, len(order), 100):
            batch = _padded([sources[row] for row in order[start : start + 100]], device)
            texts += map(self.target.decode, self._greedy(*batch))
        references = [self._dev[row].target for row in order]
        return float(data.score(texts, references, chrf=False)["bleu"])

    def _greedy(self, sources: Tensor, lengths: Tensor) -> list[list[int]]:
        state, memory = self.network.encode(sources.clamp(min=0), lengths)
        steps = [torch.full_like(lengths, END)]
        going = torch.ones_like(lengths, dtype=torch.bool)
        while going.any() and len(steps) < 2 * len(sources) + 10:
            y, state = self.network.decoder(steps[-1][None], state, memory)
            steps.append(torch.where(going, self.network.decoder.head(y[0]).argmax(-1), END))
            going = steps[-1] != END
        return torch.stack(steps, 1).tolist()

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {SOURCE_FILE: self.source.data, TARGET_FILE: self.target.data}


prepare = TranslateTraining
