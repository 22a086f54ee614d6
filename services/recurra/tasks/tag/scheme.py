"""Entity labels: finding whether a file has them, and in which scheme.

The network always learns BIOES, where a word's label alone says whether its entity goes on.
"""

import re
from collections import Counter
from collections.abc import Sequence

from recurra.core.errors import BadInput
from recurra.kinds.entities import OUTSIDE, find_entities, parse
from recurra.tasks.tag.sentence import Rows

_PREFIX = re.compile(r"^(o$|[biesulm]-)")
_BIO = "BIIB"


def find_prefixes(labels: Sequence[str]) -> str:
    """The prefixes that stand for B, I, E and S, or "" unless all the labels mark entities."""
    marks = set(labels) - {OUTSIDE}
    if not marks or not all(map(parse, marks)):
        return ""
    used = {label[0] for label in marks}
    if used & set("LU"):
        return "BILU"
    return "BMES" if "M" in used else "BIES" if used & set("ES") else _BIO


def check(source: str, sentences: Sequence[Rows]) -> None:
    """If the labels mark entities, put their prefixes in capitals, and refuse what is ambiguous."""
    counts = Counter(label for rows in sentences for label in rows.labels)
    tidy = {label: _PREFIX.sub(lambda match: match[0].upper(), label) for label in counts}
    marks = {label: count for label, count in counts.items() if tidy[label] != OUTSIDE}
    marked = sum(count for label, count in marks.items() if "-" in label and parse(tidy[label]))
    if len(marks) == len(counts) or 2 * marked <= sum(marks.values()):
        return
    closes = find_prefixes([label for label in tidy.values() if parse(label)]) != _BIO
    for rows in sentences:
        rows.labels[:] = map(tidy.__getitem__, rows.labels)
        before = OUTSIDE
        ends = rows.numbers[-1], OUTSIDE
        for number, label in *zip(rows.numbers, rows.labels, strict=True), ends:
            if label != OUTSIDE and not parse(label):
                raise BadInput(
                    f"{source}:{number}: {label!r:.40} is neither O nor an entity's label such as "
                    "B-PER; if these are plain labels, add --set entities=false"
                )
            if closes and not may_follow(before, label):
                raise BadInput(
                    f"{source}:{number}: invalid tag sequence: "
                    + (
                        f"{before} is never ended"
                        if label == OUTSIDE
                        else f"{label} after {before}"
                    )
                )
            before = label


def may_follow(before: str, label: str) -> bool:
    """In BIOES. A sentence has an O on either side."""
    (earlier, its_kind), (role, kind) = (parse(one) or (OUTSIDE, "") for one in (before, label))
    return role in "IE" and kind == its_kind if earlier in "BI" else role not in "IE"


def as_bioes(labels: Sequence[str]) -> list[str]:
    new = [OUTSIDE] * len(labels)
    for first, last, kind in find_entities(labels):
        roles = "S" if last - first == 1 else "B" + "I" * (last - first - 2) + "E"
        new[first:last] = [f"{role}-{kind}" for role in roles]
    return new


def all_bioes(labels: Sequence[str]) -> list[str]:
    kinds = {parts[1] for parts in map(parse, set(labels)) if parts}
    return [OUTSIDE, *(f"{role}-{kind}" for kind in kinds for role in "BIES")]
