"""The tagger's side of training: batches, loss and dev score."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.nn.batching import length_buckets
from recurra.tasks.tag import codec
from recurra.tasks.tag.data import Sentence, cut
from recurra.tasks.tag.network import TagNetwork
from recurra.tasks.tag.recipe import TagRecipe

_NO_LABEL = -100  # padding, or a step spent looking ahead
_UNSEEN_LABEL = -1  # a dev label that training never saw, which always counts as a miss
_NEIGHBOUR_CLASSES = 1000  # the commonest features; any other word counts as unknown


class _Encoded:
    """Sentences as tensors, cut to the maximum length and shifted by the look-ahead."""

    def __init__(
        self,
        sentences: Sequence[Sentence],
        by: codec.TagCodec,
        label_sets: Sequence[Sequence[str]],  # the served labels, then each helper's
        recipe: TagRecipe,
    ) -> None:
        ids = [{label: i for i, label in enumerate(labels)} for labels in label_sets]
        words: list[str | None] = []
        columns: list[list[int]] = [[] for _ in ids]
        lengths = []
        for sentence in cut(sentences, recipe.max_sentence_tokens):
            words += [*sentence.words, *[None] * recipe.lookahead]
            lengths.append(len(sentence.words) + recipe.lookahead)
            given = (sentence.labels, *sentence.helpers)
            for column, known, labels in zip(columns, ids, given, strict=False):
                column += [_NO_LABEL] * recipe.lookahead
                column += [known.get(label, _UNSEEN_LABEL) for label in labels]
        features = torch.tensor(by.encode(words))
        self.lengths = np.array(lengths)
        self.feature_counts = torch.bincount(features.flatten(), minlength=by.size)
        self._features = torch.split(features, lengths)
        self._labels = torch.split(torch.tensor(columns).T, lengths)

    def batch(self, rows: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        # features: [time, batch, width]; lengths: [batch]; labels: [time, batch, label sets]
        features = pad_sequence([self._features[row] for row in rows])
        labels = pad_sequence([self._labels[row] for row in rows], padding_value=_NO_LABEL)
        return features.to(device), torch.tensor(self.lengths[rows]).to(device), labels.to(device)


class TagTraining:
    def __init__(
        self,
        recipe: TagRecipe,
        train: Sequence[Sentence],
        dev: Sequence[Sentence],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe = recipe
        given = {label for sentence in train for label in sentence.labels}
        if base:
            self.codec = codec.TagCodec.from_bytes(base[codec.FILE])
        else:
            self.codec = codec.TagCodec.fit(
                chain.from_iterable(sentence.words for sentence in train),
                given,
                subwords=recipe.subwords,
                max_features=recipe.max_features,
                min_count=recipe.min_count,
            )
        labels = self.codec.labels
        if new := sorted(given.difference(labels)):
            raise BadInput(
                f"fine-tuning keeps the model's labels, and {new[0]!r} is not among them"
            )
        if len(labels) < 2:
            raise BadInput(
                f"every training word has the label {labels[0]!r}; "
                "choose another column with --set label_column=..."
            )

        distinct = len({word for sentence in train for word in sentence.words})
        if len(given) > distinct and not recipe.word_column:
            raise BadInput(
                f"the training file has {len(labels)} labels for {distinct} distinct words, so its "
                "columns look swapped; name them with --set word_column=... --set label_column=..."
            )
        shown = " ".join(labels[:20]) + " ..." * (len(labels) > 20)
        self.summary = f"{distinct:,} distinct words, {len(labels)} labels: {shown}"
        columns = zip(*(sentence.helpers for sentence in train), strict=True)
        helper_labels = [sorted(set(chain.from_iterable(column))) for column in columns]
        self._train = _Encoded(train, self.codec, [labels, *helper_labels], recipe)
        self._dev = _Encoded(dev, self.codec, [labels], recipe)
        counts = self._train.feature_counts
        self._rarity = recipe.rare_count / (recipe.rare_count + counts.clamp(min=1))

        # Only the tagger is exported. The other heads give its layers more to learn from.
        self.tagger = TagNetwork(recipe, self.codec)
        width = self.tagger.stack.outputs
        self._helpers = [nn.Linear(width, len(labels)) for labels in helper_labels]
        directions = width // recipe.hidden if recipe.neighbour_loss else 0
        self._neighbours = [nn.Linear(recipe.hidden, _NEIGHBOUR_CLASSES) for _ in range(directions)]
        self.network = nn.ModuleList([self.tagger, *self._helpers, *self._neighbours])

    def batches(self, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        return length_buckets(self._train.lengths, self._recipe.batch_tokens, rng)

    def loss(self, batch: NDArray[np.int64], device: torch.device) -> Tensor:
        recipe, tagger = self._recipe, self.tagger
        features, lengths, labels = self._train.batch(batch, device)
        layers = tagger.stack.each_layer(tagger.embed(self._hide_some(features)), lengths)
        top, labels = tagger.dropout(layers[-1]).flatten(0, 1), labels.flatten(0, 1)
        smoothing = recipe.label_smoothing
        loss = cross_entropy(tagger.head(top).float(), labels[:, 0], label_smoothing=smoothing)
        for column, head in enumerate(self._helpers, 1):
            loss = loss + recipe.helper_loss * cross_entropy(head(top).float(), labels[:, column])
        if self._neighbours and len(features) > 1:
            guessing = self._neighbour_loss(tagger.dropout(layers[0]), features[..., 0], lengths)
            loss = loss + recipe.neighbour_loss * guessing
        return loss

    def _hide_some(self, features: Tensor) -> Tensor:
        """Make features unknown at random. A word loses its rare ones together, as a new word
        would."""
        device = features.device
        hidden = torch.rand(features.shape, device=device) < self._recipe.feature_dropout
        chance = torch.rand(*features.shape[:2], 1, device=device)
        hidden |= chance < self._rarity.to(device)[features]
        return torch.where(hidden, torch.arange(self.codec.width, device=device).int(), features)

    def _neighbour_loss(self, first_layer: Tensor, words: Tensor, lengths: Tensor) -> Tensor:
        """Each direction of the first layer predicts the word that it will read next."""
        words = torch.where(words < _NEIGHBOUR_CLASSES, words, 0).long()
        pairs = torch.arange(1, len(words), device=words.device)[:, None] < lengths
        earlier, later = slice(None, -1), slice(1, None)
        sides = torch.split(first_layer, self._recipe.hidden, -1)
        ways = zip(self._neighbours, sides, [(earlier, later), (later, earlier)], strict=False)
        losses = [
            cross_entropy(head(side[here][pairs]).float(), words[there][pairs])
            for head, side, (here, there) in ways
        ]
        return torch.stack(losses).sum()

    def dev_score(self, device: torch.device) -> float:
        right = total = 0
        for rows in length_buckets(self._dev.lengths, 4000, np.random.default_rng(0)):
            features, lengths, labels = self._dev.batch(rows, device)
            right += int((self.tagger(features, lengths).argmax(-1) == labels[..., 0]).sum())
            total += int((labels != _NO_LABEL).sum())
        return 100 * right / total

    def graphs(self) -> dict[str, GraphSpec]:
        return self.tagger.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {codec.FILE: self.codec.to_bytes()}


prepare = TagTraining
