"""The templates that the report and the console share, and how values are shown in them."""

import base64
import hashlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime

import jinja2

from turnstate.observe.report import choices, story
from turnstate.observe.report.bidi import has_right_to_left, isolated
from turnstate.outcome import wording
from turnstate.protocols.values import JSON
from turnstate.support.escaping import harmless

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_NOT_PLAIN_TEXT = re.compile(r'|true|false|null|-?\d+(\.\d+)?([eE][-+]?\d+)?|\[.*]|{.*}|".*"')
_FIRST_CHARACTERS, _FIRST_LINES = 1500, 16


def environment(*packages: str) -> jinja2.Environment:
    """It finds the templates of these packages too."""
    loaders = [jinja2.PackageLoader(name) for name in (*packages, "turnstate.observe.report")]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Nothing that is put into a page may reorder the text around it.
        finalize=lambda x: harmless(x) if type(x) is str else x,
    )
    templates.filters |= {"readable": readable, "beginning": beginning, "when": when}
    templates.filters |= {"unmistakable": unmistakable, "isolated": isolated}
    templates.globals |= {"wording": wording, "story": story, "choices": choices}
    return templates


def assets(templates: jinja2.Environment, *names: str) -> dict[str, str]:
    """The styles and the scripts of these names, to go inside a page."""
    assert templates.loader
    style, script = (
        "".join(templates.loader.get_source(templates, f"{name}.{kind}")[0] for name in names)
        for kind in ("css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return {"style": style, "script": script, "policy": f"{_POLICY}; script-src 'sha256-{digest}'"}


def when(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def beginning(text: str) -> str:
    """As much as is shown before a reader asks for the rest."""
    return "".join(text[:_FIRST_CHARACTERS].splitlines(keepends=True)[:_FIRST_LINES])


def unmistakable(value: JSON) -> JSON:
    """Quotes a text that is blank, or that looks like another kind of value."""
    if isinstance(value, str) and _NOT_PLAIN_TEXT.fullmatch(value.strip()):
        return wording.as_json_text(value)
    return value


def readable(value: JSON) -> str:
    """Like JSON, except that a text keeps its line breaks."""
    return value if isinstance(value, str) else "\n".join(_lines(value, "", ""))


def _lines(value: JSON, indent: str, label: str) -> Iterator[str]:
    text = wording.as_json_text(value)
    has_breaks = "\\n" in text
    if isinstance(value, str) and "\n" in value:
        yield f"{indent}{label}".rstrip()
        yield from (f"{indent}  {line}" for line in value.split("\n"))
    elif isinstance(value, dict | list) and (has_breaks or len(text) > 60):
        yield from [f"{indent}{label}".rstrip()] * bool(label)
        pairs = value.items() if isinstance(value, dict) else ((None, x) for x in value)
        for key, part in pairs:
            yield from _lines(part, indent + "  " * bool(label), _label(key))
    else:
        yield f"{indent}{label}{text}"


def _label(key: str | None) -> str:
    if key is None:
        return "- "
    # Only a quoted string is isolated, and a bare key would turn its whole line round.
    return f"{wording.as_json_text(key) if has_right_to_left(key) else key}: "
