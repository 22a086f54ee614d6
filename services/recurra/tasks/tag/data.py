"""A tagger's files: labelled sentences to learn from or score on, and text to label."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, tee
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.core.files import read_lines
from recurra.core.results import Result, Token
from recurra.tasks import Input, Pack, Predict, Scores
from recurra.tasks.tag import columns, conllu
from recurra.tasks.tag.recipe import TagRecipe

RECIPE = TagRecipe
ANSWER = Token
METRIC, HIGHER_IS_BETTER = "accuracy", True


class Sentence(NamedTuple):
    words: list[str]
    labels: list[str]
    helpers: tuple[list[str], ...] = ()  # more labels, which are learned but never served


def read_examples(source: str, recipe: TagRecipe, *, training: bool = False) -> list[Sentence]:
    lines = list(read_lines(source))
    is_conllu = conllu.looks_like(source, (line for _, line in lines))
    read = _from_conllu if is_conllu else columns.read_sentences
    names = [recipe.label_column]
    if training:
        names += recipe.helper_columns.replace(",", " ").split()
    by_column = [list(read(source, lines, recipe.word_column, name)) for name in names]
    if not by_column[0]:
        raise BadInput(f"{source} has no labelled words")
    sentences = [
        Sentence(words, labels, tuple(more for _, more in helpers))
        for (words, labels), *helpers in zip(*by_column, strict=True)
    ]
    return cut(sentences, recipe.max_sentence_tokens) if training else sentences


def cut(sentences: Sequence[Sentence], longest: int) -> list[Sentence]:
    """The sentences in parts of at most `longest` words. A file may be one long sentence."""
    return [
        Sentence(words[part], labels[part], tuple(more[part] for more in helpers))
        for words, labels, helpers in sentences
        for part in (slice(start, start + longest) for start in range(0, len(words), longest))
    ]


def _from_conllu(
    source: str, lines: Sequence[tuple[int, str]], word_column: str, label_column: str
) -> Iterator[tuple[list[str], list[str]]]:
    word = conllu.column_index(word_column, "form")
    label = conllu.column_index(label_column, "upos")
    for block in conllu.read_blocks(source, lines):
        for number, row in zip(block.numbers, block.words, strict=True):
            # In these two columns "_" means unlabelled. In the others it is a value.
            if not row[label] or (row[label] == "_" and conllu.COLUMNS[label] in ("upos", "xpos")):
                raise BadInput(f"{source}:{number}: the word has no {conllu.COLUMNS[label]}")
        if block.words:
            yield [row[word] for row in block.words], [row[label] for row in block.words]


def pack(source: str, recipe: TagRecipe, folder: str) -> Pack:
    return Pack.of([source], folder)


def read_inputs(source: str, recipe: TagRecipe) -> Iterator[Input]:
    """Each sentence of a CoNLL-U file, or each line of any other."""
    lines, peek = tee(read_lines(source))
    is_conllu = conllu.looks_like(source, (line for _, line in peek))
    del peek  # or `tee` would keep every line for it
    if not is_conllu:
        yield from (Input(line, _as_line) for _, line in lines)
        return
    # A model trained on a column file may name columns that CoNLL-U does not have.
    word, label = (name.lower() for name in (recipe.word_column, recipe.label_column))
    words = conllu.column_index(word if word in conllu.COLUMNS else "", "form")
    labels = conllu.column_index(label if label in conllu.COLUMNS else "", "upos")
    for block in conllu.read_blocks(source, lines):
        yield Input([row[words] for row in block.words], partial(_as_conllu, block, labels))


def _as_line(result: Result) -> str:
    return " ".join([f"{token.text}/{token.label}" for token in result.tokens]) + "\n"


def _as_conllu(block: conllu.Block, column: int, result: Result) -> str:
    return block.relabelled(column, [token.label for token in result.tokens])


def evaluate(examples: Sequence[Sentence], predict: Predict) -> Scores:
    """Accuracy on the file's own words and sentences."""
    results = predict([sentence.words for sentence in examples])
    got = (token.label for result in results for token in result.tokens)
    wanted = list(chain.from_iterable(sentence.labels for sentence in examples))
    right = sum(label == gold for label, gold in zip(got, wanted, strict=True))
    return {METRIC: 100 * right / len(wanted), "words": len(wanted)}
