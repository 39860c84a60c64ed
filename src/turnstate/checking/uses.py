"""How task files use arguments, results and `given`, and what that says of their kinds."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnstate.checking.tools import KnownTool, Tools
from turnstate.protocols.schemas import alternatives
from turnstate.protocols.values import JSON, Object
from turnstate.task.cel.functions import OVERLOADS
from turnstate.task.cel.tree import AND, CHOICE, INDEX, OR, Node
from turnstate.task.cel.values import kind_of
from turnstate.task.definitions import BoundExpression, Fact, Let
from turnstate.task.policy import Policy

NUMBERS = ("int", "double", "number")
"""A `number` is one of which it is not known whether it is whole."""
JSON_KINDS = frozenset({"null_type", "bool", "number", "string", "list", "map"})
DEEPEST = 6
_FROM_SCHEMA = {"null": "null_type", "boolean": "bool", "integer": "int", "array": "list"}
_FROM_SCHEMA |= {"object": "map", "string": "string", "number": "number"}
_BETWEEN_ALIKE = ("_<_", "_<=_", "_>_", "_>=_", "_+_", "_-_", "min", "max")
_KEYS = ("string", "number")
_HINTS = {"size": ["list"], "string": [], "timestamp": [], "user_said": []}
_FORM = re.compile(r"%(?:\.[0-9]+)?(.)")
_MOST_ROUNDS = 100


@dataclass(eq=False)
class Use:
    """How expressions use a value. Values that flow into one another share one."""

    kinds: set[str] = field(default_factory=set)
    fits: frozenset[str] = JSON_KINDS
    """The kinds that all its uses take, for when none of them names one."""
    hints: set[str] = field(default_factory=set)
    """The likeliest of those."""
    fields: "dict[str, Use]" = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    takes_null: bool = False
    """Whether `==`, `in` or `has` is given it, or a fact keeps it. All else fails on a null."""
    inner: "dict[str, Use]" = field(default_factory=dict)
    """Its `element` and its `key`, once they are used."""
    is_table: bool = False
    same_as: "Use | None" = None

    @property
    def root(self) -> "Use":
        use = self
        while use.same_as:
            use = use.same_as
        return use

    def part(self, name: str) -> "Use":
        return self.root.inner.setdefault(name, Use())

    def field(self, name: str) -> "Use":
        self.root.kinds.add("map")
        return self.root.fields.setdefault(name, Use())

    def narrow(self, fits: Iterable[str], *hints: str) -> None:
        self.root.fits = self.root.fits.intersection(fits)
        self.root.hints.update(hints)

    @property
    def likely_kinds(self) -> set[str]:
        """Its kinds, apart from null. Where no use names one, a guess that all uses can take."""
        use = self.root
        if kinds := use.kinds & JSON_KINDS - {"null_type"}:
            return kinds
        liked = [*sorted(use.hints, reverse=True), "string", *sorted(use.fits)]
        return next(({kind} for kind in liked if kind in use.fits), use.hints or {"string"})

    def join(self, other: "Use") -> "Use":
        if (own := self.root) is not (other := other.root):
            other.same_as = own
            own.narrow(other.fits, *other.hints)
            own.kinds |= other.kinds
            own.is_table |= other.is_table
            own.takes_null |= other.takes_null
            own.optional |= other.optional
            for name, use in list(other.fields.items()):
                own.root.fields.setdefault(name, use).join(use)
            for name, use in list(other.inner.items()):
                own.root.inner.setdefault(name, use).join(use)
        return self


class Uses:
    """The uses of all that comes from outside the files."""

    def __init__(self, policies: Sequence[Policy], tools: Tools) -> None:
        self.given = Use({"map"})
        self.calls = {tool: {"args": Use({"map"}), "result": Use()} for tool in tools.values()}
        self._facts: dict[Fact, Use] = {}
        self._copies: dict[str, Use] = {}
        """The key of each machine with `per`."""
        self._alike: list[tuple[Use, Use]] = []
        self._look_ups: list[tuple[Use, Use, bool]] = []
        """A container, what it is asked for or a loop's variable, and whether that is an index."""
        self._keys: list[Use] = []
        declared = [x.spec.business.given for policy in policies for x in policy.files]
        self._schemas: list[tuple[Use, Object]] = [(self.given, dict(x)) for x in declared if x]
        for tool, names in self.calls.items():
            self._schemas += [(names["args"], tool.arguments or {})]
            self._schemas += [(names["result"], tool.result or {})]
        for policy in policies:
            for tool, names in self.calls.items():
                self._read_for(policy, tool, names)
            for promise in (x for file in policy.files for x in file.promises):
                if not promise.is_about_calls:
                    self._of(promise.require, {}).root.kinds.add("bool")
        self._settle()

    def _read_for(self, policy: Policy, tool: KnownTool, names: dict[str, Use]) -> None:
        for bound, is_condition in conditions_on(policy, tool):
            use = self._of(bound, dict(names))
            use.root.kinds.update(["bool"] if is_condition else [])
        for task in (task for task in policy.tasks if task.name_for(tool.names) in task.tools):
            if task.per:
                key = names["args"].field(task.per)
                key.narrow(_KEYS)
                self._alike.append((self._copies.setdefault(task.name, key), key))
            rows = (row for row in task.spec.rows if row.trigger in tool.names)
            for guard in (x for row in rows for x in row.conditions + row.unless):
                if guard.partition(".")[0] == "result":
                    use = names["result"]
                    for name in guard.split(".")[1:]:
                        use = use.field(name)
                    use.root.kinds.add("bool")
        for _, fact, source in policy.sources_for(tool.names):
            known = dict(names)
            if source.each:
                listed = self._of(source.each, known)
                listed.root.kinds.add("list")
                known["item"] = listed.part("element")
            if source.when:
                self._of(source.when, known).root.kinds.add("bool")
            row = self._fact(fact).part("element") if fact.is_table else self._fact(fact)
            row.join(self._of(source.value, known)).root.takes_null = True
            if source.key:
                self._keys.append(key := self._of(source.key, known))
                key.narrow(_KEYS)
                self._alike.append((self._fact(fact).part("key"), key))

    def _fact(self, fact: Fact) -> Use:
        if fact not in self._facts:
            self._facts[fact] = Use({"map"}, is_table=True) if fact.is_table else Use()
            if fact.initial:
                self._alike.append((self._facts[fact], self._of(fact.initial, {})))
        return self._facts[fact]

    def _settle(self) -> None:
        """Pass what is known of each value on to those that it meets, until nothing is new."""
        self._spread()
        # Only now is it known whether a look-up or a loop is about keys or about elements.
        for container, key, is_index in self._look_ups:
            if is_index and container.root.kinds.isdisjoint(["list", "map"]):
                container.root.kinds.add("list" if key.likely_kinds == {"number"} else "map")
        self._spread()
        for container, key, is_index in self._look_ups:
            if "map" in container.likely_kinds:
                key.narrow(_KEYS if is_index else JSON_KINDS)
                self._alike.append((container.part("key"), key))
            elif is_index:
                key.root.kinds.add("number")
            else:
                self._alike.append((container.part("element"), key))
        self._spread()
        for kinds in (key.root.kinds for key in self._keys):
            kinds.update(["string"] if kinds & {"map", "list"} else [])

    def _spread(self) -> None:
        before = None
        for _ in range(_MOST_ROUNDS):
            for use, schema in self._schemas:
                _declare(use, schema, schema, DEEPEST)
            pairs = list(_with_parts(self._alike))
            for one, other in pairs:
                _pass_on(other, one)
                _pass_on(one, other)
            uses = (use for pair in pairs for use in pair)
            known = [(len(x.kinds), x.fits, len(x.hints), x.takes_null) for x in uses]
            if known == before:
                return
            before = known

    def _of(self, bound: BoundExpression, known: dict[Any, Use]) -> Use:
        return self._walk(bound.expression.tree, bound.names, known, {})

    def _walk(
        self,
        node: Node,
        names: Mapping[str, Fact | Let],
        known: dict[Any, Use],
        local: dict[str, Use],
    ) -> Use:
        if node.kind == "constant":
            return Use({json_kind(kind_of(node.value))})
        if node.kind == "name":
            return local.get(node.name) or self._named(node.name, names, known)
        if node.kind in ("field", "has") and node.parts == (Node("name", "facts"),):
            return self._named(node.name, names, known) if node.kind == "field" else Use({"bool"})
        if node.kind == "loop":
            over = self._walk(node.parts[0], names, known, local)
            over.narrow(["list", "map"], "list")
            inside = {**local, node.value: Use()}
            self._look_ups.append((over, inside[node.value], False))
            return _of_loop(
                node, inside, [self._walk(x, names, known, inside) for x in node.parts[1:]]
            )
        if node.name == "format" and [x.kind for x in node.parts] == ["constant", "list"]:
            template, values = node.parts
            return _of_format(template, [self._walk(x, names, known, local) for x in values.parts])
        parts = [self._walk(part, names, known, local) for part in node.parts]
        if node.kind in ("field", "has"):
            parts[0].root.optional.update([node.name] if node.kind == "has" else [])
            return (
                _field_of(parts[0], node.name) if node.kind == "field" else _tested(parts[0], node)
            )
        if node.kind == "call":
            return self._call(node, parts)
        built = Use({node.kind})
        if node.kind == "list":
            self._alike += ((built.part("element"), part) for part in parts)
        else:
            self._alike += ((built.part("key"), key) for key in parts[::2])
            for key, value in zip(node.parts[::2], parts[1::2], strict=True):
                built.field(str(key.value)).join(value)
                self._alike.append((built.part("element"), value))
        return built

    def _named(self, name: str, names: Mapping[str, Fact | Let], known: dict[Any, Use]) -> Use:
        if isinstance(named := names.get(name), Let):
            if named not in known:
                known[named] = self._of(named.value, known)
            return known[named]
        if named:
            return self._fact(named)
        if name in ("approved", "confirmed"):
            return Use({"bool"})
        return self.given if name == "given" else known.get(name) or Use()

    def _call(self, node: Node, parts: list[Use]) -> Use:
        name, first = node.name, parts[0].root
        if name in (AND, OR, "!_", CHOICE):
            for part in parts[:1] if name == CHOICE else parts:
                part.root.kinds.add("bool")
            return parts[1].join(parts[2]) if name == CHOICE else Use({"bool"})
        if name in (INDEX, "@in"):
            return self._look_up(node, *(parts if name == INDEX else parts[::-1]))
        if name in ("_==_", "_!=_"):
            self._alike.append((parts[0], parts[1]))
            for part in parts:
                part.root.takes_null = True
            return Use({"bool"})
        if name == "dyn":
            return first
        if name == "type":
            first.kinds |= JSON_KINDS
        return self._overloaded(name, parts)

    def _look_up(self, node: Node, container: Use, key: Use) -> Use:
        is_index, written = node.name == INDEX, node.parts[node.name == INDEX].value
        key.root.takes_null |= not is_index
        container.root.optional.update(
            [written] if isinstance(written, str) and not is_index else []
        )
        if isinstance(written, str) and (is_index or "map" in container.root.kinds):
            found = _field_of(container, written)
            return found if is_index else Use({"bool"})
        container.narrow(["list", "map"], "list")
        self._look_ups.append((container, key, is_index))
        return container.part("element") if is_index else Use({"bool"})

    def _overloaded(self, name: str, parts: list[Use]) -> Use:
        fitting = {x: y for x, y in OVERLOADS[name].items() if len(x) == len(parts)}
        returned = {json_kind(overload.returns or "") for overload in fitting.values()}
        result = Use(returned - {""} if len(returned) == 1 else set())
        for place, part in enumerate(parts):
            kinds = {json_kind(signature[place]) for signature in fitting} & JSON_KINDS
            part.root.kinds.update(kinds if len(kinds) == 1 else [])
            part.narrow(kinds, *_HINTS.get(name, ["number"]))
        if name in _BETWEEN_ALIKE and len(parts) == 2:
            self._alike.append((parts[0], parts[1]))
            self._alike += [] if result.kinds else [(result, parts[0])]
        elif name in ("sum", "min", "max"):
            parts[0].part("element").root.kinds.add("number")
            result.kinds.add("number")
        return result


