"""HTML from the templates beside this file. Every value is escaped, so a name from a model stays text."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from precisionwrap.diagnostics.names import percent
from precisionwrap.diagnostics.pages.terminal import printable


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_spelt_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template(template).render(values)


def _spelt_out(value: object) -> str:
    """Escaping leaves control characters alone. What a macro returns has been through here already."""
    return value if isinstance(value, Markup) else printable(str(value))
