"""Converts lines to token ids and ids to text, in words, subwords or characters."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, repeat

from recurra.tasks.generate.recipe import GenerateRecipe
from recurra.text.subwords import END, UNKNOWN, Vocabulary

_WORDS_FILE, _SUBWORDS_FILE = "words.json", "pieces.spm"
_UNKNOWN_WORD, _LINE_END = "<unk>", "</s>"
_WORD = re.compile(r"\S+")


class Codec(ABC):
    """A language model's tokeniser. A line break is the token `END`."""

    files: dict[str, bytes]  # to store with the model
    names: list[str]  # of each id
    token_bytes: list[bytes]  # what each id adds to the text
    adds_spaces: bool  # whether each word is written with a space, which a line's first must drop

    def encode(self, line: str) -> list[int]:
        """Return a line's token ids, with `END` last if it has a line break."""
        body = line.removesuffix("\n")
        return self._encode(body) if body == line else [*self._encode(body.removesuffix("\r")), END]

    def spans(self, line: str, ids: Sequence[int]) -> list[tuple[int, int]]:
        """Return the span in `line` of each of its `ids`."""
        if not ids or ids[-1] != END:
            return self._spans(line, ids)
        return [*self._spans(line, ids[:-1]), (len(line.removesuffix("\n")), len(line))]

    @abstractmethod
    def words(self) -> Mapping[str, int]:
        """Return the ids that a pretrained word vector could initialise, by their word."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _spans(self, text: str, ids: Sequence[int]) -> list[tuple[int, int]]: ...


class _WordCodec(Codec):
    """Splits at white space. A word outside the vocabulary is `UNKNOWN`."""

    adds_spaces = True

    def __init__(self, data: bytes) -> None:
        self.files, self.names = {_WORDS_FILE: data}, [_UNKNOWN_WORD, _LINE_END, *json.loads(data)]
        self.token_bytes = [f" {name}".encode() for name in self.names]
        self.token_bytes[END] = b"\n"
        self._ids = {word: i for i, word in enumerate(self.names) if i > END}

    def words(self) -> Mapping[str, int]:
        return self._ids

    def _encode(self, text: str) -> list[int]:
        return list(map(self._ids.get, text.split(), repeat(UNKNOWN)))

    def _spans(self, text: str, ids: Sequence[int]) -> list[tuple[int, int]]:
        return list(map(re.Match.span, _WORD.finditer(text)))


class _SubwordCodec(Codec):
    """Uses SentencePiece subwords or characters, which reproduce the text exactly."""

    adds_spaces = False

    def __init__(self, data: bytes) -> None:
        self._vocabulary = vocabulary = Vocabulary(data)
        self.files, self.names = {_SUBWORDS_FILE: data}, vocabulary.subwords
        self.token_bytes = list(vocabulary.token_bytes)
        self.token_bytes[END] = b"\n"
        # A character that is spelled in bytes belongs to the first of them.
        self._lengths = [sum(byte & 0xC0 != 0x80 for byte in one) for one in self.token_bytes]

    def words(self) -> Mapping[str, int]:
        return self._vocabulary.words()

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def _spans(self, text: str, ids: Sequence[int]) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(map(self._lengths.__getitem__, ids), initial=0)))


def fit(lines: Sequence[str], recipe: GenerateRecipe) -> Codec:
    """Build the codec of the recipe's `units` from the training lines."""
    if recipe.units == "words":
        counts = Counter(word for line in lines for word in line.split())
        del counts[_UNKNOWN_WORD]
        common = counts.most_common(recipe.max_words - 2)
        kept = [word for word, count in common if count >= recipe.min_count]
        return _WordCodec(json.dumps(kept, ensure_ascii=False, separators=(",", ":")).encode())
    bodies = [line.removesuffix("\n") for line in lines]
    characters = recipe.units == "characters"
    size = 200_000 if characters else recipe.pieces
    fitted = Vocabulary.fit(bodies, size, normalise=False, characters=characters, exact=True)
    return _SubwordCodec(fitted.data)


def load(files: Mapping[str, bytes]) -> Codec:
    """Load the codec from a stored model's files."""
    if _WORDS_FILE in files:
        return _WordCodec(files[_WORDS_FILE])
    return _SubwordCodec(files[_SUBWORDS_FILE])
