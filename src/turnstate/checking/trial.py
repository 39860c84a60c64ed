"""Play steps through the real fold and evaluator, with no model, server or tool."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import get_args

from turnstate.checking.tools import KnownTool, Tools
from turnstate.journal.ledger import Content, Entry, Ledger, Status
from turnstate.journal.task_records import BrokenRule, Ruled, TaskMoved
from turnstate.machine.spec import USER, About, StepSpec
from turnstate.protocols.values import Object
from turnstate.run.consent import Quote, one_line, quote_for
from turnstate.run.echoes import Echoes, texts_in
from turnstate.run.ledger import as_repeat
from turnstate.task.cel.tree import free_names, walk
from turnstate.task.cel.values import Failed
from turnstate.task.definitions import Rule
from turnstate.task.facts import Dialogue, Missing, Scope
from turnstate.task.policy import Governor, PolicyState, PolicyView
from turnstate.task.tables import InDoubt, Misspelt, NoCopy
from turnstate.task.task import Task

FIRST_MOMENT = datetime(2030, 1, 1, tzinfo=UTC)
"""What `now` is, unless a test says otherwise."""
UNEVALUABLE = "unevaluable"
VERDICTS = ("allowed", "approval", "confirmation", "forbidden", "withheld", UNEVALUABLE)
_LACK_OF_KNOWLEDGE = Missing | InDoubt | NoCopy


@dataclass(frozen=True)
class BrokenPromise:
    promise: Rule
    saw: Object
    error: str | None = None
    lacks_knowledge: bool = False
    """Whether it has no value only because a fact is unknown or in doubt."""


@dataclass
class Played:
    """What the files made of one step."""

    passed: list[str] = field(default_factory=list)
    broken: list[BrokenRule] = field(default_factory=list)
    withheld_by: list[BrokenRule] = field(default_factory=list)
    unevaluable: list[BrokenRule] = field(default_factory=list)
    """Those of both that have no value, with no missing look-up or doubt to blame."""
    quote: str | None = None
    is_approved: bool = False
    is_confirmed: bool = False
    moves: list[TaskMoved] = field(default_factory=list)
    broken_promises: list[BrokenPromise] = field(default_factory=list)

    @property
    def is_forbidden(self) -> bool:
        return any(not each.asks_approval for each in self.broken)

    @property
    def roles(self) -> list[str]:
        return sorted({each.role for each in self.broken if each.role and each.role != USER})

    @property
    def verdicts(self) -> list[str]:
        """The words by which a test can expect it, the most telling first."""
        sound = [x for x in self.broken + self.withheld_by if x not in self.unevaluable]
        if self.is_forbidden:
            words = ["forbidden"] if any(not x.asks_approval for x in sound) else []
        else:
            asked = {"approval": self.is_approved, "confirmation": self.is_confirmed}
            words = [word for word, holds in asked.items() if holds]
            words += self.roles if self.is_approved else ["allowed"]
            words = ["withheld", *words] if any(x in sound for x in self.withheld_by) else words
        if self.unevaluable:
            words.insert(1 if {"forbidden", "withheld"} & {*words} else 0, UNEVALUABLE)
        names = (each.rule or each.task for each in sound)
        return words + [name for name in names if name not in VERDICTS]


@dataclass
class Trial:
    """One conversation, in which each call has a response of its own and everyone agrees."""

    governor: Governor
    tools: Tools
    given: Object = field(default_factory=dict)
    now: datetime = FIRST_MOMENT
    ledger: Ledger = field(default_factory=Ledger)
    task: int = 0
    user_texts: tuple[str, ...] = ()

    def play(self, step: StepSpec) -> Played:
        """Take a step. Raises `InvalidArguments`."""
        self.given = self.given if step.given is None else dict(step.given)
        self.now = step.now or self.now
        self.task += step.is_new_task
        self.user_texts += () if step.user is None else (step.user,)
        played = Played()
        if step.call is not None:
            played = self._call(self.tools[step.call], step)
        elif step.text is not None:
            entry, dialogue = self._entry(), self._dialogue(text=step.text)
            played.broken = self._view(entry).broken_by("text", entry, dialogue)
            played.passed = self._others_than(played.broken, "text", entry)
            played.unevaluable = self._unevaluable(played.broken, entry, dialogue)
        played.broken_promises += self.broken_promises()
        return played

    def broken_promises(self) -> Iterator[BrokenPromise]:
        """Yield the promises about no tool that are false now, or that have a slip in them."""
        entry = self._entry()
        for promise in (x for x in self._promises() if not x.is_about_calls):
            found = _breach(promise, self._view(entry).scope(entry, "", self._dialogue()))
            if found and not found.lacks_knowledge:
                yield found

    @property
    def known(self) -> PolicyState:
        return self._view(self._entry()).ended

    def states_of(self, task: Task) -> dict[str, str | None]:
        """Return the state of each copy of a machine that has moved. None is a doubt."""
        return {str(x): y for x, y in self._view(self._entry()).copies_of(task).rows.items()}

    def _promises(self) -> Iterator[Rule]:
        return (promise for file in self.governor.policy.files for promise in file.promises)

    def _view(self, entry: Entry) -> PolicyView:
        return PolicyView(self.governor, self.ledger, entry.tasks)

    def _entry(self, tool: KnownTool | None = None, content: Content | None = None) -> Entry:
        number = self.ledger.length + 1
        inner = (f"inner {number}",) if tool and tool.is_inner else ()
        return Entry(
            f"step-{number}",
            tool.names if tool else ("",),
            "write" if tool and tool.is_write else "read",
            "started",
            self.now.timestamp(),
            (f"task {self.task}", *inner),
            content=content or Content(given=self.given),
        )

    def _dialogue(self, calls: list[Object] | None = None, text: str = "") -> Dialogue:
        def shown() -> Iterator[str]:
            return (name for entry in self.ledger.entries() for name in entry.names)

        return Dialogue(lambda: self.user_texts, shown, lambda: calls or [], text)

    def _others_than(self, broken: list[BrokenRule], about: About, entry: Entry) -> list[str]:
        rules = self.governor.policy.rules_for(about, entry.names, is_write=entry.is_write)
        failed = {each.rule for each in broken}
        return [rule.spec.name for _, _, rule in rules if rule.spec.name not in failed]

    def _unevaluable(
        self, broken: list[BrokenRule], entry: Entry, dialogue: Dialogue
    ) -> list[BrokenRule]:
        def is_unevaluable(objection: BrokenRule) -> bool:
            try:
                self._evaluate_again(objection, entry, dialogue)
            except Failed as failure:
                return not any(isinstance(x, _LACK_OF_KNOWLEDGE | Misspelt) for x in failure.causes)
            return False

        return [each for each in broken if each.error and is_unevaluable(each)]

    def _evaluate_again(self, objection: BrokenRule, entry: Entry, dialogue: Dialogue) -> None:
        """Raise the failure behind an objection, which has kept only its words."""
        policy = self.governor.policy
        task = next(task for task in policy.tasks if task.name == objection.task)
        if objection.rule is None and task.name_for(entry.names) in task.tools:
            task.key_in(entry)
        for about in get_args(About):
            for name, file, rule in policy.rules_for(about, entry.names, is_write=entry.is_write):
                if (file.spec.name, rule.spec.name) == (objection.task, objection.rule):
                    scope = self._view(entry).scope(entry, name, dialogue)
                    (scope.text if about == "quote" else scope.holds)(rule.require)

    def _call(self, tool: KnownTool, step: StepSpec) -> Played:
        content, wants_approval = tool.vetted(dict(step.args), self.given)
        entry = self._entry(tool, content)
        view, dialogue = self._view(entry), self._dialogue([{"tool": tool.name, "args": step.args}])
        if repeat := self._as_repeat(tool, entry):
            return repeat
        ruled = view.judge(entry, dialogue)
        if (tool.confirms or ruled.asks_user) and not ruled.forbidding:
            ruled.broken.extend(self._broken_by_quote(tool, entry, ruled, dialogue))
        played = Played(ruled.passed, [*ruled.broken])
        played.unevaluable = self._unevaluable(played.broken, entry, dialogue)
        if played.is_forbidden:
            return played
        played.is_approved = wants_approval or any(x.role != USER for x in ruled.broken)
        played.is_confirmed = tool.confirms or ruled.asks_user
        played.quote = one_line(" ".join(dict.fromkeys(filter(None, ruled.quotes)))) or None
        agreement = {
            "approved": played.is_approved,
            "confirmed": played.is_confirmed,
            "roles": played.roles,
        }
        for promise in self._promises():
            if name := tool.name_in(promise.spec):
                scope = view.scope(entry, name, replace(dialogue, agreement=agreement))
                played.broken_promises += filter(None, [_breach(promise, scope)])
        self._end(entry, step, played, dialogue)
        return played

    def _broken_by_quote(
        self, tool: KnownTool, entry: Entry, ruled: Ruled, dialogue: Dialogue
    ) -> list[BrokenRule]:
        # No code of the tool's is run here, so what its `confirm` function says is not known.
        own = Quote("", ()) if tool.declared and callable(tool.declared.confirm) else None
        declared = {*texts_in(tool.arguments)}
        echoes = Echoes([self.governor], self.ledger, entry, dialogue, declared)
        return echoes.broken_by_quote(quote_for(entry, ruled, own=own))

    def _as_repeat(self, tool: KnownTool, entry: Entry) -> Played | None:
        """Stop a call by its business key. In a new task, the first one's receipt counts again."""
        if not (tool.declared and (key := tool.declared.business_key)):
            return None
        ruling = key.ruling(self.ledger, entry, frozenset())
        if ruling.first:
            repeat = as_repeat(ruling.first, entry.id, entry.tasks, entry.at)
            self.ledger = self.ledger.with_change(repeat)
        if ruling.first or ruling.refusal or ruling.awaited:
            return Played(
                broken=[BrokenRule("once", None, "An earlier call has its business key.")]
            )
        return None

    def _end(self, entry: Entry, step: StepSpec, played: Played, dialogue: Dialogue) -> None:
        status: Status = "succeeded"
        if step.ends == "succeeded":
            whole = replace(entry, content=replace(entry.content, result=(step.result,)))
            played.withheld_by = self._view(entry).broken_by("result", whole, dialogue)
            played.passed += self._others_than(played.withheld_by, "result", entry)
            played.unevaluable += self._unevaluable(played.withheld_by, whole, dialogue)
            entry = entry if played.withheld_by else whole
        elif step.ends != "without_result":
            status = _AFTER_MISHAP[step.ends] if entry.is_write else "failed"
        self.ledger = self.ledger.with_change(replace(entry, status=status))
        played.moves = self._view(entry).moves_by(entry.id, *entry.tasks[1:])


_AFTER_MISHAP: dict[str, Status] = {"failed": "void", "lost": "errored"}


def roles_named_by(promise: Rule) -> list[str]:
    """Return the texts that a promise looks for in `roles`, or compares with what comes of it."""
    found: list[str] = []
    for node, _ in (x for each in promise.require.with_lets for x in walk(each.expression.tree)):
        if node.name in ("@in", "_==_", "exists") and "roles" in free_names(node):
            found += (x.value for x, _ in walk(node) if (x.kind, x.name) == ("constant", "string"))
    return [role for role in dict.fromkeys(found) if role != USER]


def _breach(promise: Rule, scope: Scope) -> BrokenPromise | None:
    try:
        if scope.holds(promise.require):
            return None
    except Failed as failure:
        if any(isinstance(cause, Misspelt) for cause in failure.causes):
            return None
        lacks = all(isinstance(cause, _LACK_OF_KNOWLEDGE) for cause in failure.causes)
        return BrokenPromise(promise, scope.seen_by(promise.require), str(failure), lacks)
    return BrokenPromise(promise, scope.seen_by(promise.require))
