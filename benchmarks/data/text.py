"""TREC's questions and the Stanford Sentiment Treebank as tables of texts and labels.

Sentiment is binary, with the neutral texts left out. `sst-phrases` has every labelled phrase of the
training trees, and the other SST files have whole sentences.
"""

import json
import re

from recurra.io.files import read_lines

_SENTIMENT = {"0": "negative", "1": "negative", "3": "positive", "4": "positive"}
_BRACKETS = {"-LRB-": "(", "-RRB-": ")"}


def _questions(path):
    for _, line in read_lines(str(path), "latin-1"):
        label, text = line.split(" ", 1)
        yield text, label.partition(":")[0]


def _phrases(tree):
    """Yield the text and label of each node of a tree, with the root last."""
    open_nodes = []
    for part in re.findall(r"\(\d|\)|[^ ()]+", tree):
        if part[0] == "(":
            open_nodes.append((part[1], []))
        elif part == ")":
            label, words = open_nodes.pop()
            if open_nodes:
                open_nodes[-1][1].extend(words)
            yield " ".join(words), _SENTIMENT.get(label)
        else:
            open_nodes[-1][1].append(_BRACKETS.get(part, part))


def write(trec, sst, out):
    """Write the tables into the folder `out`, as JSON lines."""
    trees = {
        split: [list(_phrases(line)) for _, line in read_lines(str(sst / f"{split}.txt.gz"))]
        for split in ("train", "dev", "test")
    }
    tables = {
        "trec-train": _questions(trec / "train_5500.label.gz"),
        "trec-test": _questions(trec / "TREC_10.label.gz"),
        "sst-phrases": dict.fromkeys(node for nodes in trees["train"] for node in nodes),
        **{f"sst-{split}": [nodes[-1] for nodes in part] for split, part in trees.items()},
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        lines = [json.dumps({"text": text, "label": label}) + "\n" for text, label in rows if label]
        (out / f"{name}.jsonl").write_text("".join(lines))
