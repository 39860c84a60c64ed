"""Everything about an agent that is the same for all its runs, and the requests that follow."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from turnstate.machine.step import Machine
from turnstate.protocols import server_tools
from turnstate.protocols.base import Protocol, Request, ToolSchema, at_path, from_path, overlay
from turnstate.protocols.values import JSON, Object
from turnstate.run.acceptance import Check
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

    def vet(self, call: CallOpened) -> CallOpened:
        """Fill in what the arguments imply: a problem, or the need for approval."""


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
    is_imitation: bool = False
    """Whether the server is anything but the vendor's own, so that its labels may be wrong."""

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
        return self.protocol.declare([tool.schema for tool in self.tools.values()])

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
        body = overlay(body, self.params)
        for path in fields:
            if isinstance(sent := from_path(body, path), int) and sent > 0:
                return Requested(at, sent, path, has_format), body
        return Requested(at, None, None, has_format), body
