"""Trains a tagger: its batches, loss and dev score."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import eq

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.classification import ACCURACY, F1
from recurra.nn.batching import length_buckets
from recurra.tasks.tag import character_features, scheme
from recurra.tasks.tag.constraints import Constraints
from recurra.tasks.tag.data import split_long
from recurra.tasks.tag.network import TagNetwork
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.scores import entity_scores
from recurra.tasks.tag.segmenter_training import SegmenterTraining
from recurra.tasks.tag.sentence import Sentence
from recurra.text import word_features
from recurra.trainables.word_input import WordInput

_NO_LABEL = -100  # padding, or a step spent looking ahead
_UNSEEN_LABEL = -1  # a dev label that training never saw, which always counts as a miss
_NEIGHBOUR_CLASSES = 1000  # the commonest features; any other word counts as unknown


class _Encoded:
    """Sentences as tensors, shifted by the look-ahead."""

    def __init__(
        self,
        sentences: Sequence[Sentence],
        codec: word_features.WordCodec,
        label_sets: Sequence[Sequence[str]],  # the served labels, then each helper's
        recipe: TagRecipe,
    ) -> None:
        ids = [{label: i for i, label in enumerate(labels)} for labels in label_sets]
        steps: list[str | None] = []
        columns: list[list[int]] = [[] for _ in ids]
        lengths = []
        for sentence in sentences:
            steps += [*sentence.words, *[None] * recipe.lookahead]
            lengths.append(len(sentence.words) + recipe.lookahead)
            given = (sentence.labels, *sentence.auxiliary_labels)
            for column, known, labels in zip(columns, ids, given, strict=False):
                column += [_NO_LABEL] * recipe.lookahead
                column += [known.get(label, _UNSEEN_LABEL) for label in labels]
        features = torch.tensor(codec.encode(steps))
        self.lengths = np.array(lengths)
        self._features = torch.split(features, lengths)
        self._labels = torch.split(torch.tensor(columns).T, lengths)

    def batch(self, rows: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the padded features, lengths and labels of the sentences `rows`."""
        # features: [time, batch, width]; lengths: [batch]; labels: [time, batch, label sets]
        features = pad_sequence([self._features[row] for row in rows])
        labels = pad_sequence([self._labels[row] for row in rows], padding_value=_NO_LABEL)
        return features.to(device), torch.tensor(self.lengths[rows]).to(device), labels.to(device)


