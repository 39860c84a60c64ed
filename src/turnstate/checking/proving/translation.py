"""Translate an expression's tree, which is the one that the evaluator compiles."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

from turnstate.checking.proving.functions import apply
from turnstate.checking.proving.shapes import ANYTHING
from turnstate.checking.proving.signatures import table_summed_by
from turnstate.checking.proving.terms import (
    Term,
    all_of,
    any_of,
    equal,
    identity,
    implies,
    negated,
)
from turnstate.checking.proving.unknowns import unknown
from turnstate.checking.proving.values import (
    Built,
    Composite,
    Elements,
    Fields,
    Listed,
    Member,
    Option,
    Value,
    World,
    known,
    single,
    verdict,
)
from turnstate.task.cel.evaluation import TYPES
from turnstate.task.cel.tree import AND, CHOICE, INDEX, OR, USER_SAID, Node, free_names
from turnstate.task.definitions import BoundExpression, Fact, Let

Names = Mapping[str, Fact | Let]
Locals = Mapping[str, Value]
FACTS = (Node("name", "facts"),)


class SymbolicScope:
    """As `Scope`. `variable` gives a built-in name's value, and `rows` a fact as a map."""

    def __init__(
        self, world: World, variable: Callable[[str], Value], rows: Callable[[Fact], Value]
    ) -> None:
        self._world, self._variable, self._rows = world, variable, rows
        self._lets: dict[Let, Value] = {}

    def value(self, bound: BoundExpression) -> Value:
        outer, self._world.place = self._world.place, str(bound.expression.place)
        value = self._of(bound.expression.tree, bound.names, {})
        self._world.place = outer
        return value

    def _named(self, name: str, names: Names) -> Value:
        if isinstance(named := names.get(name), Let):
            if named not in self._lets:
                self._lets[named] = self.value(named.value)
            return self._lets[named]
        if named is None:
            return single("type", TYPES[name]) if name in TYPES else self._variable(name)
        rows = self._rows(named)
        return rows if named.is_table else apply(self._world, INDEX, [rows, single("int", 0)])

    def _of(self, node: Node, names: Names, local: Locals) -> Value:
        world = self._world
        if node.kind == "constant":
            return known(world, node.value)
        if node.kind == "name":
            return local.get(node.name) or self._named(node.name, names)
        if node.kind == "loop":
            return self._loop(node, names, local)
        summed = table_summed_by(node, names)
        if summed and summed.name not in local and (total := self._total(summed)):
            return total
        if node.parts == FACTS and "facts" not in local:
            fact = names[node.name]
            assert isinstance(fact, Fact)
            if node.kind == "field":
                return self._named(node.name, names)
            is_known = apply(world, "@in", [single("int", 0), self._rows(fact)])
            return single("bool", True) if fact.is_table else is_known
        parts = [self._of(part, names, local) for part in node.parts]
        if node.kind in ("field", "has"):
            owner, name = Value(parts[0].of_kind("map")), known(world, node.name)
            if node.kind == "field":
                return apply(world, INDEX, [owner, name])
            return apply(world, "@in", [name, owner])
        if node.kind == "call":
            return self._call(node.name, parts)
        exists = all_of(*(part.exists for part in parts))
        if node.kind == "list":
            return single("list", Listed(world, [Member(True, part) for part in parts]), exists)
        keys = [world.keys_in(Value(key.of_kind("string", "int", "bool"))) for key in parts[::2]]
        apart = (negated(equal(one[1], other[1])) for one, other in combinations(keys, 2))
        built = Built(world, list(zip(parts[::2], parts[1::2], strict=True)))
        return single("map", built, all_of(exists, *(is_key for is_key, _ in keys), *apart))

    def _total(self, table: Fact) -> Value | None:
        rows: Fields = self._rows(table).options[0].content
        return rows.total()

    def _call(self, name: str, parts: list[Value]) -> Value:
        world = self._world
        if name == CHOICE:
            test, then, otherwise = parts
            return world.joined([*then.only(test.is_true), *otherwise.only(test.is_false)])
        if name in (AND, OR):
            return _decided([Member(True, part) for part in parts], decisive=name == OR)
        if name == USER_SAID:
            return apply(world, "@in", [parts[0], self._variable(name)])
        return apply(world, name, parts)

    def _purpose(self, node: Node, names: Names, local: Locals) -> object:
        """Return a key that two loops share only if they have the same value."""
        read: list[object] = []
        for name in sorted(free_names(node)):
            if name == "facts" and name not in local:
                read += (self._rows(x).identity for x in names.values() if isinstance(x, Fact))
            elif name not in local and isinstance(let := names.get(name), Let):
                read.append(self._purpose(let.value.expression.tree, let.value.names, {}))
            else:
                read.append((local.get(name) or self._named(name, names)).identity)
        return node, *read

    def _lists_in(self, over: Value) -> list[Option]:
        """Return what a loop runs over: a list, or the keys of a map."""
        keys = (x for rows in over.of_kind("map") for x in rows.content.keys().only(rows.when))
        return [*over.of_kind("list"), *keys]

    def _loop(self, node: Node, names: Names, local: Locals) -> Value:
        world, over = self._world, self._of(node.parts[0], names, local)
        purpose = None if world.is_search else self._purpose(node, names, local)

        def body(part: Node) -> Callable[[Value], Value]:
            found: dict[Value, Value] = {}

            def of(element: Value) -> Value:
                if element not in found:
                    found[element] = self._of(part, names, {**local, node.value: element})
                return found[element]

            return of

        parts = list(map(body, node.parts[1:]))
        value = world.joined(
            option
            for each in self._lists_in(over)
            for option in _looped(world, node.name, each.content, parts, purpose).only(each.when)
        )
        # The same loop may have run over fewer samples before, and has the same value all the same.
        first = value if world.is_search else world.once(("loop", purpose), lambda: value)
        if first is not value:
            world.assume(equal(first.exists, value.exists), equal(first.is_true, value.is_true))
        return value


