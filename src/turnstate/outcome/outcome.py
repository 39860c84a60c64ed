"""What a run comes to, and the calls that it leaves in doubt."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Generic, Literal, TypeVar, cast

from turnstate.conversation.transcript import messages_of, messages_up_to
from turnstate.conversation.view import View
from turnstate.errors import NotCompleted, UsageError
from turnstate.journal.call_events import CallRef, HookVerdict, block_in
from turnstate.journal.ledger import Entry, Ledger, Receipt
from turnstate.journal.records import Record, Transition
from turnstate.journal.task_records import TaskMoved
from turnstate.machine.draw import for_notebook
from turnstate.outcome.explanation import explain_run
from turnstate.outcome.graphs import graph_of
from turnstate.outcome.states import State
from turnstate.outcome.turns import Turn, turn_of, turns_of_summary
from turnstate.protocols.history.messages import Message
from turnstate.protocols.reply import Usage
from turnstate.protocols.server_tools import ServerAction
from turnstate.protocols.values import JSON, Object, copied
from turnstate.run.answer.output import RESULT, OutputType, read_at
from turnstate.run.answer.validation import Invalid
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.support.advice import Interface
from turnstate.support.cached import cached_property
from turnstate.task.facts import why_unsure

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Doubt:
    """A call that leaves something unknown, and whose `id` a person can settle with `resume`."""

    id: str
    name: str
    """The name of the tool."""
    arguments: Object
    why: str
    lacks: Literal["effect", "result"] | None
    """What is not known of it. None if a file or a key cannot account for what is known."""


def doubts_in(ledger: Ledger, run: Run) -> list[Doubt]:
    """List the writes of unknown effect, and the calls that the run's task files had doubts of."""
    blamed = {call_id: (why, at) for call_id, why, at in _blamed_in(run)}
    found = []
    for entry in ledger.entries():
        blame, at = blamed.get(entry.call_id, (None, 0))
        is_current = blame is not None and at >= max(entry.at, entry.cleared_at)
        if why := _why(entry, blame if is_current else None):
            ref, arguments = CallRef((entry.call_id,), entry.round), entry.content.arguments
            found.append(Doubt(str(ref), entry.name, copied(arguments), why, _lack_of(entry)))
    return found


def _lack_of(entry: Entry) -> Literal["effect", "result"] | None:
    if why_unsure(entry) or not entry.is_write:
        return "effect"
    return None if entry.content.result else "result"


def _why(entry: Entry, blame: str | None) -> str | None:
    if entry.status == "started" and entry.run_id and entry.server_id is None:
        return blame and f"{entry.name} is open in run {entry.run_id!r}, and is settled there"
    if entry.is_in_doubt and (blame or entry.inner_run is None):
        return why_unsure(entry)
    return None if entry.status == "void" else blame


def _blamed_in(run: Run) -> Iterator[tuple[str, str, float]]:
    """Yield the id of each call that the run had a doubt of, with why and when."""
    for call_id, why in run.task.doubts.items():
        yield call_id, why, run.path[-1].at if run.path else run.start.at
    for call in run.calls.values():
        for broken in (broken for broken in call.broken_rules if broken.doubt):
            yield str(broken.doubt), broken.error or broken.says, call.path[-1].at
        if rival := call.internal.rival:
            yield rival, f"it may have the business key of call {call.id}", call.path[-1].at
    for inner in run.inner.values():
        yield from _blamed_in(inner)


