"""Templates: HTML escapes everything by itself, and loads nothing from outside the file."""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from alignment import __version__
from alignment.files import write_atomic
from alignment.report import recipes, terms, wording
from alignment.report.listings import listings

TEMPLATES = Path(__file__).with_name("templates")


def _breakable(name: str) -> Markup:
    """A long name or path, which a narrow screen then breaks between its parts and not inside one."""
    return Markup("<wbr>").join(re.split(r"(?<=[./])(?=\w{3})", name))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    scripts = {path.stem: path.read_text(encoding="utf-8") for path in sorted(TEMPLATES.glob("*.js"))}
    environment.globals.update(
        say=wording,
        terms=terms,
        recipes=recipes,
        listings=listings,
        version=__version__,
        style=(TEMPLATES / "style.css").read_text(encoding="utf-8"),
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in scripts.values()],
    )
    environment.filters.update(figure=wording.figure, counted=wording.count, plain=wording.plain, breakable=_breakable)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def write_text(path: Path, text: str) -> None:
    # A name taken from a file system may hold bytes that are not Unicode.
    write_atomic(path, text.encode(errors="backslashreplace"))


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, _environment().get_template(template).render(values))
