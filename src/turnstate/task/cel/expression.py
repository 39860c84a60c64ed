"""One expression of a task file: parsed, checked, and evaluated."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

from turnstate.machine.document import suggest
from turnstate.machine.spec import Formula
from turnstate.protocols.values import clean_text
from turnstate.task.cel.tree import INDEX, Node, path_text, tree_of, walk
from turnstate.task.cel.values import Failed, require_small, with_type

MOST_CHARACTERS = 4000
TYPE_NAMES = (
    "bool",
    "bytes",
    "double",
    "int",
    "list",
    "map",
    "null_type",
    "string",
    "type",
    "uint",
)
_FUNCTIONS = (
    "all charAt contains double duration endsWith exists exists_one filter getDate getDayOfMonth "
    "getDayOfWeek getFullYear getHours getMonth has indexOf int join lowerAscii map matches "
    "replace round size split startsWith string substring sum timestamp trim type upperAscii"
)
_SLIPS = {
    r"\b(and|or|not)\b": "Write &&, || and ! for and, or and not.",
    r"[^=!<>]=[^=]": "Write == to compare.",
    r"[‘’“”]": "Use straight quotes.",  # noqa: RUF001
    "\N{NO-BREAK SPACE}": "It has no-break spaces, as from a web page. Use plain ones.",
}
_LITERALS = {
    "duration": "Write it in h, m or s, as in duration('720h').",
    "timestamp": "Write it with its time and zone, as in timestamp('2030-01-31T12:00:00Z').",
    "matches": "Write the pattern in RE2's syntax.",
}


def _sum(numbers: list[Any]) -> int | float:
    if not all(type(number) in (int, float) for number in numbers):
        raise TypeError("sum takes a list of numbers")
    return math.fsum(numbers) if float in map(type, numbers) else int(sum(numbers))


@cache
def _library() -> Any:
    from cel_expr_python import cel

    return cel


@lru_cache(maxsize=256)
def _environment(types: frozenset[tuple[str, str]]) -> Any:
    cel, anything = _library(), _library().Type.DYN
    from cel_expr_python.ext.ext_strings import ExtStrings

    of_a_list = cel.Overload(
        "sum_list", return_type=anything, parameters=[cel.Type.List(anything)], impl=_sum
    )
    to_places = [
        cel.Overload(
            f"round_{kind.name()}",
            return_type=cel.Type.DOUBLE,
            parameters=[kind, cel.Type.INT],
            impl=lambda number, places: float(round(number, places)),
        )
        for kind in (cel.Type.DOUBLE, cel.Type.INT)
    ]
    return cel.NewEnv(
        variables={name: cel.Type(kind) for name, kind in types},
        extensions=[ExtStrings()],
        functions=[cel.FunctionDecl("sum", [of_a_list]), cel.FunctionDecl("round", to_places)],
    )


@lru_cache(maxsize=1024)
def _typed_program(text: str, types: frozenset[tuple[str, str]]) -> Any:
    return _environment(types).compile(text, disable_check=True)


def _cause(error: object) -> str:
    """The first line, without the library's status and position."""
    return re.sub(r"^[A-Z_]+: (ERROR: <input>:\S+ )?| \[[A-Z_]+\]$", "", str(error).split("\n")[0])


