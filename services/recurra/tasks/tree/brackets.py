"""Reading and writing a tree in Penn Treebank brackets, with no recursion.

    (3 (2 It) (4 (2 is) (3 good)))

The first word after an opening bracket is the node's label, unless it is alone there.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_TREE_DEPTH, MAX_TREE_NODES, MAX_WORD_CHARS

_WORD = r"([^\s()]++)"
# A leaf in brackets, an opening bracket with any label, a closing one, or a bare word.
_PART = re.compile(rf"\(\s*+{_WORD}(?:\s++{_WORD})?\s*+\)|(\()\s*+{_WORD}?|(\))|{_WORD}", re.ASCII)
# The numbers of those groups. The last one that matched tells which kind of part it is.
_ALONE, _LEAF, _OPEN, _LABELLED, _CLOSE = range(1, 6)


class Tree(NamedTuple):
    """A tree as parallel lists with an entry for each node, in pre-order."""

    words: list[str]  # "" for a node with children
    labels: list[str]  # "" for a node with none
    parents: list[int]  # -1 for the root
    heights: list[int]  # 0 for a leaf
    starts: list[int]  # character offsets in the text
    ends: list[int]


def parse(text: str) -> Tree:
    """Parse one tree, or raise an error that says where the text is wrong."""
    words, labels, parents, heights, starts, ends = tree = Tree([], [], [], [], [], [])
    parent, depth = -1, 0
    for part in _PART.finditer(text):
        kind, (start, end) = part.lastindex or 0, part.span()
        if kind == _CLOSE:
            if parent < 0:
                raise BadInput(f"the ) at {_describe_position(text, start)} closes no bracket")
            if not (height := heights[parent]):
                raise BadInput(
                    f"the brackets at {_describe_position(text, starts[parent])} hold nothing"
                )
            ends[parent], parent, depth = end, parents[parent], depth - 1
            if parent >= 0 and heights[parent] <= height:
                heights[parent] = height + 1
            continue
        if parent >= 0:
            heights[parent] = heights[parent] or 1
        elif words:
            raise BadInput(
                f"the tree has ended before {_describe_position(text, start)}; give one at a time"
            )
        if len(words) == MAX_TREE_NODES:
            raise TooLarge(f"a tree is over the limit of {MAX_TREE_NODES:,} nodes")
        parents.append(parent)
        heights.append(0)
        starts.append(start)
        ends.append(end)
        if kind in (_OPEN, _LABELLED):
            parent, depth = len(words), depth + 1
            words.append("")
            labels.append(part[_LABELLED] or "")
            if depth > MAX_TREE_DEPTH:
                raise TooLarge(f"a tree is over the limit of {MAX_TREE_DEPTH:,} brackets deep")
        else:
            words.append(part[kind])
            labels.append(part[_ALONE] if kind == _LEAF else "")
    if parent >= 0:
        raise BadInput(f"the ( at {_describe_position(text, starts[parent])} is never closed")
    if not words:
        raise BadInput("the text holds no tree")
    if (longest := max(map(len, words))) > MAX_WORD_CHARS:
        raise TooLarge(f"a word has {longest:,} characters; the limit is {MAX_WORD_CHARS:,}")
    if words[1:] and not labels[0] and labels[1] and parents.count(0) == 1:
        # The Penn Treebank wraps each tree in one more pair of brackets.
        tree = Tree(*(column[1:] for column in tree))  # type: ignore[arg-type]
        return tree._replace(parents=[parent - 1 for parent in tree.parents])
    return tree


def _describe_position(text: str, at: int) -> str:
    line, column = text.count("\n", 0, at), at - text.rfind("\n", 0, at)
    return f"its line {line + 1}, character {column}" if line else f"character {column}"


def to_brackets(nodes: Sequence[tuple[str, int, int, str]]) -> str:
    """Write a tree on one line, from each node's word, start, end and label in pre-order."""
    parts, open_until = [], list[int]()
    for word, start, end, label in nodes:
        while open_until and open_until[-1] <= start:
            open_until.pop()
            parts.append(")")
        parts.append(f" ({label} {word}" if word else f" ({label}")
        open_until.append(end)
    return "".join(parts)[1:] + ")" * len(open_until)
