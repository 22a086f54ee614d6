"""Reading files of graphs, and scoring on them.

A source is in the TU format, or is node-link JSON with one graph, a list, or one graph a line.
"""

import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import orjson

from recurra.core.errors import BadInput, RecurraError
from recurra.io.files import UTF_8, read_lines
from recurra.kinds.chunks import FLUSH, Chunk
from recurra.kinds.objects import json_line
from recurra.kinds.results import Result
from recurra.metrics.base import Scores
from recurra.metrics.classification import classification_scores, score_results
from recurra.metrics.regression import regression_scores
from recurra.tasks.base import Input, Pack, Predict
from recurra.tasks.graph import tu
from recurra.tasks.graph.node_link import Graph, graph_of, loads
from recurra.tasks.graph.recipe import GraphRecipe, Predicts
from recurra.tasks.rendering import verdict_line

_TARGET_NAMES = "label", "class", "y", "target", "value"
_FEW_GRAPHS = 10  # with fewer, nodes are held out in place of whole graphs
_FRACTION = re.compile(r"-?\d*\.0*[1-9][\de+-]*")


class Example(NamedTuple):
    """A graph with the targets to predict for it."""

    graph: Graph
    predicts: Predicts
    key: str  # of the attribute that holds the answer
    answers: list[Any]  # the class; the values; or each node's class, or None


def _read_objects(source: str, encoding: str) -> Iterator[tuple[str, Any]]:
    """Yield each graph as unchecked node-link JSON, after its place in the file."""
    if files := tu.files_of(source):
        yield from ((f"{source}: graph {n}", g) for n, g in enumerate(tu.read(files, encoding), 1))
        return
    lines = (line for line in read_lines(source, encoding) if line[1].strip())
    for index, (number, line) in enumerate(lines):
        place = f"{source}:{number}"
        if not index and not line.rstrip().endswith("}"):  # the whole file is one value
            place, line = source, "\n".join([line, *(rest for _, rest in lines)])
        with _located(place):
            value = loads(line)
        if isinstance(value, list):
            yield from ((f"{place}: graph {n}", one) for n, one in enumerate(value, 1))
        else:
            yield place, value


@contextmanager
def _located(place: str) -> Iterator[None]:
    """Prefix any error in the block with its place in the file."""
    try:
        yield
    except RecurraError as error:
        raise type(error)(f"{place}: {error}") from None


def _read_graphs(source: str, recipe: GraphRecipe) -> Iterator[tuple[str, Graph]]:
    for place, value in _read_objects(source, recipe.encoding):
        with _located(place):
            graph = graph_of(value)
        yield place, graph


def read_examples(source: str, recipe: GraphRecipe, *, training: bool = False) -> list[Example]:
    """Read graphs with their targets. The recipe names the target, or it is inferred."""
    if not (graphs := list(_read_graphs(source, recipe))):
        raise BadInput(f"{source} has no graphs")
    predicts, key = _find_target(source, [graph for _, graph in graphs], recipe)
    examples = []
    for place, graph in graphs:
        with _located(place):
            examples.append(Example(graph, predicts, key, _target_values(graph, predicts, key)))
    return examples


def _find_target(source: str, graphs: list[Graph], recipe: GraphRecipe) -> tuple[Predicts, str]:
    """Return what is predicted (a class, a value or nodes' classes) and the attribute's key."""
    names, wanted = [recipe.target] if recipe.target else _TARGET_NAMES, recipe.predicts
    places = {
        "graph": [graph.attributes for graph in graphs] * (wanted != "nodes"),
        "nodes": [node for graph in graphs for node in graph.nodes] * (wanted in ("auto", "nodes")),
    }
    for place, items in places.items():
        keys = {key.lower(): key for key in dict.fromkeys(chain.from_iterable(items))}
        for key in (keys[name.lower()] for name in names if name.lower() in keys):
            if wanted != "auto":
                return wanted, key
            if place == "nodes":
                return "nodes", key
            values = [item.get(key) for item in items]
            numeric = any(isinstance(v, list) or _FRACTION.fullmatch(str(v)) for v in values)
            return "value" if numeric or key.lower() == "value" else "class", key
    raise BadInput(
        f"{source} has no attribute {' or '.join(names):.100}, of its graphs or their nodes; name "
        "the one to predict with --set target=NAME"
    )


