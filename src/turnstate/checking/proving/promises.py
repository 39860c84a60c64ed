"""Prove or refute the files' promises."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from turnstate.checking.file_tests import values_seen
from turnstate.checking.proving.conversation import Moment
from turnstate.checking.proving.goals import Condition, Goal, Question
from turnstate.checking.proving.prover import Prover
from turnstate.checking.proving.search import Found
from turnstate.checking.proving.slips import PromiseScope, are_alike, unknown_names
from turnstate.checking.proving.terms import Term, all_of, any_of, negated
from turnstate.checking.proving.values import Listed, Member, Value, World, known, single
from turnstate.checking.tools import KnownTool
from turnstate.checking.trial import Played, Trial
from turnstate.checking.verdicts import Verdict
from turnstate.task.cel.tree import Node
from turnstate.task.definitions import Rule
from turnstate.task.policy import Governor


class Promise:
    """The questions about one promise."""

    def __init__(self, rule: Rule, governor: Governor, prover: Prover) -> None:
        self._rule, self._governor, self._prover = rule, governor, prover
        covered = [x for x in prover.business.tools.values() if x.name_in(rule.spec)]
        self._tools: Sequence[KnownTool | None] = covered if rule.is_about_calls else [None]

    def verdict(self) -> Verdict:
        verdict = partial(Verdict, "promise", self._rule.spec.says, self._rule.spec.place)
        settled = self._prover.settle(question := self._breach())
        if settled.found:
            return self._refutation(settled.found)
        if why := settled.why_unknown or self._why_empty():
            return verdict("unknown", why)
        return verdict("proved", self._prover.premise(question, settled))

    def _refutation(self, found: Found) -> Verdict:
        rule, spec = self._rule, self._rule.spec
        if not found.played:
            start = Trial(self._governor, self._prover.business.tools, dict(found.test.given))
            broken = next(each for each in start.broken_promises() if each.promise is rule)
            why = f"It does not hold at the start.{values_seen(broken.saw, broken.error)}"
            return Verdict("promise", spec.says, spec.place, "refuted", why)
        (last,) = found.played[-1]
        broken = next(each for each in last.broken_promises if each.promise is rule)
        remedies = ["forbidden"]
        if rule.require.variables & {"approved", "roles"} and not last.is_approved:
            remedies.append("approval")
        if "confirmed" in rule.require.variables and not last.is_confirmed:
            remedies.append("confirmation")
        why = f"Step {len(found.played)} breaks it.{values_seen(broken.saw, broken.error)}"
        return found.expecting(*remedies).refutation("promise", spec.says, spec.place, why)

    def _breach(self, free: frozenset[Node] = frozenset()) -> Question:
        require = self._rule.require

        def is_broken(tool: KnownTool | None, moment: Moment, _: Term) -> Term:
            scope = self._scope(tool, moment, free)
            if tool is None:
                return any_of(scope.value(require).is_false, scope.slip_in(require))
            return all_of(self._is_asked(tool, moment), negated(scope.value(require).is_true))

        def is_false(tool: KnownTool | None, moment: Moment, _: Term) -> Term:
            return self._scope(tool, moment, free).value(require).is_false

        def is_met(trials: Sequence[Trial], last: Sequence[Played]) -> bool:
            broken = last[0].broken_promises if last else trials[0].broken_promises()
            return any(each.promise is self._rule for each in broken)

        return Question(
            [Goal(partial(is_broken, x), is_met, x, partial(is_false, x)) for x in self._tools]
        )

    def _is_asked(self, tool: KnownTool | None, moment: Moment) -> Term:
        return tool is None or moment.attempt(tool).ruling(self._governor).is_allowed

    def _scope(
        self, tool: KnownTool | None, moment: Moment, free: frozenset[Node] = frozenset()
    ) -> PromiseScope:
        """Return the scope in which the promise has been evaluated."""
        attempt, world = moment.attempt(tool), moment.world
        name = (tool and tool.name_in(self._rule.spec)) or ""

        def evaluated(more: dict[str, Value]) -> PromiseScope:
            scope = PromiseScope(world, *attempt.bindings(self._governor, name, more), free)
            scope.value(self._rule.require)
            return scope

        def make() -> PromiseScope:
            if tool is None:
                return evaluated({})
            if not world.is_search:
                # This gives the lists the promise's samples, which the rules then speak of too.
                nobody = {"approved": False, "confirmed": False, "roles": []}
                evaluated({word: known(world, value) for word, value in nobody.items()})
            ruling = attempt.ruling(self._governor)
            roles = [Member(when, known(world, x)) for x, when in sorted(ruling.roles.items())]
            return evaluated(
                {
                    "approved": single("bool", ruling.is_approved),
                    "confirmed": single("bool", ruling.is_confirmed),
                    "roles": single("list", Listed(world, roles)),
                }
            )

        return world.once((moment, self._rule, tool, free), make)

    # A promise that nothing can break may hold only by a mistake of its own.

    def _why_empty(self) -> str:
        def has_value(moment: Moment, _: Term) -> Term:
            return self._scope(None, moment).value(self._rule.require).is_truth

        if not self._tools:
            return "It says nothing, since it is about none of the tools."
        if not self._rule.is_about_calls and self._never([(None, has_value)]):
            return "It says nothing, since what it reads is never known."
        mismatches = dict([*self._of_kinds(), *self._of_names()])
        if mismatches and not self._prover.rules_out(self._breach(frozenset(mismatches))):
            return f"It may hold only because {next(iter(mismatches.values()))}."
        return ""

    def _never(self, conditions: Sequence[tuple[KnownTool | None, Condition]]) -> bool:
        goals = [Goal(condition, lambda *_: True, tool) for tool, condition in conditions]
        return self._prover.settle(Question(goals), is_shown=False).is_ruled_out

    def _of_kinds(self) -> Iterator[tuple[Node, str]]:
        """Yield the comparisons and look-ups whose sides are never of one kind."""

        def meets(node: Node, tool: KnownTool | None, moment: Moment, _: Term) -> Term:
            pairs = self._scope(tool, moment).pairings.get(node, ())
            alike = (all_of(x.when, y.when) for x, y in pairs if are_alike(x, y))
            return all_of(self._is_asked(tool, moment), any_of(*alike))

        business = self._prover.business
        start = Moment.any(business, World(business.codes))
        unlike = {
            node: f"it compares a value of type {one.kind} only with one of type {other.kind}"
            for tool in self._tools
            for node, pairs in self._scope(tool, start).pairings.items()
            for one, other in pairs
            if not are_alike(one, other)
        }
        for node, why in unlike.items():
            if self._never([(tool, partial(meets, node, tool)) for tool in self._tools]):
                yield node, why

    def _of_names(self) -> Iterator[tuple[Node, str]]:
        policy = self._governor.policy
        tools = {name for tool in self._prover.business.tools.values() for name in tool.names}
        names: dict[str, Collection[str]] = {
            "tool": tools,
            "shown": tools,
            "roles": {rule.spec.role for _, rule in policy.rules if rule.spec.role},
            **{f"states.{task.name}": task.spec.states for task in policy.tasks},
        }
        for node, text in unknown_names(self._rule.require, names):
            yield node, f"no tool, role or state is named {text!r}"
