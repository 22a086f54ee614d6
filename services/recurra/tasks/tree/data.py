"""Reading files of bracketed trees, one a line or each spread over several, and scoring on them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.core.errors import BadInput, RecurraError
from recurra.io.files import read_lines
from recurra.io.tables import ROWS_BEFORE_HEADER
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.results import Result
from recurra.metrics.base import Scores
from recurra.metrics.classification import classification_scores
from recurra.tasks.base import Input, Predict
from recurra.tasks.tree.brackets import Tree, parse, to_brackets
from recurra.tasks.tree.recipe import TreeRecipe


class Example(NamedTuple):
    """A labelled tree, as written and as parsed."""

    text: str
    tree: Tree


def _split_trees(source: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield each tree's first line number and text.

    A tree ends when its brackets balance, or when the next line starts with a bracket.
    """
    lines: list[str] = []
    first = depth = 0
    for number, line in read_lines(source, encoding):
        if lines and line.startswith("("):
            yield first, "\n".join(lines)
            lines, depth = [], 0
        first = first if lines else number
        lines.append(line)
        if (depth := depth + line.count("(") - line.count(")")) <= 0:
            yield first, "\n".join(lines)
            lines, depth = [], 0
    if lines:
        yield first, "\n".join(lines)


def read_examples(source: str, recipe: TreeRecipe, *, training: bool = False) -> list[Example]:
    """Read labelled trees, skipping any title lines before the first."""
    examples: list[Example] = []
    for number, text in _split_trees(source, recipe.encoding):
        is_title = (
            not examples and number <= ROWS_BEFORE_HEADER and not text.lstrip().startswith("(")
        )
        if text.strip() and not is_title:
            try:
                examples.append(Example(text, parse(text)))
            except RecurraError as error:
                raise type(error)(f"{source}:{number}: {error}") from None
            if not any(examples[-1].tree.labels):
                raise BadInput(f"{source}:{number}: no node has a label, as in (LABEL word)")
    if not examples:
        raise BadInput(f"{source} has no trees in brackets")
    return examples


def read_inputs(source: str, recipe: TreeRecipe) -> Iterator[Input]:
    """Read each tree as one input to label."""
    texts = _split_trees(source, recipe.encoding)
    return (Input(text, _as_brackets, f"{source}:{number}") for number, text in texts)


def read_chunks(source: str, recipe: TreeRecipe) -> Iterator[Chunk]:
    """Stream each tree, followed by the flush that ends it."""
    for _, text in _split_trees(source, recipe.encoding):
        yield from (text, FLUSH)


def _as_brackets(result: Result) -> str:
    nodes = (node for verdict in result.verdicts for node in verdict.nodes)
    return to_brackets([(node.text, node.start, node.end, node.label) for node in nodes]) + "\n"


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    """Score the roots that the file labels, and then all the nodes that it labels."""
    pairs = list(zip(predict([one.text for one in examples]), examples, strict=True))
    roots = [(result.label, one.tree.labels[0]) for result, one in pairs if one.tree.labels[0]]
    correct = [
        node.label == label
        for result, one in pairs
        for node, label in zip(result.verdicts[0].nodes, one.tree.labels, strict=True)
        if label
    ]
    scores = classification_scores(*zip(*roots, strict=True)) if roots else {}
    return scores | {"node_accuracy": 100 * sum(correct) / len(correct)}
