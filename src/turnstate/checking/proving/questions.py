"""The questions that `check` puts: the files' promises, and those that need no asking."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from turnstate.checking.file_tests import values_seen
from turnstate.checking.proving.conversation import Business, Moment
from turnstate.checking.proving.goals import Condition, Goal, Question
from turnstate.checking.proving.prover import Prover
from turnstate.checking.proving.search import Found, OutOfTime
from turnstate.checking.proving.slips import PromiseScope, are_alike, unknown_names
from turnstate.checking.proving.terms import Term, all_of, any_of, equal, negated
from turnstate.checking.proving.values import Listed, Member, Value, known, single
from turnstate.checking.tools import KnownTool, Tools
from turnstate.checking.trial import UNEVALUABLE, BrokenPromise, Played, Trial, roles_named_by
from turnstate.checking.verdicts import Verdict
from turnstate.machine import paths
from turnstate.machine.spec import USER, Row, StepSpec
from turnstate.machine.spec import About as RuleAbout
from turnstate.support.progress import with_progress
from turnstate.task.cel.tree import Node, free_names
from turnstate.task.definitions import Rule
from turnstate.task.policy import Governor
from turnstate.task.task import Task
from turnstate.task.typecheck import named_tools

_LONGEST_OPENING, _MOST_PLACES = 4, 40
_USER_IS_NO_ROLE = "'user' is never in roles. Ask for `confirmed`"


class Promise:
    """The questions about one promise."""

    def __init__(self, rule: Rule, governor: Governor, prover: Prover) -> None:
        self._rule, self._governor, self._prover = rule, governor, prover
        covered = [x for x in prover.business.tools.values() if x.name_in(rule.spec)]
        self._tools: Sequence[KnownTool | None] = covered if rule.is_about_calls else [None]
        self._at_any_moment: dict[KnownTool | None, PromiseScope] = {}
        """The scopes of the first try at a proof, which assumes nothing."""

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
        remedies = self._remedies(last, broken, found.test.steps[-1])
        why = f"Step {len(found.played)} breaks it.{values_seen(broken.saw, broken.error)}"
        return found.expecting(*remedies).refutation("promise", spec.says, spec.place, why)

    def _remedies(self, last: Played, broken: BrokenPromise, step: StepSpec) -> Iterator[str]:
        """Yield what the last step may get once the files keep the promise."""
        rule, variables = self._rule, self._rule.require.variables
        yield "forbidden"
        if broken.error and not broken.lacks_knowledge:
            yield UNEVALUABLE
        if not rule.is_about_calls and step.result is not None:
            yield "withheld"
        yield from (roles := [role for role in roles_named_by(rule) if role not in last.roles])
        is_anyone_enough = "approved" in variables or ("roles" in variables and not roles)
        if is_anyone_enough and not last.is_approved:
            yield "approval"
        if "confirmed" in variables and not last.is_confirmed:
            yield "confirmation"

    def _breach(self, free: frozenset[Node] = frozenset()) -> Question:
        require = self._rule.require

        def is_broken(tool: KnownTool | None, moment: Moment, _: Term) -> Term:
            scope = self._scope(tool, moment, free)
            self._at_any_moment.setdefault(tool, scope)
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

        unlike = {
            node: f"it compares a value of type {one.kind} only with one of type {other.kind}"
            for scope in self._at_any_moment.values()
            for node, pairs in scope.pairings.items()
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
            "roles": {rule.spec.role for _, rule in policy.rules if rule.spec.role} - {USER},
            **{f"states.{task.name}": task.spec.states for task in policy.tasks},
        }
        for node, text in unknown_names(self._rule.require, names):
            is_user = text == USER and "roles" in free_names(node)
            yield node, _USER_IS_NO_ROLE if is_user else f"no tool, role or state is named {text!r}"


class Questions:
    """About one policy."""

    def __init__(self, governor: Governor, tools: Tools, seconds: float) -> None:
        self._governor, self._policy, self._tools = governor, governor.policy, tools
        self._business = Business([governor], tools)
        self._prover = Prover(self._business, seconds)

    def promises(self) -> Iterator[Verdict]:
        promises = [promise for file in self._policy.files for promise in file.promises]
        for promise in with_progress("Proving promises", promises):
            yield Promise(promise, self._governor, self._prover).verdict()

    def unasked(self) -> Iterator[Verdict]:
        real = [tool for tool in self._tools.values() if not tool.is_stand_in]
        yield from filter(None, map(self._can_run, with_progress("Trying tools", real)))
        machines = [task for task in self._policy.tasks if task.spec.states]
        together = [
            task for task in machines if not task.per and task.name not in self._governor.others
        ]
        groups = [*filter(None, [together]), *([x] for x in machines if x not in together)]
        for tasks in with_progress("Trying machines", groups):
            yield (verdict := self._can_be_done(tasks))
            if verdict.verdict != "refuted":
                yield from map(self._dead_ends, tasks)
        rules = [rule for _, rule in self._policy.rules if rule.spec.about in ("call", "result")]
        yield from map(self._can_fail, with_progress("Trying rules", rules))

    def _possible(self, verdict: Verdict, question: Question, why_not: str) -> Verdict:
        """Return the verdict on a claim that something can happen."""
        settled = self._prover.settle(question, is_shown=False)
        if settled.found:
            return verdict
        if settled.why_unknown:
            return replace(verdict, verdict="unknown", why=settled.why_unknown)
        if self._prover.premise(question, settled):
            why = "That cannot happen as long as `given` stays the same in a conversation."
            return replace(verdict, verdict="unknown", why=why)
        if verdict.about == "rule":
            says = verdict.says.replace("can fail", "can never fail")
            return replace(verdict, says=says, verdict="warning", why=why_not)
        return replace(verdict, verdict="refuted", why=why_not)

    def _can_run(self, tool: KnownTool) -> Verdict | None:
        rules = [
            x for _, _, x in self._policy.rules_for("call", tool.names, is_write=tool.is_write)
        ]
        if any(
            x.require.expression.tree.value is False and not x.spec.asks_approval for x in rules
        ):
            return None
        if self._policy.always_allows(*tool.names, is_write=tool.is_write, is_inner=tool.is_inner):
            return None
        goal = Goal(
            lambda moment, _: moment.attempt(tool).ruling(self._governor).is_allowed,
            lambda _, last: not last[0].is_forbidden,
            tool,
        )
        places = [x.spec.place for x in rules] + [
            y for x, y in named_tools(self._policy) if x in tool.names
        ]
        place = next(iter(places), self._policy.tasks[0].spec.place)
        claim = Verdict("tool", f"{tool.name_in_tests} can run.", place, "proved")
        verdict = self._possible(claim, Question([goal]), "It can never run")
        if verdict.verdict != "refuted":
            return verdict
        blamed = self._to_blame(goal)
        why = f"{verdict.why}: no call gets past {' and '.join(map(_name_of, blamed))}."
        return replace(verdict, why=why, place=blamed[0].spec.place)

    def _to_blame(self, goal: Goal) -> list[Rule | Task]:
        """Return machines and rules that stop every call of a tool, with none to spare."""

        def hurdles(moment: Moment) -> Mapping[Rule | Task, Term]:
            return moment.attempt(goal.tool).ruling(self._governor).hurdles

        def gets_past(chosen: list[Rule | Task], moment: Moment, _: Term) -> Term:
            return all_of(*(hurdles(moment)[each] for each in chosen))

        at_first = hurdles(self._prover.search_about().moment(0))
        blamed = list(at_first)
        for each in at_first:
            others = [other for other in blamed if other is not each]
            question = Question([replace(goal, condition=partial(gets_past, others))])
            if others and self._prover.rules_out(question):
                blamed = others
        return blamed

    def _is_in(self, task: Task, states: Sequence[str], *, has_moved: bool = False) -> Condition:
        situations = self._business.situations_of(task)

        def fits(number: int) -> bool:
            is_there = situations.state_in(number) in states
            return is_there and (situations.has_moved(number) or not has_moved)

        return lambda moment, key: situations.where(moment.situation_of(task, key), fits)

    def _is_left_in(self, task: Task, state: str) -> Condition:
        """Return whether a copy waits in a state. With `per`, one that never moved owes nothing."""
        return self._is_in(task, [state], has_moved=bool(task.per))

    def _reaching(self, goals: dict[Task, list[str]]) -> Goal:
        def is_met(trials: Sequence[Trial], _: object) -> bool:
            found = ((trials[0].states_of(task).values(), task) for task in goals)
            return all({*(states or [x.spec.initial])} & {*goals[x]} for states, x in found)

        conditions = [self._is_in(task, states) for task, states in goals.items()]
        return Goal(lambda moment, key: all_of(*(each(moment, key) for each in conditions)), is_met)

    def _can_be_done(self, tasks: list[Task]) -> Verdict:
        goals = {x: [name for name, y in x.spec.states.items() if y.is_accepting] for x in tasks}
        says = f"The task of {' and '.join(task.name for task in tasks)} can be done."
        why = "It can never be done: no conversation reaches an accepting state"
        why += " in all of them at once." if len(tasks) > 1 else "."
        verdict = Verdict("task", says, tasks[0].spec.place, "proved")
        return self._possible(verdict, Question([self._reaching(goals)]), why)

    def _dead_ends(self, task: Task) -> Verdict:
        """Look for calls after which no ending can be reached, whatever their values were."""
        states, place = task.spec.states, task.spec.place
        endings = [
            x for x, y in states.items() if y.is_accepting or y.ends_run or y.kind == "final"
        ]
        says = f"From wherever {task.name} is, it can still be done."
        free = [row for row in paths.moves(task.spec) if self._is_always_open(task, row)]
        if not (unsure := [x for x in states if paths.between(x, endings, free) is None]):
            return Verdict("dead_end", says, place, "proved")
        onward = Question([self._reaching({task: endings})], is_one_task=True)
        try:
            for opening, state in self._places(task, unsure):
                there = self._is_left_in(task, state)
                question = replace(
                    onward, opening=opening, after_opening=there, follows_key=bool(task.per)
                )
                if self._can_go_on(task, question):
                    continue
                if not self._prover.rules_out(replace(question, may_given_change=True)):
                    continue
                way = replace(question, goals=[self._reaching({task: [state]})], is_calm=True)
                if found := self._prover.settle(way).found:
                    why = f"After these calls it is {state!r}, and it can no longer be done."
                    found = found.expecting("forbidden")
                    return found.refutation("dead_end", says, states[state].place, why)
        except OutOfTime:
            return Verdict("dead_end", says, place, "unknown", "The search ran out of time.")
        why = f"Rules stand on its way. No dead end was found within {_LONGEST_OPENING} calls."
        why += " This does not fail the check."
        return Verdict("dead_end", says, place, "unknown", why)

    def _is_always_open(self, task: Task, row: Row) -> bool:
        """Return whether some call takes the row, whatever has happened before."""
        tool = self._tools.get(row.trigger)
        group = task.spec.groups[row.source, row.trigger]
        is_up_to_result = [x.partition(".")[0] for x in row.conditions] == ["result"]
        if (
            tool is None
            or group[0] is not row
            or row.unless
            or (row.conditions and not is_up_to_result)
        ):
            return False
        abouts: tuple[RuleAbout, ...] = "call", "quote", "result"
        rules = (
            x for y in abouts for x in self._policy.rules_for(y, tool.names, is_write=tool.is_write)
        )
        others = (
            x
            for x in self._policy.tasks
            if x is not task and x.governs(row.trigger, is_inner=False)
        )
        return not any(rules) and all(other.always_allows(row.trigger) for other in others)

    def _places(self, task: Task, states: list[str]) -> Iterator[tuple[list[KnownTool], str]]:
        """Yield calls that lead to each state, once for each set of tools among them."""
        search = self._prover.search_about(task)
        seen: list[tuple[set[KnownTool], str]] = []
        for depth in range(1, _LONGEST_OPENING + 1):
            moment, steps = search.moment(depth), search.steps[:depth]
            needed = [x for step in steps for x in (step.is_calm, any_of(*step.calls.values()))]
            is_in = {state: self._is_left_in(task, state)(moment, search.key) for state in states}
            while len(seen) < _MOST_PLACES:
                known_places = (
                    all_of(is_in[state], *(equal(y, x in tools) for x, y in moment.called.items()))
                    for tools, state in seen
                )
                is_new = all_of(any_of(*is_in.values()), negated(any_of(*known_places)))
                if not search.is_possible([*needed, is_new], self._prover.deadline()):
                    break
                holds = search.reading().holds
                opening = [
                    x.tool for y in steps for x, when in y.calls.items() if x.tool and holds(when)
                ]
                seen.append(({*opening}, next(x for x in states if holds(is_in[x]))))
                yield opening, seen[-1][1]

    def _can_go_on(self, task: Task, question: Question) -> bool:
        """Ask the search alone, since it is quick, and since nothing is claimed if it errs."""
        search = self._prover.search_about(task)
        depth = len(question.opening) + len(task.spec.states) + 1
        reached = question.goals[0].condition(search.moment(depth), search.key)
        return search.is_possible(
            [reached, *search.conditions(question, depth)], self._prover.deadline()
        )

    def _can_fail(self, rule: Rule) -> Verdict:
        spec = rule.spec

        def goal(tool: KnownTool) -> Goal:
            def condition(moment: Moment, _: Term) -> Term:
                attempt = moment.attempt(tool)
                fails = negated(attempt.evaluated(self._governor, spec.about)[rule].is_true)
                is_made = spec.about == "call" or attempt.ruling(self._governor).is_allowed
                return all_of(fails, is_made)

            def is_met(_: object, last: Sequence[Played]) -> bool:
                return any(x.rule == spec.name for x in last[0].broken + last[0].withheld_by)

            return Goal(condition, is_met, tool)

        goals = [goal(tool) for tool in self._tools.values() if tool.name_in(spec)]
        verdict = Verdict("rule", f"The rule {spec.name} can fail.", spec.place, "proved")
        why = "It holds for every call, as long as nothing is in doubt."
        return self._possible(verdict, Question(goals, is_calm=True), why)


def _name_of(hurdle: Rule | Task) -> str:
    if isinstance(hurdle, Task):
        return f"the machine {hurdle.name}"
    return "its quote" if hurdle.spec.about == "quote" else f"the rule {hurdle.spec.name}"
