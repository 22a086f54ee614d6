"""Converts words to feature ids, and label ids to labels, for training and serving alike.

A word is the sum of its features' embeddings, so one never seen still has its affixes and shape:

    "Tagging" -> w:tagging  x:Xxx  p1:t p2:ta p3:tag  s1:g s2:ng s3:ing s4:ging s5:gging

Stored models depend on these definitions, so changing one needs a new model format.
"""

import json
import re
import struct
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recurra.text.word_cache import WordCache

FILE = "codec.json"

# Ids 0 to width - 1 stand for an unknown feature in that slot. Then come the id that follows
# the end of a sentence, and the known features.
_FEATURES_PER_WORD = 10
_DIGIT = re.compile(r"\d")
_REPEATS = re.compile(r"(.)\1{2,}", re.DOTALL)
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")
_SHAPE_OF = {"Lu": "X", "Lt": "X", "Ll": "x", "Lo": "o", "Lm": "o", "Nd": "0", "So": "*"}


def identity_feature(word: str) -> str:
    """Return the feature that stands for the word itself, as against its shape and affixes."""
    return _features(word, False)[0]


def _features(word: str, subwords: bool) -> list[str]:
    """Return a word's normalised form and, with `subwords`, its shape, prefixes and suffixes."""
    word = unicodedata.normalize("NFC", word).translate(_PLAIN_QUOTES)
    plain = _DIGIT.sub("0", word.lower())
    if not subwords:
        return [f"w:{plain}"]
    shape = "".join([_SHAPE_OF.get(unicodedata.category(c), c) for c in word[:32]])
    return [
        f"w:{plain}",
        "x:" + _REPEATS.sub(r"\1\1", shape)[:6],
        f"p1:{plain[:1]}",
        f"p2:{plain[:2]}",
        f"p3:{plain[:3]}",
        f"s1:{plain[-1:]}",
        f"s2:{plain[-2:]}",
        f"s3:{plain[-3:]}",
        f"s4:{plain[-4:]}",
        f"s5:{plain[-5:]}",
    ]


class WordCodec:
    """The feature and label vocabularies of a model that reads words.

    An entity tagger's network always predicts BIOES `labels`. `prefixes` are the letters that the
    training file uses for B, I, E and S, and `output_labels` are the labels in that scheme.
    """

    def __init__(
        self, features: list[str], labels: list[str], subwords: bool, prefixes: str = ""
    ) -> None:
        self.features, self.labels, self.subwords = features, labels, subwords
        self.prefixes = prefixes
        renamed = dict(zip("BIES", prefixes, strict=False))
        in_scheme = [(renamed.get(one[0], one[0]) + one[1:]).removesuffix("-") for one in labels]
        self.output_labels = in_scheme if prefixes else labels
        self.width = _FEATURES_PER_WORD if subwords else 1
        self.size = self.width + 1 + len(features)
        self.ids = {feature: i for i, feature in enumerate(features, self.width + 1)}
        self._pack = struct.Struct(f"{self.width}i").pack
        self._packed = WordCache(self._encode_one).__getitem__

    @classmethod
    def fit(
        cls,
        words: Iterable[str],
        labels: Iterable[str],
        *,
        prefixes: str,
        subwords: bool,
        max_features: int,
        min_count: int,
    ) -> Self:
        """Build a codec from the commonest features of `words`.

        An affix counts once for each distinct word that has it.
        """
        counts: Counter[str] = Counter()
        affixes: set[tuple[str, str]] = set()
        for word, count in Counter(words).items():
            features = _features(word, subwords)
            counts.update(dict.fromkeys(features[:2], count))
            affixes.update((affix, features[0]) for affix in features[2:])
        counts.update(affix for affix, _ in affixes)
        ranked = sorted(counts, key=lambda feature: (-counts[feature], feature))[:max_features]
        kept = [feature for feature in ranked if counts[feature] >= min_count]
        return cls(kept, sorted(set(labels)), subwords, prefixes)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load a codec from the contents of its `FILE`."""
        return cls(**json.loads(data))

    def to_bytes(self) -> bytes:
        """Serialise the codec as the contents of its `FILE`."""
        fields = {"features": self.features, "labels": self.labels, "subwords": self.subwords}
        fields |= {"prefixes": self.prefixes}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    def encode(self, words: Sequence[str | None]) -> NDArray[np.int32]:
        """Return feature ids, [words, width]. `None` is a step past the end of a sentence."""
        packed = b"".join(map(self._packed, words))
        return np.frombuffer(packed, np.int32).reshape(-1, self.width)

    def decode(self, ids: NDArray[np.int64]) -> list[str]:
        """Return the output label of each label id."""
        return list(map(self.output_labels.__getitem__, ids.tolist()))

    def _encode_one(self, word: str | None) -> bytes:
        """Return one word's feature ids as packed int32, which join faster than arrays do."""
        if word is None:
            return self._pack(*[self.width] * self.width)
        return self._pack(*map(self.ids.get, _features(word, self.subwords), range(self.width)))
