"""Find a promise's own mistakes, which would make it hold without saying anything.

A *slip* is a failure for any cause but a fact that is unknown or in doubt. A *mismatch* is a
comparison or a look-up whose two sides can never be alike.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product

from turnstate.checking.proving.machines import CopyRows
from turnstate.checking.proving.shapes import ANYTHING, Shape
from turnstate.checking.proving.signatures import table_summed_by
from turnstate.checking.proving.tables import FactRows
from turnstate.checking.proving.terms import Term, all_of, any_of, negated
from turnstate.checking.proving.translation import FACTS, Locals, Names, SymbolicScope
from turnstate.checking.proving.unknowns import unknown
from turnstate.checking.proving.values import Option, Value, World, known
from turnstate.checking.uses import json_kind
from turnstate.task.cel.tree import AND, CHOICE, INDEX, OR, Node, path_text, walk
from turnstate.task.definitions import BoundExpression, Fact, Let

_EQUALITY = ("_==_", "_!=_")


class PromiseScope(SymbolicScope):
    """A scope that also finds slips and mismatches. The `free` nodes may have any value."""

    def __init__(
        self,
        world: World,
        variable: Callable[[str], Value],
        rows: Callable[[Fact], Value],
        free: Collection[Node] = (),
    ) -> None:
        super().__init__(world, variable, rows)
        self._free = free
        self._values: dict[object, Value] = {}
        self._let_slips: dict[Let, Term] = {}
        self.pairings: dict[Node, list[tuple[Option, Option]]] = {}
        """For each comparison and look-up so far, what its two sides may be, apart from null."""

    def _of(self, node: Node, names: Names, local: Locals) -> Value:
        if (key := (id(node), *local.items())) not in self._values:
            self._values[key] = super()._of(node, names, local)
            if node in self._free:
                shape = ANYTHING if node.name == INDEX else Shape({"bool"})
                self._values[key] = unknown(self._world, shape)
            elif node.kind == "call" and node.name in (*_EQUALITY, "@in", INDEX):
                self._pair(node, *(self._of(part, names, local) for part in node.parts))
        return self._values[key]

    def _pair(self, node: Node, first: Value, second: Value) -> None:
        one, other = (second, first) if node.name == INDEX else (first, second)
        others = other.options if node.name in _EQUALITY else _keys_or_elements(other, node)
        self.pairings.setdefault(node, []).extend(
            pair
            for pair in product(one.options, others)
            if all(option.kind != "null_type" for option in pair)
        )

    def slip_in(self, bound: BoundExpression) -> Term:
        """Return whether a condition is no truth, for a cause other than a lack of knowledge."""
        self.value(bound)
        return self._slip_in_test(bound.expression.tree, bound.names, {})

    def _slip_in_test(self, node: Node, names: Names, local: Locals) -> Term:
        value = self._of(node, names, local)
        is_no_truth = all_of(value.exists, negated(value.is_truth))
        return any_of(is_no_truth, self._slip(node, names, local))

    def _slip(self, node: Node, names: Names, local: Locals) -> Term:
        has_failed = negated(self._of(node, names, local).exists)
        if has_failed is False:
            return False
        return all_of(has_failed, any_of(*self._causes(node, names, local)))

    def _causes(self, node: Node, names: Names, local: Locals) -> Iterator[Term]:
        """Yield the ways in which the failure of a node is a slip."""
        if node.kind == "name":
            if node.name not in local and isinstance(let := names.get(node.name), Let):
                if let not in self._let_slips:
                    self._let_slips[let] = self._slip(
                        let.value.expression.tree, let.value.names, {}
                    )
                yield self._let_slips[let]
        elif node.kind == "loop":
            yield from self._in_loop(node, names, local)
        elif node.name in (AND, OR):
            yield from (self._slip_in_test(part, names, local) for part in node.parts)
        elif node.name == CHOICE:
            test = self._of(node.parts[0], names, local)
            yield self._slip_in_test(node.parts[0], names, local)
            yield all_of(test.is_true, self._slip(node.parts[1], names, local))
            yield all_of(test.is_false, self._slip(node.parts[2], names, local))
        elif not self._reads_only_facts(node, names, local):
            parts = [self._of(part, names, local) for part in node.parts]
            yield from (self._slip(part, names, local) for part in node.parts)
            yield all_of(*(x.exists for x in parts), negated(self._asks_table(node, parts)))

    def _reads_only_facts(self, node: Node, names: Names, local: Locals) -> bool:
        if summed := table_summed_by(node, names):
            return summed.name not in local and self._total(summed) is not None
        return node.parts == FACTS and "facts" not in local

    def _asks_table(self, node: Node, parts: list[Value]) -> Term:
        """Return whether the node rightly asks for something that a table may not know."""
        world = self._world
        if node.kind in ("field", "has"):
            owner, key = parts[0], known(world, node.name)
        elif node.name in (INDEX, "@in"):
            owner, key = parts if node.name == INDEX else parts[::-1]
        elif node.name in (*_EQUALITY, "size"):
            return any_of(*(x.when for part in parts for x in part.of_kind("list", "map")))
        else:
            return False
        # A field that is there and has no value is the state of a machine in doubt.
        asked = (
            all_of(x.when, isinstance(x.content, FactRows | CopyRows) or x.content.has(key).is_true)
            for x in owner.of_kind("map")
        )
        return all_of(world.keys_in(key)[0], any_of(*asked))

    def _in_loop(self, node: Node, names: Names, local: Locals) -> Iterator[Term]:
        source, first, last = node.parts[0], node.parts[1], node.parts[-1]
        over = self._of(source, names, local)
        yield self._slip(source, names, local)
        yield from (x.when for x in over.options if x.kind not in ("list", "map"))
        for listed in self._lists_in(over):
            for member in listed.content.members(("slip", id(node), *local.items())):
                inside = {**local, node.value: member.value}
                is_kept, is_reached = True, all_of(listed.when, member.when)
                if node.name != "map" or first is not last:
                    is_kept = self._of(first, names, inside).is_true
                    yield all_of(is_reached, self._slip_in_test(first, names, inside))
                if node.name == "map":
                    yield all_of(is_reached, is_kept, self._slip(last, names, inside))


def _keys_or_elements(container: Value, node: Node) -> list[Option]:
    """Return what `in` or an index tries to match, as far as its kinds are known."""
    found: list[Option] = []
    for each in container.options:
        if isinstance(each.content, FactRows):
            found += (Option(each.when, x, None) for x in each.content.table.layout.key.kinds)
        elif each.kind == "list" and node.name == "@in":
            for member in each.content.members("kinds"):
                found += member.value.only(all_of(each.when, member.when))
    return found


def are_alike(one: Option, other: Option) -> bool:
    return json_kind(one.kind) == json_kind(other.kind)


def unknown_names(
    bound: BoundExpression, names: Mapping[str, Collection[str]]
) -> Iterator[tuple[Node, str]]:
    """Yield each comparison of a variable with a text that is none of its `names`, and the text."""
    for each in bound.with_lets:
        for node, local in walk(each.expression.tree):
            if node.kind != "call" or node.name not in (*_EQUALITY, "@in"):
                continue
            for own, other in (node.parts, node.parts[::-1]):
                while own.name == INDEX:
                    own = own.parts[0]
                path = path_text(own, local) or ""
                is_about_keys = node.name == "@in" and own is node.parts[1] and "." in path
                if path not in names or path in each.names or is_about_keys:
                    continue
                texts = (
                    x.value
                    for x in (other.parts if other.kind == "list" else [other])
                    if x.kind == "constant"
                )
                yield from ((node, x) for x in texts if isinstance(x, str) and x not in names[path])