def _with_parts(pairs: Iterable[tuple[Use, Use]]) -> Iterator[tuple[Use, Use]]:
    """Yield values that meet, and then their fields and elements, which meet too."""
    queue, seen = [(*pair, 0) for pair in pairs], set[frozenset[Use]]()
    for first, second, depth in queue:
        one, other = first.root, second.root
        if one is other or depth > DEEPEST or frozenset([one, other]) in seen:
            continue
        seen.add(frozenset([one, other]))
        yield one, other
        for name in dict.fromkeys([*one.inner, *other.inner]):
            queue.append((one.part(name), other.part(name), depth + 1))
        for name in dict.fromkeys([*one.fields, *other.fields]):
            queue.append((_field_of(one, name), _field_of(other, name), depth + 1))


def _pass_on(source: Use, use: Use) -> None:
    """Where two uses disagree it may be either, or a slip in one would rule out all real calls."""
    use.kinds |= source.kinds - {"null_type"}
    use.narrow(source.fits, *source.hints)
    use.takes_null |= source.takes_null


def _declare(use: Use, schema: JSON, root: Object, depth: int) -> None:
    """Give a value the kinds that a schema names, so that they reach the values that it meets."""
    members = alternatives(schema, root) if depth and isinstance(schema, dict) else []
    for member in members if all(map(kinds_in, members)) else ():
        use.root.kinds |= (kinds := set(map(json_kind, kinds_in(member))) - {"null_type"})
        others = member.get("items" if "list" in kinds else "additionalProperties")
        if element := use.root.inner.get("element"):
            _declare(element, others, root, depth - 1)
        for name, part in list(use.root.fields.items()):
            _declare(part, member.get("properties", {}).get(name, others), root, depth - 1)


