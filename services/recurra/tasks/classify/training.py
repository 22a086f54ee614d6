"""Training a text classifier: tokenising and encoding its examples."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from recurra.core.errors import BadInput
from recurra.tasks.classify.data import Example
from recurra.tasks.classify.recipe import ClassifyRecipe
from recurra.text import segmentation, word_features
from recurra.trainables.classifier import MAX_TRAINING_STEPS, ClassifierTraining, EncodedSequences
from recurra.trainables.pooling_network import ClassifyNetwork
from recurra.trainables.word_input import WordInput


def _tokenise(examples: Sequence[Example]) -> list[tuple[list[str], str]]:
    """Return each text's words with its label, leaving out texts with no words."""
    texts = [(segmentation.words_of(text), label) for text, label in examples]
    if not (texts := [pair for pair in texts if pair[0]]):
        raise BadInput("no text has any words")
    return texts


class ClassifyTraining(ClassifierTraining):
    """The text classifier's `Trainable`."""

    def __init__(
        self,
        recipe: ClassifyRecipe,
        train: Sequence[Example],
        dev: Sequence[Example],
        base: Mapping[str, bytes] | None = None,
    ):
        super().__init__(recipe, [example.label for example in train])
        texts, dev_texts = _tokenise(train), _tokenise(dev)
        long = sum(len(text) > MAX_TRAINING_STEPS for text, _ in texts)
        texts, dev_texts = (
            [(t[:MAX_TRAINING_STEPS], c) for t, c in part] for part in (texts, dev_texts)
        )
        self._words = WordInput(
            recipe, [word for text, _ in texts for word in text], self.classes, base
        )
        self.codec = self._words.codec
        self._train, self._dev = map(self.encoded, (texts, dev_texts))
        self.network = ClassifyNetwork(
            recipe, self._words.embedding, self.codec.width, len(self.codec.labels)
        )
        if long:
            self.summary += (
                f"; {long:,} texts are learned from their first {MAX_TRAINING_STEPS:,} words"
            )
        self.summary += self._words.summary

    def encoded(self, texts: Sequence[tuple[list[str], str]]) -> EncodedSequences:
        """Encode tokenised, labelled texts with the model's vocabulary."""
        features = torch.tensor(self.codec.encode([word for text, _ in texts for word in text]))
        sequences = torch.split(features, [len(text) for text, _ in texts])
        return EncodedSequences(
            sequences, [label for _, label in texts], self.codec.labels, self._recipe
        )

    def _token_dropout(self, features: Tensor) -> Tensor:
        return self._words.token_dropout(features)

    def codec_files(self) -> dict[str, bytes]:
        """Return the vocabulary's file, which is stored with the model."""
        return {word_features.FILE: self.codec.to_bytes()}