def _decided(tests: Sequence[Member], *, decisive: bool) -> Value:
    """Return `decisive` if any test gives it, even if another fails."""
    if decisive:
        is_true = any_of(*(all_of(x.when, x.value.is_true) for x in tests))
        return verdict(is_true, all_of(*(implies(x.when, x.value.is_false) for x in tests)))
    is_false = any_of(*(all_of(x.when, x.value.is_false) for x in tests))
    return verdict(all_of(*(implies(x.when, x.value.is_true) for x in tests)), is_false)


Body = Callable[[Value], Value]


def _looped(world: World, macro: str, over: Elements, parts: list[Body], purpose: object) -> Value:
    members = over.members(purpose)
    if macro in ("all", "exists"):
        tests = [member._replace(value=parts[0](member.value)) for member in members]
        return _decided(tests, decisive=macro == "exists")
    test = parts[0] if macro != "map" or len(parts) > 1 else None
    made = _Derived(world, over, test, parts[-1] if macro == "map" else None, purpose)
    exists = all_of(*(implies(member.when, made.is_defined(member.value)) for member in members))
    if macro == "exists_one":
        return single("bool", equal(made.length, 1), exists)
    return single("list", made, exists)


class _Derived(Composite, Elements):
    """A list that `filter` or `map` has made of another."""

    def __init__(
        self,
        world: World,
        source: Elements,
        test: Body | None,
        change: Body | None,
        purpose: object,
    ) -> None:
        self._world, self._source, self._test, self._change = world, source, test, change
        self._key, self.is_whole = (source, purpose), source.is_whole
        if self.is_whole:
            self._listed = Listed(world, self.members(None))
            self.length = self._listed.length
        elif test is None:
            self.length = source.length
        else:
            self.length = world.once((self._key, "length"), lambda: world.whole(0))
            kept = (member.when for member in self.members((self._key, "any")))
            world.assume(self.length <= source.length, equal(self.length > 0, any_of(*kept)))

    @property
    def parts(self) -> object:
        return self._listed if self.is_whole else self._key

    def is_defined(self, element: Value) -> Term:
        is_kept = self._test(element).is_true if self._test else True
        has_value = self._change(element).exists if self._change else True
        return all_of(
            self._test(element).is_truth if self._test else True, implies(is_kept, has_value)
        )

    def members(self, purpose: object) -> Sequence[Member]:
        return [
            Member(
                all_of(x.when, self._test(x.value).is_true if self._test else True),
                self._change(x.value) if self._change else x.value,
                x.times,
            )
            for x in self._source.members((self._key[1], purpose))
        ]

    def at(self, place: Term) -> Value:
        if self.is_whole:
            return self._listed.at(place)
        if self._test is None and self._change:
            return self._change(self._source.at(place))
        self._world.leave_free("an element of a filtered list")
        return self._world.once(
            (self._key, identity(place)), lambda: unknown(self._world, ANYTHING)
        )
