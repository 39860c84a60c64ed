"""YAML as text, lists and mappings that remember their line.

Only nodes are composed, never objects: loading runs no code, and `no` or `on` stay words.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import yaml

from turnstate.machine.spec import Formula, Place

_CORE_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _CORE_TAG + name
    for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "map", "seq")
}
_LONGEST_SOURCE = 5000
_MOST_PARTS, _DEEPEST_DATA = 100_000, 50
_JSON_WORD = re.compile(r"(?i)true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")
_COMMENT = re.compile(r"[ \t]+(#.*)")
_CUT_AT_HASH = "YAML takes the rest of this line, from ' #', as a comment. Put the text in quotes."
_QUOTE_IT = (
    "Put an expression or a sentence in double quotes if it holds ': ', begins with a quote or a "
    "bracket, or stands inside {...}."
)


def suggest(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    if close := get_close_matches(normalize("NFKC", word).lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


@dataclass(frozen=True)
class Value:
    node: yaml.Node
    file: str
    file_text: str = field(repr=False)

    def __post_init__(self) -> None:
        # A lone `!` is a tag too, and YAML would drop it without a word.
        if self.node.tag not in _PLAIN_TAGS or re.match(r"(&\S+\s+)?!(?!!)", self._source):
            raise self.place.error(
                f"the tag {self._source.split()[0]!r} is not allowed. Remove it. If it begins an "
                "expression, put that in double quotes."
            )

    def _part(self, node: yaml.Node) -> "Value":
        return Value(node, self.file, self.file_text)

    @property
    def _source(self) -> str:
        start = self.node.start_mark
        end = min(self.node.end_mark.index, start.index + _LONGEST_SOURCE)
        return self.file_text[start.index : end]

    @property
    def _comment(self) -> str:
        """What follows a text without quotes on its line, from the `#` on."""
        end = self.node.end_mark
        is_plain = isinstance(self.node, yaml.ScalarNode) and not self.node.style
        found = _COMMENT.match(self.file_text, end.index) if is_plain else None
        return found[1] if found else ""

    @property
    def place(self) -> Place:
        return Place(self.file, self.node.start_mark.line + 1)

    @property
    def is_null(self) -> bool:
        return self.node.tag == _CORE_TAG + "null"

    @property
    def is_text(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.is_null

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_empty(self) -> bool:
        return self.is_null and not self.node.value

    def text(self, what: str) -> str:
        if not self.is_text:
            raise self.place.error(f"{what} must be one word or line of text. Write it as such.")
        return str(self.node.value).strip()

    def sentence(self, what: str) -> str:
        if re.match(r"#\S", self._comment):
            raise self.place.error(f"{_CUT_AT_HASH} For a comment, put a space after the #.")
        return self.text(what)

    def formula(self, what: str) -> Formula:
        """Read an expression. A list or a mapping in YAML's brackets is taken as it is written."""
        if self.is_empty:
            raise self.place.error(f"{what} is empty. Write an expression.")
        if self.node.tag == _CORE_TAG + "timestamp":
            raise self.place.error(
                f"{what} would be read as a subtraction. Write timestamp('2030-01-31T12:00:00Z'), "
                "or for a text \"'2030-01-31'\"."
            )
        if isinstance(self.node, yaml.ScalarNode):
            text = "null" if self.is_null else self.text(what)
            return Formula(text, self.place, _CUT_AT_HASH if self._comment else "")
        if not getattr(self.node, "flow_style", False):
            raise self.place.error(f"{what} must be an expression. {_QUOTE_IT}")
        return Formula(self._source, self.place)

    def data(self, what: str) -> Any:
        """Read JSON data. Only what JSON would take for a number or a truth is no text."""
        budget = itertools.count()

        def read(value: Value, depth: int) -> Any:
            if next(budget) > _MOST_PARTS or depth > _DEEPEST_DATA:
                raise self.place.error(f"{what} is too large, or is nested too deeply.")
            if value.is_mapping:
                return {key: read(x, depth + 1) for key, x in value.fields(what).items()}
            if value.is_list:
                return [read(item, depth + 1) for item in value.items(what)]
            node = value.node
            assert isinstance(node, yaml.ScalarNode)
            if not node.style and _JSON_WORD.fullmatch(node.value):
                return json.loads(node.value.lower())
            return None if value.is_null else node.value

        return read(self, 0)

    def flag(self, what: str) -> bool:
        if self.node.tag != _CORE_TAG + "bool":
            raise self.place.error(f"{what} must be true or false.")
        return self.text(what).lower() in ("true", "yes", "on")

    def items(self, what: str) -> list["Value"]:
        if self.is_null:
            return []
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.place.error(f"{what} must be a list. Start each entry with '- '.")
        return [self._part(node) for node in self.node.value]

    def words(self, what: str) -> tuple[str, ...]:
        if isinstance(self.node, yaml.SequenceNode):
            return tuple(item.text(what) for item in self.items(what))
        return (self.text(what),)

    def fields(
        self, what: str, allowed: Collection[str] | None = None, required: Collection[str] = ()
    ) -> dict[str, "Value"]:
        found = self._entries(what, allowed, set())
        for key in required:
            if key not in found:
                raise self.place.error(f"{what} has no {key!r}. Add it.")
        return found

    def _entries(
        self, what: str, allowed: Collection[str] | None, seen: set[yaml.Node]
    ) -> dict[str, "Value"]:
        # Each mapping is merged once, so aliases can neither loop nor multiply.
        if self.is_null or self.node in seen:
            return {}
        seen.add(self.node)
        if not isinstance(self.node, yaml.MappingNode):
            raise self.place.error(f"{what} must be a mapping. Write it as 'key: value' pairs.")
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key_node, value_node in self.node.value:
            value = self._part(value_node)
            if key_node.tag == _CORE_TAG + "merge":
                is_list = isinstance(value_node, yaml.SequenceNode)
                for parent in value.items("'<<'") if is_list else [value]:
                    merged = parent._entries(what, allowed, seen) | merged
                continue
            key = self._part(key_node)
            name = key.text("a key")
            if name in own:
                raise key.place.error(f"{name!r} appears twice in {what}. Keep one.")
            if allowed is not None and name not in allowed:
                hint = suggest(name, allowed)
                if value.is_empty and self.node.flow_style:
                    hint = f"If it is part of a text with a comma, quote that text. {hint}"
                elif self.node.flow_style and not name.isidentifier():
                    hint = _QUOTE_IT
                raise key.place.error(f"unknown key {name!r} in {what}. {hint}")
            own[name] = value
        return merged | own


def parse(data: bytes, file: str) -> Value:
    try:
        node = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        remedy = f"Check the indentation, brackets and quotes. {_QUOTE_IT}"
        if "\N{NO-BREAK SPACE}".encode() in data:
            remedy = (
                "The file has no-break spaces, as from a web page. Replace them with plain ones."
            )
        raise Place(file, line).error(f"this is not valid YAML ({problem}). {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        raise Place(file, line).error(
            f"this is not text ({error.reason}). Save the file as UTF-8."
        ) from None
    except RecursionError:
        raise Place(file, 1).error("the YAML is nested too deeply. Flatten it.") from None
    if node is None:
        raise Place(file, 1).error("the file is empty. Give it a 'name' and 'transitions'.")
    return Value(node, file, str(node.start_mark.buffer))


def parse_shipped(data: bytes, file: str) -> Value:
    """Parse one of turnstate's own files with libyaml, since every agent begins with that.

    A user's file takes `parse`: libyaml explains a mistake less well, and deep nesting crashes it.
    """
    text = data.decode()
    node = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    assert node
    return Value(node, file, text)
