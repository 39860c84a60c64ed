"""A model's Markdown as HTML that holds no markup of the model's, and fetches nothing."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup

from turnstate.reporting.isolation import isolated

_LONGEST = 100_000
_SCHEMES = ("http", "https", "mailto")


class _Renderer(RendererHTML):
    """Each method renders the tokens of its name."""

    def text(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return str(isolated(tokens[idx].content))

    def code_inline(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return f"<code>{isolated(tokens[idx].content)}</code>"

    def code_block(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return f"<pre>{isolated(tokens[idx].content)}</pre>"

    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return self.code_block(tokens, idx, options, env)

    def list_item_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        # A browser would count on from the first number, and so show others than were written.
        number = tokens[idx].info
        return f'<li value="{int(number)}">' if number else "<li>"

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["address"] = address = str(tokens[idx].attrs["href"])
        return str(Markup('<a href="{}" target="_blank" rel="noreferrer">').format(address))

    def link_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        # The words of a link can name any place, so the real one stands beside them.
        if tokens[idx - 1].content == env["address"] and tokens[idx - 2].type == "link_open":
            return "</a>"
        return str(Markup('</a> <bdi class="quiet">({})</bdi>').format(env["address"]))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        try:
            return urlsplit(url).scheme in _SCHEMES
        except ValueError:
            return False


# Without the rule for images, one is a link. A reference's definition would not be shown at all.
# The time for a text of open brackets grows with the nesting that is allowed.
_PARSER = _Parser("js-default", {"breaks": True, "maxNesting": 20}, renderer_cls=_Renderer).disable(
    ["image", "reference"]
)


def markdown(text: str) -> Markup:
    """Render a model's text. It stays verbatim if it is JSON, is very long, or would lose words."""
    if len(text) <= _LONGEST and not _is_json(text):
        blocks = _PARSER.parse(text)
        if not _loses_words(text, blocks):
            return Markup(_PARSER.renderer.render(blocks, _PARSER.options, {}))
    return Markup("<pre>{}</pre>").format(isolated(text))


def _loses_words(text: str, blocks: Sequence[Token]) -> bool:
    """Tell whether Markdown drops any, such as a row's extra cells or a link's title."""
    if any(child.attrs.get("title") for block in blocks for child in block.children or ()):
        return True
    # `info` is a list item's number, or the language of some code.
    return sum(_letters_in(block.content + block.info) for block in blocks) < _letters_in(text)


def _letters_in(text: str) -> int:
    return sum(map(str.isalnum, text))


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