class Expression:
    """Making one checks its syntax. `check` does the rest, once the names are known."""

    def __init__(self, formula: Formula) -> None:
        # Some editors save an accent apart from its letter, and data seldom has it so.
        self.text = unicodedata.normalize("NFC", formula.text)
        self.place, self._formula = formula.place, formula
        if len(self.text) > MOST_CHARACTERS:
            raise self.place.error(
                f"an expression may have {MOST_CHARACTERS:,} characters. Move a part into 'let'."
            )
        if clean_text(self.text) != self.text:
            raise self.place.error("this holds half of a character. Write the character itself.")
        try:
            parsed = _environment(frozenset()).compile(self.text, disable_check=True)
        except RuntimeError as error:
            unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "''", self.text)
            hints = [hint for slip, hint in _SLIPS.items() if re.search(slip, unquoted)]
            cause = re.sub(r" expecting .*|^Syntax error: ", "", _cause(error))
            message = " ".join([f"this is not valid CEL ({cause}).", formula.doubt, *hints])
            raise self.place.error(" ".join(message.split())) from None
        self.tree = tree_of(parsed.serialize())
        self.variables = frozenset(
            node.name
            for node, bound in walk(self.tree)
            if node.kind == "name" and node.name not in bound
        ) - {*TYPE_NAMES}
        self._reads: dict[Node, list[tuple[str | None, bool]]] = {}

    def check(self, known: Collection[str], *, is_condition: bool) -> None:
        for name in sorted(self.variables - {*known}):
            if name == "None":
                raise self.place.error("unknown name 'None'. Write null.")
            meant = suggest(name, [*known, "true", "false", "null"])
            as_text = f"For the text, put it in quotes inside YAML's own: \"'{name}'\"."
            raise self.place.error(f"unknown name {name!r}. {meant} {as_text}")
        try:
            kind = self._program.return_type().name()
        except RuntimeError as error:
            if unknown := re.match(r"undeclared reference to '(\w+)'", cause := _cause(error)):
                meant = suggest(unknown[1], _FUNCTIONS.split())
                raise self.place.error(f"unknown function {unknown[1]!r}. {meant}") from None
            is_mixed = re.search(r"int, double|double, int", cause)
            hint = " Write a whole number as 10.0, or as double(...)." if is_mixed else ""
            raise self.place.error(f"the types do not fit: {cause}.{hint}") from None
        if is_condition and kind not in ("BOOL", "DYN"):
            raise self.place.error(f"this must be true or false, and is a {kind.lower()}.")
        for node, _ in walk(self.tree):
            self._check_literal(node)

    def _check_literal(self, node: Node) -> None:
        if node.kind == "call" and node.name in _LITERALS and node.parts[-1].kind == "constant":
            text = f"{node.name}({path_text(node.parts[-1], frozenset())})"
            try:
                self.part("''." * (len(node.parts) > 1) + text).evaluate({})
            except Failed:
                raise self.place.error(f"{text} is not valid. {_LITERALS[node.name]}") from None

    @cached_property
    def _program(self) -> Any:
        types = {name: "timestamp" if name == "now" else "dyn" for name in self.variables}
        return _environment(frozenset(types.items())).compile(self.text)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """A variable that is left out is an error only where its value matters."""
        try:
            value, error_type = self._program.eval(data=values), _library().Type.ERROR
            if value.type() == error_type and "Non-CEL value type" in value.value():
                typed = {name: with_type(each) for name, each in values.items()}
                types = frozenset((name, kind) for name, (_, kind) in typed.items())
                data = {name: each for name, (each, _) in typed.items()}
                value = _typed_program(self.text, types).eval(data=data)
            if value.type() == error_type:
                raise Failed(_cause(value.value()))
            require_small(plain := value.plain_value())
        except (RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise Failed(_cause(error)) from None
        return plain

    def part(self, text: str) -> "Expression":
        return _part(text, self._formula)

    @cached_property
    def paths(self) -> list[str]:
        """The values that it reads, such as `order.total`."""
        return list(dict.fromkeys(_longest_paths(self.tree, frozenset(TYPE_NAMES))))

    @cached_property
    def lookups(self) -> list[tuple[str, str | None]]:
        """Each variable that it looks a key up in. The key is None unless it is a plain path."""
        return [
            (node.parts[0].name, path_text(node.parts[1], bound))
            for node, bound in walk(self.tree)
            if node.name == INDEX
            and node.parts[0].kind == "name"
            and node.parts[0].name not in bound
        ]

    @cached_property
    def field_names(self) -> set[str]:
        return {node.name for node, _ in walk(self.tree) if node.kind == "field"}

    @cached_property
    def tests(self) -> set[tuple[str, str | None]]:
        """The lookups that it first asks about with `in`, and the facts with `has`."""
        found = [(node, bound) for node, bound in walk(self.tree) if node.name == "@in"]
        keys = {(x.parts[1].name, path_text(x.parts[0], bound)) for x, bound in found}
        return keys | {(node.name, None) for node, _ in walk(self.tree) if node.kind == "has"}

    @cached_property
    def fact_names(self) -> set[str | None]:
        """Those that it reads as `facts.NAME`."""
        return self.fields_of("facts")

    def reads_of(self, table: Node) -> list[tuple[str | None, bool]]:
        """For each use of the table: the key's path, if plain, and whether the row must exist."""
        if table not in self._reads:
            nodes, reads = list(walk(self.tree)), list[tuple[str | None, bool]]()
            for node, bound in nodes:
                if node.name == INDEX and node.parts[0] == table:
                    reads.append((path_text(node.parts[1], bound), True))
                elif node.name == "@in" and node.parts[1] == table:
                    reads.append((path_text(node.parts[0], bound), False))
            others = sum(node == table for node, _ in nodes) - len(reads)
            self._reads[table] = reads + [(None, False)] * others
        return self._reads[table]

    def fields_of(self, variable: str) -> set[str | None]:
        """Those that it reads of the variable. None stands for any other use of it."""
        found = [(x, x.parts[:1]) for x, bound in walk(self.tree) if variable not in bound]
        own = Node("name", variable)
        fields = [x.name for x, parts in found if x.kind in ("field", "has") and parts == (own,)]
        return {*fields, *[None] * (sum(x == own for x, _ in found) > len(fields))}


@lru_cache(maxsize=1024)
def _part(text: str, whole: Formula) -> Expression:
    return Expression(Formula(text, whole.place))


def _longest_paths(node: Node, bound: frozenset[object]) -> Iterator[str]:
    if node.kind != "constant" and (text := path_text(node, bound)):
        yield text
        return
    for place, part in enumerate(node.parts):
        is_inside = node.kind == "loop" and place > 1
        yield from _longest_paths(part, bound | {node.name, node.value} if is_inside else bound)
