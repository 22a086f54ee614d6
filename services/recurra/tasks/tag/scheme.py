"""Entity tagging schemes: detecting a file's scheme, validating it, and converting it to BIOES.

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
    """Return the scheme's letters for B, I, E and S, or "" unless all labels are entity tags."""
    marks = set(labels) - {OUTSIDE}
    if not marks or not all(map(parse, marks)):
        return ""
    used = {label[0] for label in marks}
    if used & set("LU"):
        return "BILU"
    return "BMES" if "M" in used else "BIES" if used & set("ES") else _BIO


def check(source: str, sentences: Sequence[Rows]) -> None:
    """If the labels are entity tags, capitalise their prefixes in place and validate them.

    Raises `BadInput` for a label that is no entity tag, or a sequence that its scheme forbids.
    """
    counts = Counter(label for rows in sentences for label in rows.labels)
    capitalised = {label: _PREFIX.sub(lambda match: match[0].upper(), label) for label in counts}
    marks = {label: count for label, count in counts.items() if capitalised[label] != OUTSIDE}
    marked = sum(
        count for label, count in marks.items() if "-" in label and parse(capitalised[label])
    )
    if len(marks) == len(counts) or 2 * marked <= sum(marks.values()):
        return
    marks_ends = find_prefixes([label for label in capitalised.values() if parse(label)]) != _BIO
    for rows in sentences:
        rows.labels[:] = map(capitalised.__getitem__, rows.labels)
        before = OUTSIDE
        ends = rows.numbers[-1], OUTSIDE
        for number, label in *zip(rows.numbers, rows.labels, strict=True), ends:
            if label != OUTSIDE and not parse(label):
                raise BadInput(
                    f"{source}:{number}: {label!r:.40} is neither O nor an entity's label such as "
                    "B-PER; if these are plain labels, add --set entities=false"
                )
            if marks_ends and not may_follow(before, label):
                fault = (
                    f"{before} is never ended" if label == OUTSIDE else f"{label} after {before}"
                )
                raise BadInput(f"{source}:{number}: invalid tag sequence: {fault}")
            before = label


def may_follow(before: str, label: str) -> bool:
    """Return whether BIOES allows `label` after `before`. A sentence has an O on either side."""
    (earlier, earlier_kind), (role, kind) = (parse(one) or (OUTSIDE, "") for one in (before, label))
    return role in "IE" and kind == earlier_kind if earlier in "BI" else role not in "IE"


def as_bioes(labels: Sequence[str]) -> list[str]:
    """Convert a sentence's labels from any scheme to BIOES."""
    new = [OUTSIDE] * len(labels)
    for first, last, kind in find_entities(labels):
        roles = "S" if last - first == 1 else "B" + "I" * (last - first - 2) + "E"
        new[first:last] = [f"{role}-{kind}" for role in roles]
    return new


def all_bioes(labels: Sequence[str]) -> list[str]:
    """Return every BIOES label of the entity types that occur in `labels`."""
    kinds = {parts[1] for parts in map(parse, set(labels)) if parts}
    return [OUTSIDE, *(f"{role}-{kind}" for kind in kinds for role in "BIES")]
