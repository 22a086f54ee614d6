"""`Task`, the one interface through which the rest of Recurra uses a task, and its value types."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from recurra.api.decoding import Decoding
from recurra.api.model_info import Usage
from recurra.io.downloads import file_name
from recurra.kinds.base import InputKind, ResultKind
from recurra.kinds.chunks import Chunk, Data
from recurra.kinds.image import Image
from recurra.kinds.results import Result
from recurra.metrics.base import Metric, Scores
from recurra.recipes.base import Recipe

if TYPE_CHECKING:
    from recurra.engine.pipeline import Pipeline
    from recurra.runtime.loader import Loader
    from recurra.trainables.base import Trainable

RecipeT = TypeVar("RecipeT", bound=Recipe)
ExampleT = TypeVar("ExampleT")

PipelineFactory = Callable[["Loader"], "Pipeline"]
# Its arguments are those of `Task.make_trainable`.
TrainableFactory = Callable[
    [RecipeT, Sequence[ExampleT], Sequence[ExampleT], Mapping[str, bytes] | None], "Trainable"
]

_COMPRESSION_SUFFIX = re.compile(r"(\.(gz|bz2|xz|lzma|zip|zst|lz4))+$", re.IGNORECASE)


class Predict(Protocol):
    """A function that runs one model on whole inputs, and returns their results in order."""

    def __call__(self, inputs: Iterable[Data], /, *, decoding: Decoding = ...) -> list[Result]: ...


class Input(NamedTuple):
    """One input from a user's file, and how to write its result in that file's format."""

    data: Data | Callable[[], Data]  # a function, where a whole file should be read only when sent
    render: Callable[[Result], str]
    place: str = ""  # how an error names the input, such as FILE:LINE

    def load(self) -> Data:
        """Return the input's data, reading its file if that was deferred."""
        return self.data() if callable(self.data) else self.data


class Pack(NamedTuple):
    """The files to upload so that a remote trainer can read one source of examples."""

    source: str  # the path that the trainer reads, within the upload
    files: Iterable[tuple[str, str | bytes]]  # (path in the upload, local source or content)
    overrides: Sequence[str] = ()  # KEY=VALUE recipe settings, for files that were rewritten

    @classmethod
    def of(cls, sources: Sequence[str], folder: str) -> "Pack":
        """Pack files that refer to no other files. They are uploaded decompressed."""
        safe = [re.sub(r"[^\w.-]", "_", file_name(source))[-100:] for source in sources]
        names = [f"{folder}/{n}-{_COMPRESSION_SUFFIX.sub('', s)}" for n, s in enumerate(safe, 1)]
        return cls(",".join(names), list(zip(names, sources, strict=True)))


class Task(ABC, Generic[RecipeT, ExampleT]):
    """What a task declares and provides, generic in its recipe and its labelled example.

    A task's `task.py` needs only the base install, because clients use it to read files. So it
    imports its pipeline (ONNX Runtime) and its training code (PyTorch) only inside methods.
    """

    recipe_class: type[RecipeT]
    input_kind: InputKind
    result_kind: ResultKind[Any]
    # What a model is judged by. Where that depends on the data, the first that is scored counts.
    metrics: tuple[Metric, ...]
    flushes_lines = False  # whether `recurra stream` flushes after each line, to end an input
    can_train = True
    can_plot = False  # whether `plot` is implemented

    @abstractmethod
    def read_examples(
        self, source: str, recipe: RecipeT, *, training: bool = False
    ) -> Sequence[ExampleT]:
        """Read a labelled file, to train on if `training` is set and otherwise to score on."""

    @abstractmethod
    def read_inputs(self, source: str, recipe: RecipeT) -> Iterator[Input]:
        """Read the unlabelled inputs that `recurra predict` answers."""

    @abstractmethod
    def evaluate(self, examples: Sequence[ExampleT], predict: Predict) -> Scores:
        """Run a model on the examples and return its scores, with the main metric first."""

    @abstractmethod
    def import_pipeline(self) -> PipelineFactory:
        """Import the serving code, and return what builds a stored model's pipeline."""

    @abstractmethod
    def import_trainable(self) -> TrainableFactory[RecipeT, ExampleT]:
        """Import the training code, and return what builds the task's `Trainable`."""

    def usage(self, recipe: RecipeT) -> Usage:
        """Say what one model does and its limits, with an example of its input."""
        return Usage((self.__doc__ or "").strip())

    def result_kind_for(self, recipe: RecipeT) -> ResultKind[Any]:
        """Return one model's result kind, for a task where that depends on the recipe."""
        return self.result_kind

    def tensor_inputs(self, recipe: RecipeT) -> dict[str, str]:
        """Return the dtype of each tensor that a model takes, by name, if it takes tensors."""
        return {}

    def read_chunks(self, source: str, recipe: RecipeT) -> Iterator[Chunk | Image] | None:
        """Read a file as the chunks of one stream. None means: stream the file as it comes."""
        return None

    def pack(self, source: str, recipe: RecipeT, folder: str) -> Pack:
        """List what to upload under `folder`, so that a remote trainer can read `source`."""
        return Pack.of([source], folder)

    def pack_pretrained(self, recipe: RecipeT) -> Pack:
        """List the pretrained files to upload for a remote job that is not fine-tuning."""
        return Pack("", ())

    def hold_out(
        self, examples: Sequence[ExampleT], dev: Sequence[ExampleT] | None, recipe: RecipeT, /
    ) -> tuple[Sequence[ExampleT], Sequence[ExampleT] | None]:
        """Return the training and dev sets. A dev set of None asks for a random split."""
        return examples, dev

    def fit_preprocessing(
        self, recipe: RecipeT, train: Sequence[ExampleT], dev: Sequence[ExampleT]
    ) -> tuple[RecipeT, Sequence[ExampleT], Sequence[ExampleT]]:
        """Store in the recipe what the training set decides, such as scaling and classes.

        Returns that recipe with both sets. Fine-tuning skips this, and keeps the base model's.
        """
        return recipe, train, dev

    def plot(self, examples: Sequence[ExampleT], predict: Predict, path: str) -> None:
        """Draw a model's predictions for the examples into an image file, if `can_plot` is set."""
        raise NotImplementedError

    def main_metric(self, scores: Mapping[str, object]) -> Metric:
        """Return the metric that these scores of `evaluate` are judged by."""
        return next(metric for metric in self.metrics if metric.name in scores)

    def make_trainable(
        self,
        recipe: RecipeT,
        train: Sequence[ExampleT],
        dev: Sequence[ExampleT],
        base: Mapping[str, bytes] | None = None,
    ) -> "Trainable":
        """Build the network with its data. To fine-tune, `base` holds the base model's files."""
        return self.import_trainable()(recipe, train, dev, base)
