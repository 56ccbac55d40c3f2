"""Text for the terminal."""

import textwrap


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name cannot steer the terminal or reorder a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, label: str = "", indent: int = 0) -> str:
    """Wrapped, and hanging from its label."""
    first = " " * indent + label
    wrapped = textwrap.wrap(printable(text), 100 - len(first), break_long_words=False, break_on_hyphens=False)
    return first + ("\n" + " " * len(first)).join(wrapped)
