"""Everything about an agent that is the same for all its runs, and the requests that follow."""

import hashlib
import json
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from turnstate.machine.step import Machine
from turnstate.protocols import server_tools
from turnstate.protocols.base import (
    Protocol,
    Request,
    ToolSchema,
    at_path,
    from_path,
    overlay,
    unforced,
)
from turnstate.protocols.reply import WireCall
from turnstate.protocols.server_state import WAYS, ServerState
from turnstate.protocols.values import JSON, Object
from turnstate.run.acceptance import Check
from turnstate.run.call import Call
from turnstate.run.limits import Limits
from turnstate.run.output import OutputType
from turnstate.run.records import CallOpened, Effect, Requested
from turnstate.run.state import Run
from turnstate.run.task import Task

DEFAULT_CAP = 8192


class ToolPlan(typing.Protocol):
    """A tool, as far as deciding goes."""

    @property
    def schema(self) -> ToolSchema: ...

    @property
    def effect(self) -> Effect: ...

    @property
    def has_reconciler(self) -> bool: ...

    @property
    def delegates(self) -> bool: ...

    @property
    def call_type(self) -> str: ...

    def vet(self, call: CallOpened) -> CallOpened:
        """Fill in what the arguments imply: a problem, or the need for approval."""


@dataclass(frozen=True)
class Route:
    """What the server's address says about it."""

    is_imitation: bool = False
    """Whether it is anything but the vendor's own, so that its labels may be wrong."""
    caches_prompts: bool = False


@dataclass(frozen=True)
class Plan:
    protocol: Protocol
    machine: Machine
    call_machine: Machine
    model: str
    instructions: str = ""
    tools: Mapping[str, ToolPlan] = field(default_factory=dict)
    output: OutputType | None = None
    done_when: Sequence[Check] = ()
    limits: Limits = field(default_factory=Limits)
    params: Mapping[str, JSON] = field(default_factory=dict)
    early_reads: bool = False
    task: Task | None = None
    server_state: ServerState | None = None
    route: Route = Route()
    agent: str | None = None
    """The agent's name."""

    @property
    def is_imitation(self) -> bool:
        return self.route.is_imitation

    def handler(self, call: WireCall) -> ToolPlan | None:
        tool = self.tools.get(call.name)
        return tool if tool and tool.call_type == call.type else None

    def delegates(self, call: Call) -> bool:
        """Whether an agent is behind the call. To cancel its run, the journal's word is enough."""
        tool = self.tools.get(call.name)
        return call.opened.delegates or call.held is not None or bool(tool and tool.delegates)

    @cached_property
    def server_tool_types(self) -> list[str]:
        return server_tools.declared_types(self.params)

    @cached_property
    def cap_is_in_params(self) -> bool:
        parents = (path.rpartition(".") for path in self.protocol.cap_fields)
        return any(
            name in ((from_path(self.params, parent) if parent else self.params) or ())
            for parent, _, name in parents
        )

    @cached_property
    def first_cap(self) -> int | None:
        """Our own cap, where the user set none and the server needs one."""
        if self.limits.output_tokens or self.cap_is_in_params:
            return None
        if not (self.is_imitation or self.protocol.vendor_needs_cap):
            return None
        # Thinking is paid out of the cap, which the API wants to be the larger of the two.
        return DEFAULT_CAP + int(from_path(self.params, "thinking.budget_tokens") or 0)

    @cached_property
    def _declared_tools(self) -> list[Object]:
        return self.protocol.declarations([tool.schema for tool in self.tools.values()])

    @cached_property
    def _format(self) -> Object:
        return self.protocol.output_format(self.output.schema) if self.output else {}

    @cached_property
    def _format_is_a_grammar(self) -> bool:
        """Local servers force every token to fit the format, and do not show it to the model."""
        return self.is_imitation or self.protocol.format_silences_tools

    @cached_property
    def _instructions(self) -> str:
        if self.output and (self._format_is_a_grammar or not self._format):
            return f"{self.instructions}\n\n{self.output.hint}".strip()
        return self.instructions

    def request(self, run: Run, at: float) -> tuple[Requested, Object]:
        tuning, fields = run.tuning, self.protocol.cap_fields
        body = self.protocol.body(
            Request(
                self.model,
                self._instructions,
                run.history,
                self._declared_tools,
                tuning.window,
                run.container,
            )
        )
        # Under a grammar no call can be made, so it waits until only the form is left to get right.
        has_format = run.wants_format or not (self.tools and self._format_is_a_grammar)
        if has_format:
            body = overlay(body, self._format)
        cap_field = tuning.cap_field or fields[0 if self.is_imitation else -1]
        if cap := self.limits.output_tokens or (self.first_cap and (tuning.cap or self.first_cap)):
            body = overlay(body, at_path(cap_field, cap))
        body = overlay(body, self._later_params if run.turns else self._first_params)
        if run.container and "container" in self.params:
            given = self.params["container"]
            body["container"] = given | {"id": run.container} if isinstance(given, dict) else given
        cap, cap_path = None, None
        for path in fields:
            if cap is None and isinstance(sent := from_path(body, path), int) and sent > 0:
                cap, cap_path = sent, path
        parts = ["always", "later" if run.turns else "first", *["format"] * has_format]
        fixed_size, basis = sum(self._size_of[part] for part in parts), self._basis
        requested = Requested(at, cap, cap_path, has_format, basis, False, self.model, fixed_size)
        if not basis:
            return requested, body
        way, anchor = WAYS[str(self.server_state)], run.anchor
        # A second attempt cannot know what the first one left on the server.
        is_first = run.turn_start == len(run.attempts)
        if anchor and anchor.basis == basis and is_first and anchor.length < len(run.history):
            body = way.shorten(body, anchor.id, anchor.length)
            return replace(requested, is_shortened=True), body
        return requested, way.start(body)

    @cached_property
    def _size_of(self) -> dict[str, int]:
        parts = {
            "always": [self._instructions, self._declared_tools],
            "format": self._format,
            "first": self._first_params,
            "later": self._later_params,
        }
        return {name: len(json.dumps(part)) for name, part in parts.items()}

    @cached_property
    def _first_params(self) -> Mapping[str, JSON]:
        # The API allows four cache marks, so a user who sets any gets no more from us.
        if self.route.caches_prompts and "cache_control" not in json.dumps(
            [self.params, self._declared_tools]
        ):
            return {"cache_control": {"type": "ephemeral"}, **self.params}
        return self.params

    @cached_property
    def _later_params(self) -> Mapping[str, JSON]:
        """A model that must call a tool in every turn could never answer."""
        if (choice := self.params.get("tool_choice")) is None:
            return self._first_params
        return {**self._first_params, "tool_choice": unforced(choice)}

    @cached_property
    def _basis(self) -> str | None:
        """Imitations accept these fields and ignore them, which would lose the conversation."""
        if self.server_state is None or self.is_imitation:
            return None
        held = json.dumps(
            [self.model, self._instructions, self._declared_tools, self.server_tool_types]
        )
        return f"{self.server_state}:{hashlib.sha256(held.encode()).hexdigest()[:12]}"
