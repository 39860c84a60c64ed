"""Keep right-to-left strings from changing the order of the text around them."""

import re
import unicodedata

from markupsafe import Markup, escape

from turnstate.support.escaping import harmless

# A string that was cut short lacks its closing quote, so each also ends with its line.
_STRING = re.compile(
    r"""
      (?<!\w) " (?P<json> (?: '"'"' | [^"\\\n] | \\. )* ) "?  # '"'"' is the shell's apostrophe.
    | (?: (?<=[\[{(]) | (?<=[,:]\ ) ) ' (?P<python> (?: [^'\\\n] | \\. )* ) '?
    """,
    re.VERBOSE,
)
_RIGHT_TO_LEFT = frozenset({"R", "AL", "AN"})


def has_right_to_left(text: str) -> bool:
    """Tell whether a text has a letter, a mark or a digit that is laid out from the right."""
    if text.isascii():
        return False
    return not _RIGHT_TO_LEFT.isdisjoint(map(unicodedata.bidirectional, set(text)))


def isolated(text: str) -> Markup:
    """Return the text as HTML in which each quoted right-to-left string is a `<bdi>` of its own.

    A browser lays `["A", "B"]` out as `["B", "A"]` when both strings are Hebrew or Arabic, since it
    takes the quotes and the comma between them for a part of one right-to-left phrase. A `<bdi>`
    adds no character, so a command that is copied from the page is still exact.
    """
    text = harmless(text)
    if not has_right_to_left(text):
        return escape(text)
    pieces: list[str] = []
    done = 0
    for found in _STRING.finditer(text):
        start, end = found.span("python" if found["json"] is None else "json")
        if has_right_to_left(string := text[start:end]):
            pieces += [text[done:start], Markup("<bdi>{}</bdi>").format(string)]
            done = end
    return Markup().join([*pieces, text[done:]])
