"""What a quote needs of a text that is not known: that it has a value, and is not blank."""

import re
from collections.abc import Sequence
from fractions import Fraction

from turnstate.checking.proving.terms import Term, all_of, any_of, equal, identity, negated
from turnstate.checking.proving.values import Option, Value, World
from turnstate.task.cel.texts import formatted
from turnstate.task.cel.values import Failed

_SAMPLES: dict[str, object] = {
    "null_type": None,
    "bool": True,
    "int": 1,
    "double": Fraction(1, 2),
    "number": Fraction(1, 2),
    "string": "",
}
_PLAIN_CLAUSE = re.compile(r"%%|%(?:\.[0-9]{1,2})?[sdf]")
"""One that takes every value of a kind, or none."""


def has_words(world: World, value: Value) -> Term:
    """Return whether a value is a text that is not blank, as a quote must be."""
    texts = value.of_kind("string")
    return any_of(*(all_of(text.when, negated(_is_blank(world, text))) for text in texts))


def _is_blank(world: World, text: Option) -> Term:
    def when_not_noted() -> Term:
        if world.is_search:
            return equal(text.content, world.term_of(Option(True, "string", "")))
        return world.truth()

    if text.is_known:
        return not text.content.strip()
    return world.once(("is blank", identity(text.content)), when_not_noted)


def note_blankness(world: World, name: str, operands: Sequence[Option], made: Value) -> None:
    """Record whether the text that a function has made is blank, where its operands say."""
    first = operands[0]
    writes_a_value = name == "string" and first.kind not in ("string", "bytes")
    fills_in_words = name == "format" and first.is_known and _has_own_words(first.content)
    if writes_a_value or fills_in_words:
        is_blank = False
    elif name == "_+_" and first.kind == "string":
        is_blank = all_of(*(_is_blank(world, part) for part in operands))
    else:
        return
    for text in made.of_kind("string"):
        world.once(("is blank", identity(text.content)), lambda: is_blank)


def _has_own_words(template: str) -> bool:
    words = _PLAIN_CLAUSE.sub("", template)
    return "%" not in words and bool(words.strip())


def format_succeeds(template: Option, values: Option) -> Term | None:
    """Return whether `format` has a value. None if the kinds of its values do not decide that."""
    if not template.is_known or "%" in _PLAIN_CLAUSE.sub("", template.content):
        return None
    clauses = [x for x in _PLAIN_CLAUSE.findall(template.content) if x != "%%"]
    length = values.content.length
    if not isinstance(length, int):
        return None
    if length < len(clauses):
        return False
    parts = [values.content.at(place) for place in range(len(clauses))]
    if any(option.kind not in _SAMPLES for part in parts for option in part.options):
        return None
    return all_of(*map(_fits, clauses, parts))


def _fits(clause: str, value: Value) -> Term:
    def is_written(kind: str) -> bool:
        try:
            formatted(clause, [_SAMPLES[kind]])
        except Failed:
            return False
        return True

    return any_of(*(option.when for option in value.options if is_written(option.kind)))
