"""Times spaCy's tagger on the lines of a file. Runs in spaCy's own environment."""

import json
import sys
import time
from pathlib import Path

import spacy

lines = Path(sys.argv[1]).read_text("utf-8").split("\n")
tagger = spacy.load(
    "en_core_web_sm", exclude=["parser", "senter", "attribute_ruler", "lemmatizer", "ner"]
)
assert tagger.pipe_names == ["tok2vec", "tagger"]


def seconds(work):
    started = time.perf_counter()
    for document in work:
        [token.tag_ for token in document]
    return time.perf_counter() - started


seconds(tagger.pipe(lines))
bulk = min(seconds(tagger.pipe(lines, batch_size=size)) for size in (64, 256, 1000))
print(json.dumps({"bulk": bulk, "one at a time": seconds(map(tagger, lines))}))
