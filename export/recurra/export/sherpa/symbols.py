"""Reading tokens.txt, which has a symbol and its id on each line."""

import re
from collections.abc import Sequence

from recurra.core.errors import BadInput
from recurra.io.downloads import file_name
from recurra.io.files import read_bytes

_MAX_BYTES = 2**25
_FIELD, _ID = re.compile(r"[^ \t\r]+"), re.compile(r"[0-9]{1,9}")  # a symbol may be a wide space
_BLANKS = "<blk>", "<eps>", "<blank>"


def read_symbols(source: str) -> dict[int, str]:
    """Return each symbol by its id. A line with only an id is the space's."""
    name, symbols = file_name(source), dict[int, str]()
    try:
        lines = read_bytes(source, _MAX_BYTES).decode("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise BadInput(f"{name} is not UTF-8") from None
    for number, line in enumerate(lines, 1):
        if not (fields := _FIELD.findall(line)):
            continue
        if len(fields) > 2 or not _ID.fullmatch(fields[-1]):
            raise BadInput(f"{name}:{number}: expected a symbol and its id, not {line!r:.80}")
        if (token := int(fields[-1])) in symbols:
            raise BadInput(f"{name}:{number}: id {token} is given twice")
        symbols[token] = fields[0] if fields[1:] else " "
    return symbols


def blank_of(symbols: Sequence[str], path: str) -> int:
    """Return the id of a CTC model's blank."""
    for blank in _BLANKS:
        if blank in symbols:
            return symbols.index(blank)
    raise BadInput(f"{path} has no blank, which is one of: {', '.join(_BLANKS)}")
