"""A tagger's files: labelled sentences to learn from or score on, and text to label."""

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
    return cut(sentences, recipe.max_sentence_tokens) if training else sentences


def cut(sentences: Sequence[Sentence], longest: int) -> list[Sentence]:
    """The sentences in parts of at most `longest` words. A file may be one long sentence."""
    return [
        sentence.part(slice(start, start + longest))
        for sentence in sentences
        for start in range(0, len(sentence.words), longest)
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
    """Each sentence of a CoNLL-U file, or each line of any other."""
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
    """On the file's own words and sentences, and from its raw text if it has any."""
    results = predict([sentence.words for sentence in examples])
    got = [[token.label for token in result.tokens] for result in results]
    wanted = [sentence.labels for sentence in examples]
    labels = list(chain.from_iterable(wanted))
    entities = bool(scheme.find_prefixes(labels))
    found = scores.entity_scores(got, wanted) if entities else {}
    found["accuracy"] = 100 * sum(map(eq, chain.from_iterable(got), labels)) / len(labels)
    texts, tokens = scores.paragraphs(examples)
    if texts:
        found |= scores.raw_scores([result.tokens for result in predict(texts)], tokens, entities)
    return found | {"words": len(labels)}
