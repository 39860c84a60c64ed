"""One expression of a task file: parsed, checked, and ready to evaluate."""

import re
import unicodedata
from collections.abc import Collection, Iterator

from turnstate.machine.document import suggest
from turnstate.machine.spec import Formula
from turnstate.protocols.values import clean_text
from turnstate.support.cached import cached_property
from turnstate.task.cel.evaluation import TYPES, Program, compiled, mismatch
from turnstate.task.cel.functions import OVERLOADS
from turnstate.task.cel.tree import AND, CHOICE, OR, Node, free_names, parts_of, path_text, walk
from turnstate.task.cel.values import Failed, kind_of

MOST_CHARACTERS = 4000
_SLIPS = {
    r"\b(and|or|not)\b": "Write &&, || and ! for and, or and not.",
    r"[^=!<>]=[^=]": "Write == to compare.",
    r"[‘’“”]": "Use straight quotes.",  # noqa: RUF001
    "\N{NO-BREAK SPACE}": "It has no-break spaces, as from a web page. Use plain ones.",
}
_LITERALS = {
    "duration": "Write it in h, m or s, as in duration('720h').",
    "timestamp": "Write a date, or a time with its zone, as in '2030-01-31T12:00:00Z'.",
    "matches": "Write the pattern in RE2's syntax.",
}


class Expression:
    """Making one checks its syntax. `check` does the rest, once the names are known."""

    def __init__(self, formula: Formula) -> None:
        from turnstate.task.cel.parser import parse  # An agent without rules never loads it.

        # Some editors save an accent apart from its letter, and data seldom has it so.
        self.text, self.place = unicodedata.normalize("NFC", formula.text), formula.place
        if len(self.text) > MOST_CHARACTERS:
            raise self.place.error(
                f"an expression may have {MOST_CHARACTERS:,} characters. Move a part into 'let'."
            )
        if clean_text(self.text) != self.text:
            raise self.place.error("this holds half of a character. Write the character itself.")
        try:
            self.tree = parse(self.text)
        except Failed as cause:
            unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "''", self.text)
            hints = [hint for slip, hint in _SLIPS.items() if re.search(slip, unquoted)]
            message = " ".join([f"this is not valid CEL ({cause}).", formula.doubt, *hints])
            raise self.place.error(" ".join(message.split())) from None
        self.variables = free_names(self.tree) - TYPES.keys()

    def check(self, known: Collection[str], *, is_condition: bool) -> None:
        for name in sorted(self.variables - {*known}):
            if name == "None":
                raise self.place.error("unknown name 'None'. Write null.")
            meant = suggest(name, [*known, "true", "false", "null"])
            as_text = f"For the text, put it in quotes inside YAML's own: \"'{name}'\"."
            raise self.place.error(f"unknown name {name!r}. {meant} {as_text}")
        kind = self._kind_of(self.tree, frozenset())
        if is_condition and kind not in ("bool", None):
            raise self.place.error(f"this must be true or false, and is a {kind}.")

    def _kind_of(self, node: Node, bound: frozenset[str]) -> str | None:
        """Return the node's type where the text alone shows it, and refuse types that clash."""
        kinds = tuple(self._kind_of(*part) for part in parts_of(node, bound))
        match node.kind:
            case "constant":
                return kind_of(node.value)
            case "name" if node.name not in bound:
                return "timestamp" if node.name == "now" else "type" if node.name in TYPES else None
            case "field" | "has":
                self._require(kinds[0] in (None, "map"), f".{node.name}", kinds)
                return "bool" if node.kind == "has" else None
            case "list" | "map":
                return node.kind
            case "loop":
                tests = kinds[1:-1] if node.name == "map" else kinds[1:]
                fits = kinds[0] in (None, "list", "map") and {*tests} <= {None, "bool"}
                self._require(fits, node.name, kinds)
                return "list" if node.name in ("map", "filter") else "bool"
            case "call":
                return self._returned_by(node, kinds)
        return None

    def _returned_by(self, node: Node, kinds: tuple[str | None, ...]) -> str | None:
        if (name := node.name) in (AND, OR):
            self._require({*kinds} <= {None, "bool"}, name, kinds)
            return "bool"
        if name == CHOICE:
            self._require(kinds[0] in (None, "bool") and _may_meet(*kinds[1:]), name, kinds)
            return kinds[1] if kinds[1] == kinds[2] else None
        if name not in OVERLOADS:
            meant = suggest(name, [*filter(str.isalpha, OVERLOADS), "has"])
            raise self.place.error(f"unknown function {name!r}. {meant}")
        fitting = [
            overload
            for wanted, overload in OVERLOADS[name].items()
            if len(wanted) == len(kinds) and all(map(_may_be, kinds, wanted))
        ]
        is_comparable = name not in ("_==_", "_!=_") or _may_meet(*kinds)
        self._require(bool(fitting) and is_comparable, name, kinds)
        if name in _LITERALS and node.parts[-1].kind == "constant":
            self._check_literal(name, node.parts[-1])
        returned = {overload.returns for overload in fitting}
        return returned.pop() if len(returned) == 1 else None

    def _require(self, fits: bool, name: str, kinds: tuple[str | None, ...]) -> None:
        if not fits:
            raise self.place.error(f"the types do not fit: {mismatch(name, kinds)}.")

    def _check_literal(self, name: str, literal: Node) -> None:
        values = ["", literal.value] if name == "matches" else [literal.value]
        try:
            OVERLOADS[name][tuple(map(kind_of, values))].function(*values)
        except (Failed, ValueError, OverflowError, OSError):
            text = f"{name}({path_text(literal, frozenset())})"
            raise self.place.error(f"{text} is not valid. {_LITERALS[name]}") from None

    @cached_property
    def program(self) -> Program:
        return compiled(self.tree)

    @cached_property
    def paths(self) -> dict[str, Program]:
        """The values that it reads, such as `order.total`."""
        return {text: compiled(node) for text, node in _longest_paths(self.tree, frozenset(TYPES))}

    def fields_of(self, variable: str) -> set[str | None]:
        """Return the fields of `variable` that are read. None stands for any other use of it."""
        found = [(x, x.parts[:1]) for x, bound in walk(self.tree) if variable not in bound]
        own = Node("name", variable)
        fields = [x.name for x, parts in found if x.kind in ("field", "has") and parts == (own,)]
        has_other_uses = sum(x == own for x, _ in found) > len(fields)
        return {*fields, None} if has_other_uses else {*fields}


def _may_be(kind: str | None, wanted: str) -> bool:
    return kind in (None, wanted)


def _may_meet(*kinds: str | None) -> bool:
    """Return whether values of `kinds` can be compared, or be the two sides of a choice."""
    return len(known := {*kinds} - {None, "null_type"}) < 2 or known == {"int", "double"}


def _longest_paths(node: Node, bound: frozenset[str]) -> Iterator[tuple[str, Node]]:
    if node.kind != "constant" and (text := path_text(node, bound)):
        yield text, node
    else:
        for part in parts_of(node, bound):
            yield from _longest_paths(*part)
