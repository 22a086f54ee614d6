"""Splits text into lines of bounded length, which are the units that a language model encodes."""

LONGEST = 2000  # code points, without the line break


def cut(text: str) -> tuple[list[str], str]:
    """Return the complete lines of `text`, with their line breaks, and the unfinished rest.

    A line past `LONGEST` is cut, before a space if it has one, into parts that end with no break.
    """
    lines, at = list[str](), 0
    while True:
        end = text.find("\n", at, at + LONGEST + 1) + 1
        if not end:
            if len(text) - at <= LONGEST:
                return lines, text[at:]
            space = text.rfind(" ", at + 1, at + LONGEST + 1)
            end = space if space > 0 else at + LONGEST
        lines.append(text[at:end])
        at = end
