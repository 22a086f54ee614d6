"""What a task provides: its data, serving and training sides."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from recurra.api.decoding import Decoding
from recurra.io.downloads import file_name
from recurra.kinds.chunks import Data
from recurra.kinds.passages import Passage
from recurra.kinds.results import Result
from recurra.kinds.tensors import Tensors
from recurra.kinds.tokens import Token
from recurra.kinds.utterances import Utterance
from recurra.kinds.verdicts import Verdict

if TYPE_CHECKING:
    from recurra.engine.pipeline import Pipeline
    from recurra.recipes.base import Recipe
    from recurra.runtime.loader import Loader
    from recurra.trainables.base import Trainable

_COMPRESSED = re.compile(r"(\.(gz|bz2|xz|lzma|zip|zst|lz4))+$", re.IGNORECASE)

Scores = dict[str, float | str]


class Predict(Protocol):
    def __call__(self, inputs: Iterable[Data], /, *, decoding: Decoding = ...) -> list[Result]: ...


class Input(NamedTuple):
    """One input from a user's file, and how to write its result in keeping with that file."""

    data: Data | Callable[[], Data]  # a whole file is read only when its turn comes
    render: Callable[[Result], str]
    place: str = ""  # how an error names it, such as FILE:LINE

    def load(self) -> Data:
        return self.data() if callable(self.data) else self.data


class Pack(NamedTuple):
    """The files that a trainer needs for one source of examples."""

    source: str  # as the trainer is to read it
    files: Iterable[tuple[str, str | bytes]]  # each one's name there, and its source here or bytes
    overrides: Sequence[str] = ()  # of the recipe, for files that were written anew

    @classmethod
    def of(cls, sources: Sequence[str], folder: str) -> "Pack":
        """Files that name no others. They are sent decompressed."""
        plain = [re.sub(r"[^\w.-]", "_", file_name(source))[-100:] for source in sources]
        names = [f"{folder}/{n}-{_COMPRESSED.sub('', name)}" for n, name in enumerate(plain, 1)]
        return cls(",".join(names), list(zip(names, sources, strict=True)))


class DataSide(Protocol):
    """`data.py`: a user's files. It needs only the base install.

    It may also have `hold_out(examples, dev, recipe)`, which gives the examples to train on and
    those for dev, or None for a random split; `read_chunks(source, recipe)`, if its streams are
    not a file's text as it comes; `pack_start(recipe)`, for what else training from nothing needs;
    and `plot(examples, predict, path)`.
    """

    RECIPE: type["Recipe"]
    ANSWER: type[Token | Passage | Utterance | Verdict | Tensors]
    FLUSHES_LINES: bool  # whether `recurra stream` must, for a line to be an input

    def read_examples(
        self, source: str, recipe: Any, *, training: bool = False
    ) -> Sequence[Any]: ...

    def read_inputs(self, source: str, recipe: Any) -> Iterator[Input]: ...

    def pack(self, source: str, recipe: Any, folder: str) -> Pack: ...

    def evaluate(self, examples: Sequence[Any], predict: Predict) -> Scores:
        """The scores by name. The first decides whether int8 is served, so `metrics/direction.py`
        must give its direction."""


class ServingSide(Protocol):
    """`pipeline.py`: it never imports torch."""

    def load(self, loader: "Loader") -> "Pipeline": ...


class TrainingSide(Protocol):
    """`training.py`. It may also have `fit_preprocessing`, which gives its arguments again
    once the training examples have decided the rest of the recipe."""

    def prepare(
        self,
        recipe: Any,
        train: Sequence[Any],
        dev: Sequence[Any],
        base: Mapping[str, bytes] | None,
    ) -> "Trainable":
        """To fine-tune a model, `base` holds its files, and its codec is kept."""