class TagTraining:
    """The `Trainable` of a tagger, with its auxiliary heads and any learned segmenter."""

    def __init__(
        self,
        recipe: TagRecipe,
        train: Sequence[Sentence],
        dev: Sequence[Sentence],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe = recipe
        train, dev = (split_long(part, recipe.max_sentence_tokens) for part in (train, dev))
        given = sorted({label for sentence in train for label in sentence.labels})
        prefixes = scheme.find_prefixes(given) if recipe.entities else ""
        if base:
            prefixes = word_features.WordCodec.from_bytes(base[word_features.FILE]).prefixes
        to_learn = given
        if prefixes and scheme.find_prefixes(given):
            to_learn = scheme.all_bioes(given)
            train, dev = (
                [one._replace(labels=scheme.as_bioes(one.labels)) for one in part]
                for part in (train, dev)
            )
        words = [word for sentence in train for word in sentence.words]
        self._words = WordInput(recipe, words, to_learn, base, prefixes)
        self.codec = self._words.codec
        labels = self.codec.labels
        if len(labels) < 2:
            raise BadInput(
                f"every training word has the label {labels[0]!r}; "
                "choose another column with --set label_column=..."
            )

        distinct = len(set(words))
        if len(given) > distinct and not recipe.word_column:
            raise BadInput(
                f"the training file has {len(labels)} labels for {distinct} distinct words, so its "
                "columns look swapped; name them with --set word_column=... --set label_column=..."
            )
        shown = " ".join(given[:20]) + " ..." * (len(given) > 20)
        self.summary = f"{distinct:,} distinct words, {len(given)} labels: {shown}"
        columns = zip(*(sentence.auxiliary_labels for sentence in train), strict=True)
        helper_labels = [sorted(set(chain.from_iterable(column))) for column in columns]
        self._train = _Encoded(train, self.codec, [labels, *helper_labels], recipe)
        self._dev = _Encoded(dev, self.codec, [labels], recipe)
        self._constraints = Constraints(labels) if prefixes else None
        self.dev_metric = F1 if self._constraints else ACCURACY
        self._weights = torch.ones(len(labels))
        if self._constraints:
            self._weights[self._constraints.outside] = recipe.outside_weight

        # Only the tagger is exported. The other heads give its layers more to learn from.
        self.tagger = TagNetwork(recipe, self._words)
        width = self.tagger.stack.outputs
        self._helpers = [nn.Linear(width, len(labels)) for labels in helper_labels]
        directions = width // recipe.hidden if recipe.neighbour_loss else 0
        self._neighbours = [nn.Linear(recipe.hidden, _NEIGHBOUR_CLASSES) for _ in range(directions)]
        self.network = nn.ModuleList([self.tagger, *self._helpers, *self._neighbours])
        self._segmenter, self._dev_sentences = SegmenterTraining.start(recipe, train, base), dev
        if self._segmenter:
            self.network.add_module("segmenter", self._segmenter.modules)
            raws = sum(sentence.raw is not None for sentence in train)
            self.summary += f"; learning to split text from {raws:,} raw sentences"
        self.summary += self._words.summary

    def batches(self, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        return length_buckets(self._train.lengths, self._recipe.batch_tokens, rng)

    def loss(self, batch: NDArray[np.int64], device: torch.device) -> Tensor:
        recipe, tagger = self._recipe, self.tagger
        features, lengths, labels = self._train.batch(batch, device)
        layers = tagger.stack.each_layer(tagger.embed(self._words.token_dropout(features)), lengths)
        top, labels = tagger.dropout(layers[-1]).flatten(0, 1), labels.flatten(0, 1)
        logits, weights = tagger.head(top).float(), self._weights.to(device)
        loss = cross_entropy(logits, labels[:, 0], weights, label_smoothing=recipe.label_smoothing)
        for column, head in enumerate(self._helpers, 1):
            loss = loss + recipe.helper_loss * cross_entropy(head(top).float(), labels[:, column])
        if self._neighbours and len(features) > 1:
            neighbour_loss = self._neighbour_loss(
                tagger.dropout(layers[0]), features[..., 0], lengths
            )
            loss = loss + recipe.neighbour_loss * neighbour_loss
        return loss + self._segmenter.loss(batch, device) if self._segmenter else loss

    def _neighbour_loss(self, first_layer: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """Return a language-model loss: each direction of the first layer predicts its next
        word."""
        ids = torch.where(ids < _NEIGHBOUR_CLASSES, ids, 0).long()
        pairs = torch.arange(1, len(ids), device=ids.device)[:, None] < lengths
        earlier, later = slice(None, -1), slice(1, None)
        sides = torch.split(first_layer, self._recipe.hidden, -1)
        ways = zip(self._neighbours, sides, [(earlier, later), (later, earlier)], strict=False)
        losses = [
            cross_entropy(head(side[here][pairs]).float(), ids[there][pairs])
            for head, side, (here, there) in ways
        ]
        return torch.stack(losses).sum()

    def dev_score(self, device: torch.device) -> float:
        """Return accuracy or entity F1, multiplied by any segmenter's accuracy."""
        predicted: list[list[int]] = []
        gold: list[list[int]] = []
        for rows in length_buckets(self._dev.lengths, 4000, np.random.default_rng(0)):
            features, lengths, labels = self._dev.batch(rows, device)
            labelled, labels = labels[..., 0].T != _NO_LABEL, labels[..., 0].T
            logits = self.tagger(features, lengths).transpose(0, 1)[labelled].cpu().numpy()
            best, sizes = logits.argmax(1), labelled.sum(1).tolist()
            if self._constraints:
                self._constraints.repair(logits, best, np.empty(len(best)), sizes)
            predicted += [part.tolist() for part in np.split(best, np.cumsum(sizes)[:-1])]
            gold += [part.tolist() for part in torch.split(labels[labelled], sizes)]
        if self._constraints:
            names = [*self.codec.labels, "S-"]  # the last is for _UNSEEN_LABEL
            sides = ([[names[i] for i in ids] for ids in side] for side in (predicted, gold))
            score = float(entity_scores(*sides)["f1"])
        else:
            score = 100 * sum(map(eq, chain(*predicted), chain(*gold))) / sum(map(len, gold))
        if self._segmenter:
            score *= max(1.0, self._segmenter.dev_score(self._dev_sentences, device)) / 100
        return score

    def graphs(self) -> dict[str, GraphSpec]:
        more = {"segmenter": self._segmenter.network.graph()} if self._segmenter else {}
        return self.tagger.graphs() | more

    def codec_files(self) -> dict[str, bytes]:
        files = {word_features.FILE: self.codec.to_bytes()}
        if self._segmenter:
            files[character_features.FILE] = self._segmenter.codec.to_bytes()
        return files