def _target_values(graph: Graph, predicts: Predicts, key: str) -> list[Any]:
    """Return one graph's targets, as `Example.answers` holds them."""
    if predicts == "nodes":
        return [None if node.get(key) is None else category(node[key]) for node in graph.nodes]
    if (value := graph.attributes.get(key)) is None:
        raise BadInput(f"the graph has no {key!r}")
    if predicts == "class":
        return [category(value)]
    try:
        values = list(map(float, value if isinstance(value, list) else [value]))
    except (TypeError, ValueError):
        values = []
    if not values or not all(map(math.isfinite, values)):
        raise BadInput(f"the graph's {key!r} is {value!r:.60}, and not one or more numbers")
    return values


def category(value: Any) -> str:
    """Return a JSON value as a category's name, so that 1, 1.0 and "1" are the same category."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json_line(value)


def hold_out(
    examples: Sequence[Example], dev: Sequence[Example] | None, recipe: GraphRecipe
) -> tuple[Sequence[Example], Sequence[Example] | None]:
    """Hold out some nodes' labels as the dev set, if there are too few graphs to split."""
    if dev is not None or examples[0].predicts != "nodes" or len(examples) >= _FEW_GRAPHS:
        return examples, dev
    known = [(n, at) for n, e in enumerate(examples) for at, one in enumerate(e.answers) if one]
    count = min(len(known), max(1, int(len(known) * recipe.dev_fraction)))
    held = set(random.Random(recipe.seed).sample(known, count))

    def masked(number: int, *, for_dev: bool) -> Example:
        answers = enumerate(examples[number].answers)
        kept = [label if ((number, node) in held) == for_dev else None for node, label in answers]
        return examples[number]._replace(answers=kept)

    numbers = range(len(examples))
    return [masked(n, for_dev=False) for n in numbers], [masked(n, for_dev=True) for n in numbers]


def pack(source: str, recipe: GraphRecipe, folder: str) -> Pack:
    """Convert the source to one node-link graph a line, for upload."""
    lines = b"".join(orjson.dumps(one) + b"\n" for _, one in _read_objects(source, recipe.encoding))
    return Pack(name := f"{folder}/graphs.jsonl", [(name, lines)], [f"encoding={UTF_8}"])


def read_inputs(source: str, recipe: GraphRecipe) -> Iterator[Input]:
    """Read each graph as one input."""
    return (Input(graph.text(), _as_line, at) for at, graph in _read_graphs(source, recipe))


def read_chunks(source: str, recipe: GraphRecipe) -> Iterator[Chunk]:
    """Stream each graph, followed by the flush that ends it."""
    for _, graph in _read_graphs(source, recipe):
        yield from (graph.text(), FLUSH)


def _as_line(result: Result) -> str:
    return verdict_line(result) if result.verdicts else result.as_text() + "\n"


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    """Return accuracy and F1 for classes of graphs or nodes, or MSE and RMSE for values."""
    results, predicts = predict([one.graph.text() for one in examples]), examples[0].predicts
    answers = [answer for one in examples for answer in one.answers]
    if predicts == "class":
        return score_results(results, answers)
    if predicts == "nodes":
        got = [token.label for result in results for token in result.tokens]
        if not (pairs := [pair for pair in zip(got, answers, strict=True) if pair[1] is not None]):
            raise BadInput("no node has a label")
        return classification_scores(*zip(*pairs, strict=True))
    values = [value for result in results for value in result.tensors[0].lists()["value"]]
    if len(values) != len(answers):
        raise BadInput(f"the model gives {len(values) // len(results)} values for each graph")
    return regression_scores(values, answers) | {"examples": len(examples)}
