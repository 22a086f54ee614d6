"""Real labels from any English text: which words had a capital, and what mark followed each.

`python examples/prose.py FILE` writes a column file from the prose of Python's own help pages.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

_WORD = re.compile(r"([A-Za-z]+(?:['’][a-z]+)?)[\"”*)]*([,.]?)")


def labelled_paragraphs():
    """Each paragraph as (word, label) pairs, such as ("python", "Word,")."""
    paragraphs = (block for page in topics.values() for block in page.split("\n\n"))
    for paragraph in dict.fromkeys(" ".join(block.split()) for block in paragraphs):
        if paragraph.count(" ") > 8 and re.fullmatch(r"[A-Z][^|=>]*\.", paragraph):
            matches = (_WORD.fullmatch(word.lstrip('"“*(')) for word in paragraph.split())
            yield [
                (match[1].lower(), ("Word" if match[1][0].isupper() else "word") + match[2])
                for match in matches
                if match
            ]


def write_columns(path):
    blocks = ("".join(f"{w}\t{label}\n" for w, label in pairs) for pairs in labelled_paragraphs())
    Path(path).write_text("\n".join(blocks), "utf-8")


def restore(token):
    """A token as its label says it should be written."""
    return (token.text.capitalize() if token.label[0] == "W" else token.text) + token.label[4:]


if __name__ == "__main__":
    write_columns(sys.argv[1])
