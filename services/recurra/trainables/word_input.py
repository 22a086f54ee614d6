"""The training side of word features: fitting the codec, its embedding, and token dropout."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from recurra.core.errors import BadInput
from recurra.nn.embedding import OneHot, SummedEmbedding
from recurra.recipes.text import WordRecipe
from recurra.text.word_features import FILE, WordCodec, identity_feature
from recurra.trainables.pretrained import Vectors, init_embedding, load_vectors

_MAX_ONE_HOT = 2000


class WordInput:
    """A model's word codec and embedding, fitted to the training words or taken from `base`.

    `base` holds the codec files of a model to fine-tune. `summary` is a clause for the run's
    summary.
    """

    def __init__(
        self,
        recipe: WordRecipe,
        words: Sequence[str],
        labels: Iterable[str],
        base: Mapping[str, bytes] | None,
        prefixes: str = "",
    ) -> None:
        self._dropout, label_set = recipe.feature_dropout, set(labels)
        vectors: Vectors = {}
        if base:
            codec = WordCodec.from_bytes(base[FILE])
        else:
            limit = recipe.max_features
            if recipe.one_hot:
                limit = min(limit, _MAX_ONE_HOT)
            codec = WordCodec.fit(
                words,
                label_set,
                prefixes=prefixes,
                subwords=recipe.subwords,
                max_features=limit,
                min_count=recipe.min_count,
            )
            if recipe.vectors:  # a word with a vector is known, even if training never shows it
                room, seen = limit - len(codec.features), set(map(identity_feature, set(words)))
                vectors = load_vectors(recipe.vectors, seen, identity_feature, room)
                new = [feature for feature in vectors if feature not in codec.ids]
                new.sort(key=lambda feature: feature not in seen)  # training words first
                features = codec.features + new[:room]
                codec = WordCodec(features, codec.labels, codec.subwords, prefixes)
        if unknown := sorted(label_set.difference(codec.labels)):
            raise BadInput(
                f"fine-tuning keeps the model's labels, and {unknown[0]!r} is not among them"
            )

        self.codec, self.summary = codec, ""
        self.embedding: OneHot | SummedEmbedding = OneHot(codec.size)
        by_row = {codec.ids[name]: vector for name, vector in vectors.items() if name in codec.ids}
        if not recipe.one_hot:
            self.embedding = SummedEmbedding(codec.size, recipe.embedding)
            nn.init.normal_(self.embedding.weight, std=0.2)
            if recipe.vectors:
                self.summary = init_embedding(self.embedding, by_row, recipe.freeze_vectors)
        counts = torch.bincount(torch.tensor(codec.encode(words)).flatten(), minlength=codec.size)
        self._rare_dropout = recipe.rare_count / (recipe.rare_count + counts.clamp(min=1))
        self._rare_dropout[list(by_row)] = 0

    def token_dropout(self, features: Tensor) -> Tensor:
        """Replace feature ids, [time, batch, width], with their unknown ids at random.

        A word loses its rare features together, as an unseen word would.
        """
        device = features.device
        dropped = torch.rand(features.shape, device=device) < self._dropout
        draws = torch.rand(*features.shape[:2], 1, device=device)
        dropped |= draws < self._rare_dropout.to(device)[features]
        return torch.where(dropped, torch.arange(self.codec.width, device=device).int(), features)
