"""Reads a tagger's labelled sentences and unlabelled input, and evaluates it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, tee
from operator import eq

from recurra.core.errors import BadInput
from recurra.io.files import Line, read_lines
from recurra.kinds.results import Result
from recurra.metrics.base import Scores
from recurra.tasks.base import Input, Predict
from recurra.tasks.tag import columns, conllu, scheme, scores
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.sentence import Rows, Sentence, find_raw


def read_examples(source: str, recipe: TagRecipe, *, training: bool = False) -> list[Sentence]:
    """Read a CoNLL-U or column file. For training, add the helper columns and split long
    sentences."""
    lines = list(read_lines(source, recipe.encoding))
    is_conllu = conllu.looks_like(source, (line for _, line in lines))
    read = _from_conllu if is_conllu else columns.read_sentences
    names = [recipe.label_column]
    if training:
        names += recipe.helper_columns.replace(",", " ").split()
    by_column = [list(read(source, lines, recipe.word_column, name)) for name in names]
    if not by_column[0]:
        raise BadInput(f"{source} has no labelled words")
    if recipe.entities:
        scheme.check(source, by_column[0])
    sentences = [
        Sentence(rows.words, rows.labels, tuple(more.labels for more in helpers), find_raw(rows))
        for rows, *helpers in zip(*by_column, strict=True)
    ]
    return split_long(sentences, recipe.max_sentence_tokens) if training else sentences


def split_long(sentences: Sequence[Sentence], max_words: int) -> list[Sentence]:
    """Split sentences into parts of at most `max_words` words. A file may be one long sentence."""
    return [
        sentence.part(slice(start, start + max_words))
        for sentence in sentences
        for start in range(0, len(sentence.words), max_words)
    ]


def _from_conllu(
    source: str, lines: Sequence[Line], word_column: str, label_column: str
) -> Iterator[Rows]:
    word = conllu.column_index(word_column, "form")
    label = conllu.column_index(label_column, "upos")
    for block in conllu.read_blocks(source, lines):
        for number, row in zip(block.numbers, block.words, strict=True):
            # In these two columns "_" means unlabelled. In the others it is a value.
            if not row[label] or (row[label] == "_" and conllu.COLUMNS[label] in ("upos", "xpos")):
                raise BadInput(f"{source}:{number}: the word has no {conllu.COLUMNS[label]}")
        if block.words:
            words, labels = ([row[column] for row in block.words] for column in (word, label))
            yield Rows(words, labels, block.numbers, block.comments(), block.tokens())


def read_inputs(source: str, recipe: TagRecipe) -> Iterator[Input]:
    """Yield each sentence of a CoNLL-U file, or each line of any other, as an input to tag."""
    lines, peek = tee(read_lines(source, recipe.encoding))
    is_conllu = conllu.looks_like(source, (line for _, line in peek))
    del peek  # or `tee` would keep every line for it
    if not is_conllu:
        yield from (Input(line, _as_line, f"{source}:{number}") for number, line in lines)
        return
    # A model trained on a column file may name columns that CoNLL-U does not have.
    word, label = (name.lower() for name in (recipe.word_column, recipe.label_column))
    words = conllu.column_index(word if word in conllu.COLUMNS else "", "form")
    labels = conllu.column_index(label if label in conllu.COLUMNS else "", "upos")
    for block in conllu.read_blocks(source, lines):
        place = f"{source}:{block.numbers[0]}" if block.numbers else ""
        yield Input([row[words] for row in block.words], partial(_as_conllu, block, labels), place)


def _as_line(result: Result) -> str:
    return result.as_text() + "\n"


def _as_conllu(block: conllu.Block, column: int, result: Result) -> str:
    return block.relabelled(column, [token.label for token in result.tokens])


def evaluate(examples: Sequence[Sentence], predict: Predict) -> Scores:
    """Score a tagger on the file's own words and sentences, and from its raw text if it has any."""
    results = predict([sentence.words for sentence in examples])
    predicted = [[token.label for token in result.tokens] for result in results]
    gold = [sentence.labels for sentence in examples]
    labels = list(chain.from_iterable(gold))
    entities = bool(scheme.find_prefixes(labels))
    metrics = scores.entity_scores(predicted, gold) if entities else {}
    metrics["accuracy"] = 100 * sum(map(eq, chain.from_iterable(predicted), labels)) / len(labels)
    texts, tokens = scores.paragraphs(examples)
    if texts:
        metrics |= scores.raw_scores([result.tokens for result in predict(texts)], tokens, entities)
    return metrics | {"words": len(labels)}
