"""Trains a translator: its batches, loss and dev score."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.bleu import BLEU, translation_scores
from recurra.nn.batching import length_buckets
from recurra.tasks.translate import data
from recurra.tasks.translate.network import TranslateNetwork
from recurra.tasks.translate.recipe import SOURCE_VOCABULARY_FILE, TranslateRecipe
from recurra.text.subwords import END, TARGET_FILE, Vocabulary
from recurra.trainables import seq2seq
from recurra.trainables.pretrained import init_word_embedding
from recurra.trainables.seq2seq import PAD, greedy, padded, target_loss, token_dropout

_MAX_DEV_PAIRS = 1000  # for choosing the epoch; the published score takes them all

Ids = NDArray[np.int64]
Batch = list[tuple[Ids, Ids]]  # sources and targets, each with END last


class _Corpus:
    """One language's sentences as subword ids, end to end, with each subword's split in two."""

    def __init__(self, sentences: Sequence[list[int]], vocabulary: Vocabulary) -> None:
        self._ids = np.fromiter(chain.from_iterable([*ids, END] for ids in sentences), np.int64)
        known = {subword: i for i, subword in enumerate(vocabulary.subwords)}
        self._halves = np.full((vocabulary.size, 2), PAD)
        for subword, i in known.items():
            parts = [(subword[:at], subword[at:]) for at in range(1, len(subword))]
            cuts = [(known[a], known[b]) for a, b in parts if a in known and b in known]
            # The commonest subwords have the lowest ids, and rare single characters the highest.
            self._halves[i] = min(cuts, key=sum, default=(PAD, PAD))

    def sample(self, rate: float, rng: np.random.Generator) -> list[Ids]:
        """Return the sentences with each subword split in two with probability `rate`.

        Like BPE-dropout, this teaches the network how words are spelled.
        """
        halves = self._halves[self._ids]
        kept = (rng.random(len(self._ids)) >= rate) | (halves[:, 0] == PAD)
        halves[kept, 0], halves[kept, 1] = self._ids[kept], PAD
        ids = halves[halves != PAD]
        return np.split(ids, np.flatnonzero(ids == END)[:-1] + 1)


class TranslateTraining:
    """The `Trainable` of a translator."""

    dev_metric = BLEU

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
            self.source = Vocabulary(base[SOURCE_VOCABULARY_FILE])
        else:
            self.source = Vocabulary.fit(sources, recipe.source_pieces, normalise=True)
        self.target = seq2seq.target_vocabulary(recipe, targets, base)
        encoded = [(self.source.encode(a), self.target.encode(b)) for a, b in train]
        kept = [pair for pair in encoded if max(map(len, pair)) <= recipe.max_sentence_pieces]
        if not kept:
            raise BadInput("every training pair is longer than max_sentence_pieces; raise it")
        self._sources = _Corpus([source for source, _ in kept], self.source)
        self._targets = _Corpus([target for _, target in kept], self.target)
        self.network = TranslateNetwork(recipe, self.source.size, self.target.size)
        self.summary = (
            f"{self.source.size:,} source and {self.target.size:,} target subwords; "
            f"{len(encoded) - len(kept):,} pairs left out as longer than max_sentence_pieces"
        )
        for source, side, vocabulary in (
            (recipe.vectors, self.network.encoder, self.source),
            (recipe.target_vectors, self.network.decoder, self.target),
        ):
            table, words = side.embedding.table, vocabulary.words()
            self.summary += init_word_embedding(table, words, source, recipe, bool(base))

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        sources = self._sources.sample(self._recipe.piece_splitting, rng)
        targets = self._targets.sample(self._recipe.piece_splitting, rng)
        lengths = np.maximum(*(np.array([len(ids) for ids in side]) for side in (sources, targets)))
        return [
            [(sources[row], targets[row]) for row in rows]
            for rows in length_buckets(lengths, self._recipe.batch_tokens, rng)
        ]

    def loss(self, batch: Batch, device: torch.device) -> Tensor:
        sources, lengths = padded([source for source, _ in batch], device)
        targets, _ = padded([target for _, target in batch], device)
        sources = token_dropout(sources, self._recipe.piece_dropout)
        state, memory = self.network.encode(sources, lengths)
        return target_loss(self.network.decoder, state, memory, targets, self._recipe)

    def dev_score(self, device: torch.device) -> float:
        """Return BLEU under greedy search."""
        longest = self._recipe.max_sentence_pieces
        sources = [[*self.source.encode(pair.source)[:longest], END] for pair in self._dev]
        order = sorted(range(len(sources)), key=lambda row: len(sources[row]))
        texts: list[str] = []
        for start in range(0, len(order), 100):
            ids, lengths = padded([sources[row] for row in order[start : start + 100]], device)
            state, memory = self.network.encode(ids.clamp(min=0), lengths)
            outputs = greedy(self.network.decoder, state, memory, 2 * len(ids) + 10)
            texts += map(self.target.decode, outputs)
        references = [self._dev[row].target for row in order]
        return float(translation_scores(texts, references, chrf=False)["bleu"])

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {SOURCE_VOCABULARY_FILE: self.source.data, TARGET_FILE: self.target.data}