class Outcome(Generic[T]):
    """What is known of a run. `bool(outcome)` is `outcome.ok`.

    The run is in a final or a waiting state, unless it was looked up while still at work.
    """

    def __init__(self, run: Run, output_type: OutputType | None = None) -> None:
        self._run = run
        self._output_type = output_type
        self.run_id = run.id
        """The id by which to resume, show or cancel the run."""
        self.conversation_id = run.start.conversation_id
        """As given in `conversation=`. Without that, the first run of a chain makes one up."""
        self.labels = dict(run.start.labels)
        """As given in `labels=`."""
        self.state = State.named(run.state)
        """Where the run stands."""
        self.model = str(run.origin)
        """The latest one, as `PROTOCOL:NAME`."""
        self.prompt = run.start.prompt
        """The user's prompt as text. None if the run carries on an earlier task."""
        self.agent = run.requirements.agent if run.requirements else None
        """The `name` of the agent whose run it is."""
        self.handed_to = run.active_agent
        """The `name` of the agent that has the conversation, if that is another one."""
        self.label = run.start.label
        """As given to `Agent.with_store`. It is none of the `labels`."""
        self.started_at = run.start.at
        """As a Unix time."""
        self.given = copied(run.start.given)
        """As passed in `given=`."""
        self.task_names = [task.name for task in run.task.files]
        """The `name` of each task file."""
        self.task_state = run.task.state
        """The state of the task machine. Of several, the first that has no `per`."""

    @cached_property
    def task_states(self) -> dict[str, str | dict[str, str | None] | None]:
        """The state of each task machine, or with `per` of each key that has moved.

        None is a doubt.
        """
        return {
            file.name: dict(sorted(copies.items())) if file.per else copies[""]
            for file in self._run.task.files
            if (copies := self._run.task.states.get(file.name)) is not None
        }

    def __repr__(self) -> str:
        return f"Outcome(state={self.state.value!r}, run_id={self.run_id!r})"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return for_notebook(graph_of(None, self._run).only_path())

    def __bool__(self) -> bool:
        """Return `ok`, so that `if outcome:` does not pass for a run that failed."""
        return self.ok

    @property
    def ok(self) -> bool:
        """Whether the state is `completed`."""
        return self.state == State.COMPLETED

    @cached_property
    def output(self) -> T:
        """The checked answer. Raises `NotCompleted` in any other state."""
        if not (self.ok and (verdict := self._run.verdict)):
            raise NotCompleted(f"The run is {self.state}, so it has no output. {self.explanation}")
        if verdict.value:
            return cast(T, verdict.value[0])
        if kind := self._output_type:
            parse = kind.parse if self._run.requirements else kind.parse_as_first_released
            try:
                if self._run.ending_call and verdict.replacement is None:
                    return cast(T, kind.parse_result(self._output_data))
                return cast(T, parse(self._run.answering.last_text))
            except Invalid as error:
                raise UsageError(
                    f"The answer of run {self.run_id!r} does not fit this agent's output type: "
                    f"{error}. to_dict()['output'] has it as it was accepted."
                ) from None
        return cast(T, self._output_data)

    @property
    def output_json(self) -> JSON:
        """The output as JSON data, in which each member of a union keeps its name."""
        if not (self.ok and (verdict := self._run.verdict)):
            return None
        if verdict.member:
            return {"kind": verdict.member, "data": self._output_data}
        reply = self._run.answering
        return read_at(reply, verdict.named_at) if verdict.named_at else self._output_data

    @property
    def _output_data(self) -> JSON:
        if not (self.ok and (verdict := self._run.verdict)):
            return None
        if verdict.output_at == RESULT and self._run.ending_call:
            return copied(self._run.ending_call.receipt and self._run.ending_call.receipt.result)
        reply = self._run.answering
        return read_at(reply, verdict.output_at) if verdict.output_at else verdict.output

    @property
    def reply(self) -> str | None:
        """The text for the user in `completed`, `awaiting_user` or `awaiting_confirmation`.

        It is None in any other state. It ends with turnstate's own words, if there are any.
        """
        return self._run.words_for_user

    @property
    def preview(self) -> str:
        """The latest text of the model, unconfirmed. If it is held back, only what has passed."""
        if self._run.attempt.request.is_held_back:
            return self.reply or ""
        return next((t.content.text for t in reversed(self.turns) if t.content.text), "")

    @cached_property
    def explanation(self) -> str:
        """What is known, what is not, and what to do next."""
        return explain_run(self._run, "python")

    @cached_property
    def turns(self) -> list[Turn]:
        """Every attempt, including those that were lost or regenerated."""
        return [turn_of(attempt) for attempt in self._run.attempts]

    @cached_property
    def summaries(self) -> list[Turn]:
        """Every attempt at a summary. One that was used is `in_history`."""
        return [turn for summary in self._run.edits.summaries for turn in turns_of_summary(summary)]

    @property
    def verdicts(self) -> list[HookVerdict]:
        """All that the hooks have said in this run, in order."""
        return [x for record in self._run.journal for x in getattr(record, "verdicts", ())]

    @property
    def unanswered(self) -> list[Message]:
        """The messages that reached the run, but that the model has not replied to."""
        ids = {message.id for message in self._run.turn.unanswered}
        return [x for x in messages_of(self._run) if x.id in ids] if ids else []

    @property
    def calls(self) -> list[Call]:
        """Every tool call of the run, whether it ran or not."""
        return list(self._run.calls.values())

    @cached_property
    def inner_runs(self) -> "dict[str, Outcome[Any]]":
        """By the id of each call to another agent, that agent's run. Empty in a `Conversation`."""
        return {call_id: Outcome(run) for call_id, run in self._run.inner.items()}

    @property
    def receipts(self) -> list[Receipt]:
        """One for each call that succeeded in this task, on the server too."""
        return self._run.receipts()

    @property
    def waiting(self) -> list[Call]:
        """The calls that hold the run up."""
        return self._run.waiting

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The conversation's calls that a person can settle, as of this outcome."""
        return doubts_in(self._run.ledger, self._run)

    @property
    def usage(self) -> Usage:
        """The tokens of all attempts, of summaries, and of inner runs."""
        own = (usage for _, usage in self._own_usage())
        return sum([*own, *(call.usage for call in self.calls if call.usage)], Usage())

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """The tokens and their cost, by each model's `PROTOCOL:NAME`."""
        totals: dict[str, Usage] = {}
        inner = (pair for call in self.calls for pair in call.usage_by_model.items())
        for model, usage in [*self._own_usage(), *inner]:
            totals[model] = totals.get(model, Usage()) + usage
        return totals

    def _own_usage(self) -> Iterator[tuple[str, Usage]]:
        for turn in [*self.turns, *self.summaries]:
            if turn.generation.status != "not_started":
                yield turn.model, turn.usage or Usage(unknown_attempts=1)

    @property
    def cost(self) -> float | None:
        """US dollars at list prices. None if any part is unknown; `usage.cost` has the rest."""
        parts = [usage for _, usage in self._own_usage()]
        for call in self.calls:
            parts += call.usage_by_model.values() or filter(None, [call.usage])
        # An inner run that asked no model has used nothing, whatever the prices.
        parts = [part for part in parts if part != Usage()]
        if any(part.cost is None or part.unknown_attempts for part in parts):
            return None
        return self.usage.cost or 0.0

    @property
    def server_actions(self) -> list[ServerAction]:
        """What the provider's own tools did, in every attempt."""
        return self._run.server_actions()

    @property
    def path(self) -> list[Transition]:
        """The run's changes of state, in order."""
        return list(self._run.path)

    @property
    def task_path(self) -> list[TaskMoved]:
        """The task machines' changes of state, in order."""
        return list(self._run.task.path)

    @property
    def history(self) -> list[JSON]:
        """The conversation as the next request would send it, in the vendor's own JSON."""
        # Later messages are sent from the same items, so they must not be the caller's to change.
        return list(copied(View(self._run).items()))

    @cached_property
    def transcript(self) -> list[Message]:
        """The conversation up to the end of this run, in the same terms on every protocol."""
        return messages_up_to(self._run)

    @property
    def journal(self) -> list[Record]:
        return list(self._run.journal)

    @property
    def exception(self) -> BaseException | None:
        """What a `done_when` check, `on_prompt` or `on_answer` raised, if one failed."""
        ended_by = self._run.verdict or block_in(self._run.start.verdicts)
        return ended_by.exception if ended_by else None

    def to_dict(self) -> Object:
        """Return plain JSON data, under the names of the attributes. `output` is None unless `ok`.

        The calls are under each of `turns`, as its `actions`. History and transcript are left out.
        """
        return {
            "run_id": self.run_id,
            "state": self.state.value,
            **_fields(self, "ok agent model prompt started_at task_state cost"),
            **_fields(self, "conversation_id labels reply given task_states handed_to"),
            "output": self._output_data,
            "output_kind": self._run.verdict.member if self.ok and self._run.verdict else None,
            "preview": self.preview,
            "explanation": self.explanation,
            "turns": [_turn_to_dict(turn) for turn in self.turns],
            "summaries": [_turn_to_dict(turn) for turn in self.summaries],
            "verdicts": [_fields(x, "hook point verdict reason") for x in self.verdicts],
            "unanswered": [message.to_dict() for message in self.unanswered],
            "usage_by_model": {name: asdict(x) for name, x in self.usage_by_model.items()},
            "receipts": [
                _fields(x, "id name arguments result effect key on_server") for x in self.receipts
            ],
            "server_actions": [asdict(action) for action in self.server_actions],
            "waiting": [_call_to_dict(call) for call in self.waiting],
            "doubts": [asdict(doubt) for doubt in self.doubts],
            "usage": asdict(self.usage) | {"total_tokens": self.usage.total_tokens},
            "path": [_fields(step, "machine source trigger dest at") for step in self.path],
            "task_path": [
                _fields(step, "machine key source trigger dest at") for step in self.task_path
            ],
        }


