"""Reads a language model's running text and prompts, and evaluates it."""

import math
from collections.abc import Iterator, Sequence

from recurra.api.decoding import Decoding
from recurra.core.errors import BadInput
from recurra.io.files import read_lines
from recurra.kinds.results import Result
from recurra.metrics.base import Scores
from recurra.tasks.base import Input, Predict
from recurra.tasks.generate import lines
from recurra.tasks.generate.recipe import GenerateRecipe

_BLOCK_CHARS = 20_000
_FEWEST_TRAINING_BLOCKS = 100  # so that a part of a small file can be held out


def read_examples(source: str, recipe: GenerateRecipe, *, training: bool = False) -> list[str]:
    """Read a text file as blocks of consecutive lines."""
    text = "".join([line + "\n" for _, line in read_lines(source, recipe.encoding)])
    if not text.strip():
        raise BadInput(f"{source} has no text")
    size = min(_BLOCK_CHARS, len(text) // _FEWEST_TRAINING_BLOCKS) if training else _BLOCK_CHARS
    blocks = [""]
    for line in lines.cut(text.strip("\n") + "\n")[0]:
        if len(blocks[-1]) > size:
            blocks.append("")
        blocks[-1] += line
    return blocks


def read_inputs(source: str, recipe: GenerateRecipe) -> Iterator[Input]:
    """Yield each line of a file as a prompt, or as a line to score."""
    lines = read_lines(source, recipe.encoding)
    return (Input(line, _as_line, f"{source}:{number}") for number, line in lines)


def _as_line(result: Result) -> str:
    """Format a result as one line: its score and text if scored, else its escaped text."""
    if any(passage.tokens for passage in result.passages):
        return f"{result.score:.4f}\t{result.text}\n"
    return result.text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r") + "\n"


def evaluate(examples: Sequence[str], predict: Predict) -> Scores:
    """Return cross-entropy, perplexity and bits per character.

    The end of a line counts as a token. Recurrent state runs on through each block.
    """
    results = predict(examples, decoding=Decoding(score_only=True))
    passages = [passage for result in results for passage in result.passages]
    nats = -sum(passage.score for passage in passages)
    tokens = sum(len(passage.tokens) for passage in passages)
    return {
        "cross_entropy": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "bits_per_character": nats / math.log(2) / sum(map(len, examples)),
        "tokens": tokens,
    }
