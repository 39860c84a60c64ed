"""What all runs of one agent share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from turnstate.run.plan import Plan
from turnstate.store.base import Store
from turnstate.tools.runner import ToolRunner
from turnstate.transport.endpoint import Endpoint

if TYPE_CHECKING:
    from turnstate.driver.session import Session


@dataclass(frozen=True)
class Runtime:
    plan: Plan
    endpoint: Endpoint
    store: Store
    tools: ToolRunner
    name: str | None
    trace_content: bool
    label: str | None = None
    live: dict[str, "Session"] = field(default_factory=dict)
    """The runs that are being driven right now."""
    recording_late: set[str] = field(default_factory=set)
    """Runs that are held for a moment, only to take down a late result."""

    @cached_property
    def plan_for_imitation(self) -> Plan:
        return replace(self.plan, is_imitation=True)
