"""The templates that the report and the console share, and how values are shown in them."""

import base64
import hashlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime

import jinja2

from turnstate import choices
from turnstate.outcome import wording
from turnstate.outcome.outcome import explanation_of
from turnstate.protocols.values import JSON
from turnstate.reporting import story
from turnstate.reporting.earlier import earlier_runs
from turnstate.reporting.isolation import has_right_to_left, isolated
from turnstate.reporting.markdown import markdown
from turnstate.support.escaping import harmless

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_NOT_PLAIN_TEXT = re.compile(r'|true|false|null|-?\d+(\.\d+)?([eE][-+]?\d+)?|\[.*]|{.*}|".*"')
_FIRST_CHARACTERS, _FIRST_LINES = 1500, 16
_ONE_LINE = 160
_NUMBER = re.compile(r"[-+]?\d+(?:[.,'_ ]\d+|[eE][-+]?\d+)*")


def environment(*packages: str) -> jinja2.Environment:
    """Make an environment with the report's templates and those of `packages`."""
    loaders = [jinja2.PackageLoader(name) for name in (*packages, "turnstate.reporting")]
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
    templates.filters |= {"markdown": markdown, "shortened": shortened}
    templates.globals |= {"wording": wording, "story": story, "choices": choices, "when": when}
    templates.globals |= {"explanation_of": explanation_of, "earlier_runs": earlier_runs}
    return templates


def assets(templates: jinja2.Environment, *names: str) -> dict[str, str]:
    """Return the named styles and scripts, to go inside a page."""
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
    """Return as much of a text as is shown before a reader asks for the rest."""
    return "".join(_cut(text, _FIRST_CHARACTERS).splitlines(keepends=True)[:_FIRST_LINES])


def shortened(text: str, limit: int = _ONE_LINE) -> str:
    return text if len(text) <= limit else f"{_cut(text, limit).rstrip()} …"


def _cut(text: str, limit: int) -> str:
    """Cut a text at the limit, or before a number that stands there, since 20 is not 20000."""
    numbers = _NUMBER.finditer(text, 0, limit + 3)
    return text[: next((x.start() for x in numbers if x.start() < limit < x.end()), limit)]


def unmistakable(value: JSON) -> JSON:
    """Quote a text that is blank, or that looks like another kind of value."""
    if isinstance(value, str) and _NOT_PLAIN_TEXT.fullmatch(value.strip()):
        return wording.as_json_text(value)
    return value


def readable(value: JSON) -> str:
    """Format a value like JSON, except that a text keeps its line breaks."""
    return value if isinstance(value, str) else "\n".join(_lines(value, "", ""))


def _lines(value: JSON, indent: str, label: str) -> Iterator[str]:
    text = wording.as_json_text(value)
    has_breaks = "\\n" in text
    if isinstance(value, str) and "\n" in value:
        yield f"{indent}{label}".rstrip()
        yield from (f"{indent}  {line}" for line in value.split("\n"))
    elif isinstance(value, dict | list) and (has_breaks or len(text) > 60):
        if label:
            yield f"{indent}{label}".rstrip()
            indent += "  "
        pairs = value.items() if isinstance(value, dict) else ((None, x) for x in value)
        for key, part in pairs:
            yield from _lines(part, indent, _label(key))
    else:
        yield f"{indent}{label}{text}"


def _label(key: str | None) -> str:
    if key is None:
        return "- "
    # Only a quoted string is isolated, and a bare key would turn its whole line round.
    return f"{wording.as_json_text(key) if has_right_to_left(key) else key}: "
