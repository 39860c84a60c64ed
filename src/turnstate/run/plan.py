"""Everything about an agent that is the same for all its runs: its policy, and its model."""

import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from turnstate.journal.call_events import Terms
from turnstate.journal.receipts import Effect
from turnstate.machine.firing import Machine
from turnstate.protocols.base import (
    Protocol,
    ToolSchema,
)
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.model_spec import ModelSpec, Route
from turnstate.protocols.reply import WireCall
from turnstate.protocols.requests import RequestBuilder
from turnstate.protocols.values import Object
from turnstate.run.answer.acceptance import Check
from turnstate.run.answer.markup import describes_a_call
from turnstate.run.answer.output import OutputType
from turnstate.run.call import Call
from turnstate.run.hooks import Hook, Hooks
from turnstate.run.limits import Limits
from turnstate.run.strategies import Strategy
from turnstate.task.keys import BusinessKey
from turnstate.task.policy import Governor, Policy


class ToolPlan(typing.Protocol):
    """A tool, as far as deciding goes."""

    @property
    def schema(self) -> ToolSchema: ...

    @property
    def meant(self) -> Object: ...

    @property
    def effect(self) -> Effect: ...

    @property
    def has_reconciler(self) -> bool: ...

    @property
    def delegates(self) -> bool: ...

    @property
    def call_type(self) -> str: ...

    @property
    def ends_run(self) -> bool: ...

    @property
    def hands_to(self) -> str | None: ...

    @property
    def asks_with_context(self) -> bool: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...

    @property
    def business_key(self) -> BusinessKey | None: ...

    def needs_approval_now(self, call: Call, run: Any, plan: "Plan", deps: object) -> bool:
        """For a tool whose `approval` function takes a `Context`."""

    def vet(self, wire: WireCall, *, may_have_twin: bool = False) -> Terms:
        """What the arguments imply, such as a problem or the need for approval."""


@dataclass(frozen=True)
class Outside:
    """What binds an inner run of the runs around it."""

    governors: Sequence[Governor] = ()
    hooks: Sequence[Hook] = ()
    depth: int = 0
    """How many they are."""


@dataclass(frozen=True)
class Team:
    """The agents to which the conversation can be handed, and which of them has it."""

    names: Collection[str] = ()
    tools: Collection[str] = ()
    holder: str | None = None
    """None for the agent whose run it is."""
    holders_checks: Sequence[Check] = ()
    hook_names: Sequence[str] = ()
    holders_hook_names: Sequence[str] = ()
    others_tasks: Collection[str] = ()
    """The task files that are not the holder's. They govern only the tools that they name."""
    unowed_tasks: Collection[str] = ()
    """Those of them that need not be done."""


@dataclass(frozen=True)
class Plan:
    model: ModelSpec
    machine: Machine
    call_machine: Machine
    instructions: str = ""
    tools: Mapping[str, ToolPlan] = field(default_factory=dict)
    output: OutputType | None = None
    done_when: Sequence[Check] = ()
    limits: Limits = field(default_factory=Limits)
    early_reads: bool = False
    policy: Policy | None = None
    agent: str | None = None
    """The agent's name."""
    outside: Outside = Outside()
    hooks: Hooks = field(default_factory=Hooks)
    compaction: Sequence[Strategy] = ()
    rank: int = 0
    """0 if `model` is the agent's own, 1 for its first fallback, and so on."""
    has_fallback: bool = False
    team: Team = Team()

    @cached_property
    def origin(self) -> Origin:
        return Origin(self.protocol.name, self.model.name, self.rank)

    @property
    def holder(self) -> str | None:
        return self.team.holder

    @cached_property
    def policies(self) -> list[Policy]:
        """All that bind its calls."""
        return [*(each.policy for each in self.outside.governors), *filter(None, [self.policy])]

    @cached_property
    def informing_tools(self) -> set[str]:
        """Those whose receipts can change what may run after them."""
        ending = {name for name, tool in self.tools.items() if tool.ends_run or tool.hands_to}
        named = set[str]().union(*(policy.informing_tools for policy in self.policies))
        renamed = {name for name, tool in self.tools.items() if not named.isdisjoint(tool.aliases)}
        return ending | named | renamed

    @cached_property
    def endings_with_text_calls(self) -> set[str]:
        """The triggers after which a response's text is searched for calls."""
        fields = self.output.schema.get("properties", {}) if self.output else ()
        if not self.model.text_calls or describes_a_call(fields):
            return set()
        return {row.trigger for row in self.machine.spec.rows if row.dest == "pending_tool"}

    @property
    def protocol(self) -> Protocol:
        return self.model.protocol

    @cached_property
    def requests(self) -> RequestBuilder:
        return RequestBuilder(
            self.model,
            self.instructions,
            [tool.schema for tool in self.tools.values()],
            self.output.schema if self.output else None,
            self.output.hint if self.output else "",
            self.limits.output_tokens,
        )

    def on_route(self, route: Route) -> "Plan":
        return replace(self, model=replace(self.model, route=route))

    def handler(self, call: WireCall) -> ToolPlan | None:
        tool = self.tools.get(call.name)
        return tool if tool and tool.call_type == call.type else None

    def aliases_of(self, name: str) -> tuple[str, ...]:
        return self.tools[name].aliases if name in self.tools else ()

    def key_of(self, name: str) -> BusinessKey | None:
        return self.tools[name].business_key if name in self.tools else None

    def asks_with_context(self, name: str) -> bool:
        return name in self.tools and self.tools[name].asks_with_context

    def delegates(self, call: Call) -> bool:
        """Whether an agent is behind the call. To cancel its run, the journal's word is enough."""
        tool = self.tools.get(call.name)
        has_waited = call.inner_waits is not None
        return call.terms.delegates or has_waited or bool(tool and tool.delegates)
