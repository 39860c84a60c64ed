"""Replay a scenario with the stream cut at each point, and report any broken promise."""

import inspect
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

from turnstate.errors import UsageError
from turnstate.outcome.outcome import Outcome
from turnstate.support.blocking import run_blocking
from turnstate.testing.model import ReceivedRequest, ScriptedModel
from turnstate.testing.script import Step, cut
from turnstate.testing.wire import Rendered

PROTOCOLS = ("responses", "messages", "chat", "ollama")
"""The names of the four protocols."""
Scenario = Callable[[ScriptedModel], Outcome[Any] | Awaitable[Outcome[Any]]]

_SHOWN = 10


@dataclass(frozen=True)
class BrokenPromise:
    """What went wrong when one response was cut at one byte."""

    protocol: str
    request: int
    """Which response was cut, counting from 1."""
    at: int
    cleanly: bool
    what: str

    def __str__(self) -> str:
        how = "closed" if self.cleanly else "cut"
        return f"{self.protocol}, response {self.request} {how} at byte {self.at}: {self.what}"


@dataclass
class SweepReport:
    """What `sweep` found. It is true if nothing broke."""

    runs: int = 0
    broken: list[BrokenPromise] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.broken

    def __repr__(self) -> str:
        lines = [f"{self.runs} runs, {len(self.broken)} broken promises", *self.broken[:_SHOWN]]
        return "\n".join(map(str, lines))


def sweep(
    script: Sequence[Step],
    scenario: Scenario,
    *,
    protocols: Iterable[str] = PROTOCOLS,
    every: Literal["event", "byte"] = "event",
) -> SweepReport:
    """Run `scenario` once uncut, then once for each cut. The report is true if nothing broke.

    After the cut the model recovers: a request that is sent again gets the same step, whole.
    An `AssertionError` from the scenario counts as a broken promise.
    """
    if every not in ("event", "byte"):
        raise UsageError(f"every must be 'event' or 'byte'; got {every!r}.")
    report = SweepReport()
    for protocol in protocols:
        with ScriptedModel(protocol, script) as model:
            steps = model.playable(script)
            allowed_writes = _writes(_play(scenario, model))
            if not model.requests or model.rejections:
                raise UsageError(
                    f"The scenario does not run uncut on {protocol}: {model.rejections}"
                )
            for index, request in enumerate(model.requests):
                for at, cleanly in _cuts(request.rendered, every):
                    model.play(_cut_script(steps, index, at, cleanly))
                    report.runs += 1
                    for what in _replay(scenario, model, index, at, allowed_writes):
                        report.broken.append(BrokenPromise(protocol, index + 1, at, cleanly, what))
    return report


def _play(scenario: Scenario, model: ScriptedModel) -> Outcome[Any]:
    async def finish(pending: Awaitable[Outcome[Any]]) -> Outcome[Any]:
        return await pending

    result = scenario(model)
    outcome = run_blocking(lambda: finish(result)) if inspect.isawaitable(result) else result
    if not isinstance(outcome, Outcome):
        raise UsageError("A scenario must return the outcome of its run.")
    return outcome


def _cuts(rendered: Rendered | None, every: str) -> Iterator[tuple[int, bool]]:
    ends = [0, *accumulate(map(len, rendered.frames if rendered else []))]
    # Between the events, and inside each of them.
    by_event = sorted({*ends[:-1], *(end - 4 for end in ends[1:])})
    for at in range(ends[-1]) if every == "byte" else by_event:
        yield from ((at, False), (at, True))


def _cut_script(
    steps: list[Step], index: int, at: int, cleanly: bool
) -> Callable[[ReceivedRequest], Step]:
    histories: list[object] = []

    def choose(request: ReceivedRequest) -> Step:
        histories.append(request.history)
        position = len(histories) - 1
        if position > index and histories[index + 1] == histories[index]:
            position -= 1
        step = steps[min(position, len(steps) - 1)]
        if len(histories) - 1 != index:
            return step
        return replace(step, break_=cut(at=at, cleanly=cleanly).break_)

    return choose


def _writes(outcome: Outcome[Any]) -> Counter[str]:
    writes = Counter[str]()
    for call in outcome.calls:
        if call.effect == "write":
            writes[f"{call.name}({json.dumps(call.arguments)})"] += call.tries
    return writes


def _replay(
    scenario: Scenario, model: ScriptedModel, index: int, at: int, allowed: Counter[str]
) -> Iterator[str]:
    """Play the scenario with one response cut, and yield each promise that was broken."""
    try:
        outcome = _play(scenario, model)
    except AssertionError as error:
        yield f"the scenario's own assertion failed: {error}"
        return
    yield from (f"the model was sent an {why}" for why in model.rejections)
    yield from (f"{write} ran more often than uncut" for write in _writes(outcome) - allowed)
    if len(model.requests) <= index or not (rendered := model.requests[index].rendered):
        return
    if at >= rendered.signal_offset:
        return
    turn = next((t for t in outcome.turns if t.request_id == f"req_{index + 1}"), None)
    if turn and turn.transport == "retrieved":
        return
    if outcome.ok and len(model.requests) == index + 1:
        yield "an answer was delivered without the terminal signal"
    if turn and turn.generation.status != "unknown":
        yield f"the lost response is on record as {turn.generation.status}"
    if turn and turn.in_history:
        yield "the lost response entered the history"
    for call in turn.actions if turn else ():
        if call.tries and (call.effect != "read" or call.internal.is_due):
            yield f"{call.name} ran without the terminal signal"
