"""HTML in which every string is text. Only `tag` makes markup, so a name from a model never can."""

import html
import textwrap
from collections.abc import Iterable
from pathlib import Path

_NOTHING_LOADS = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """Already escaped."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`class_="a"` gives `class="a"`, and `text_anchor` gives `text-anchor`."""
    pairs = (
        (key.rstrip("_").replace("_", "-"), html.escape(str(value))) for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else html.escape(printable(str(c))) for c in children)
    opening = name + "".join(f' {key}="{value}"' for key, value in pairs)
    return Markup(f"<{opening}>{inner}</{name}>")


def document(title: str, *body: Markup) -> str:
    style = Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_NOTHING_LOADS}">'
    )
    parts = tag("head", head, tag("title", title), tag("style", style)), tag("body", tag("main", *body))
    return "<!doctype html>\n" + tag("html", *parts, lang="en") + "\n"


def table(rows: Iterable[Iterable[object]]) -> Markup:
    """The first cell of each row is its heading."""
    lines = (tag("tr", tag("th", first), *(tag("td", cell) for cell in rest)) for first, *rest in rows)
    return tag("table", *lines)


def notes_section(notes: list[str]) -> Markup:
    return tag("section", tag("h2", "Notes"), *(tag("p", note) for note in notes)) if notes else Markup()


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name cannot steer the terminal or reorder a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, label: str = "", indent: int = 0) -> str:
    """Text for the terminal, hanging from its label."""
    first = " " * indent + label
    wrapped = textwrap.wrap(printable(text), 100 - len(first), break_long_words=False, break_on_hyphens=False)
    return first + ("\n" + " " * len(first)).join(wrapped)