def _fields(source: object, names: str) -> Object:
    return {name: getattr(source, name) for name in names.split()}


def _call_to_dict(call: Call) -> Object:
    names = "id provider_id name arguments effect state result error tries undone deadline"
    return _fields(call, f"{names} needs quote") | {
        "broken_rules": list(map(asdict, call.broken_rules)),
        "decisions": list(map(asdict, call.decisions)),
    }


def _turn_to_dict(turn: Turn) -> Object:
    calls: list[Any] = [_fields(call, "id name arguments text type") for call in turn.content.calls]
    return {
        "transport": turn.transport,
        "generation": asdict(turn.generation),
        "content": _fields(turn.content, "text refusal server_items items") | {"calls": calls},
        "actions": [_call_to_dict(call) for call in turn.actions],
        "usage": asdict(turn.usage) if turn.usage else None,
        "error": _fields(turn.error, "message status type code") if turn.error else None,
    } | _fields(turn, "in_history response_id request_id started_at seconds model")


def explanation_of(outcome: Outcome[Any], interface: Interface | None) -> str:
    """Return the explanation with the advice for an interface, or with None only what is known."""
    return explain_run(outcome._run, interface)


def is_queued(outcome: Outcome[Any]) -> bool:
    """Tell whether it is a message that still waits for the earlier ones of its conversation."""
    return outcome._run.is_in_line


def run_of(outcome: Outcome[Any]) -> Run:
    """Fold the outcome's run afresh, since a caller may have changed what it handed out."""
    run = fold(outcome.journal, outcome._run.earlier)
    run.inner, run.kept_in = outcome._run.inner, outcome._run.kept_in
    run.ledger = outcome._run.ledger
    return run


def shared_run_of(outcome: Outcome[Any]) -> Run:
    """Return the outcome's run itself, for a look at its ids and records that hands nothing on."""
    return outcome._run