def choices_in(member: Object) -> list[JSON] | None:
    choices: list[JSON] | None = [member["const"]] if "const" in member else member.get("enum")
    return None if any(isinstance(x, dict | list) for x in choices or ()) else choices


def kinds_in(member: Object) -> set[str]:
    named = member.get("type", "object" if "properties" in member else [])
    kinds = {_FROM_SCHEMA[x] for x in ([named] if isinstance(named, str) else named)}
    return kinds or {
        kind_of(x) if type(x) is not float else "number" for x in choices_in(member) or ()
    }


def json_kind(kind: str) -> str:
    return "number" if kind in NUMBERS else kind


def _field_of(owner: Use, name: str) -> Use:
    return owner.part("element") if owner.root.is_table else owner.field(name)


def _tested(owner: Use, node: Node) -> Use:
    _field_of(owner, node.name).root.takes_null |= not owner.root.is_table
    return Use({"bool"})


def _of_format(template: Node, values: list[Use]) -> Use:
    """Give each value the kind that its place takes. Unlike other lists, this one is mixed."""
    forms = (form for form in _FORM.findall(str(template.value)) if form != "%")
    for form, value in zip(forms, values, strict=False):
        value.root.kinds.update(["number"] if form in "dfeo" else [])
    return Use({"string"})


def _of_loop(node: Node, inside: Mapping[str, Use], parts: list[Use]) -> Use:
    for test in parts[:-1] if node.name == "map" else parts:
        test.root.kinds.add("bool")
    if node.name not in ("map", "filter"):
        return Use({"bool"})
    return Use({"list"}, inner={"element": parts[-1] if node.name == "map" else inside[node.value]})


def conditions_on(policy: Policy, tool: KnownTool) -> Iterator[tuple[BoundExpression, bool]]:
    for file in policy.files:
        for rule in file.rules + file.promises:
            if tool.name_in(rule.spec):
                yield rule.require, rule.spec.about != "quote"
        for row in (row for row in file.spec.rows if row.when and row.trigger in tool.names):
            yield file.conditions[row.conditions[-1]], True
