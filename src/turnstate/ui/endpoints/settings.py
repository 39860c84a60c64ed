"""What an application lets a page see and do."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from starlette.requests import Request

from turnstate.agent import Agent
from turnstate.conversation.opening import Opening, checked_given
from turnstate.driver.arguments import Given, Labels
from turnstate.errors import UsageError
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.run.call import Call
from turnstate.run.requirements import Identity
from turnstate.support.cached import cached_property
from turnstate.support.logs import logged

Authorize = Callable[[Request, str], Awaitable[Any]]
AgentSource = Agent[Any] | Callable[[Any], Agent[Any]]
Calls = Collection[str] | Callable[[Call, Any], bool]


class EndpointSettings(TypedDict, total=False):
    """The optional keywords of `ag_ui` and `vercel`."""

    user_decides: Calls
    """The calls that a user may approve or deny: tools' names, or a function of the call and the
    `deps`. A name does not cover a call for which a rule wants the approval. None by default."""
    by: Callable[[Any], str | None]
    """Names the visitor, from the `deps`, for the record of each decision."""
    role: Callable[[Any], str | None]
    """Says, from the `deps`, in which role the visitor decides what `user_decides` covers. Without
    it, a page decides for no role that a rule names."""
    browser_tools: Collection[str]
    """The names of the tools that raise `Deferred`, and whose results the page sends."""
    show_results: Calls
    """The calls whose results the page gets, besides those of its own tools. None by default."""
    given: Callable[[Any], Mapping[str, Any]]
    """Makes a message's `given=` from the `deps`."""
    labels: Callable[[Any], Mapping[str, str]]
    """Makes a message's `labels=` from the `deps`."""
    origins: Collection[str]
    """Other sites whose pages may send requests, such as `https://app.example.com`."""
    max_bytes: int
    """Of a request's body, with its files in base64. 16 MiB by default."""
    max_files: int
    """How many images and PDFs a message may have. 5 by default, and 0 turns uploads off."""
    max_characters: int
    """Of a message, a result or the reason for a denial. 100,000 by default."""


@dataclass(frozen=True)
class EndpointConfig:
    """The checked arguments of `ag_ui` or `vercel`."""

    agent: AgentSource
    authorize: Authorize
    user_decides: Calls = ()
    by: Callable[[Any], str | None] | None = None
    role: Callable[[Any], str | None] | None = None
    browser_tools: Collection[str] = ()
    show_results: Calls = ()
    given: Callable[[Any], Mapping[str, Any]] | None = None
    labels: Callable[[Any], Mapping[str, str]] | None = None
    origins: Collection[str] = ()
    max_bytes: int = 16 * 2**20
    max_files: int = 5
    max_characters: int = 100_000

    def __post_init__(self) -> None:
        if not (isinstance(self.agent, Agent) or _is_plain_function(self.agent)):
            raise UsageError("Pass an Agent, or a plain function of the deps that returns one.")
        if not callable(self.authorize):
            raise UsageError("authorize= is an async function of the request and an id.")
        for name in ("user_decides", "show_results"):
            if not (_are_names(value := getattr(self, name)) or _is_plain_function(value)):
                raise UsageError(
                    f"{name}= takes a list of tools' names, or a plain function of the call and "
                    "the deps."
                )
        for name in ("browser_tools", "origins"):
            if not _are_names(getattr(self, name)):
                raise UsageError(f"{name}= takes a list of strings.")
        for name in ("given", "labels", "by", "role"):
            if not ((value := getattr(self, name)) is None or _is_plain_function(value)):
                raise UsageError(f"{name}= takes a plain function of the deps.")
        for name in ("max_bytes", "max_characters"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UsageError(f"{name}= takes a whole number above zero.")
        if type(self.max_files) is not int or self.max_files < 0:
            raise UsageError("max_files= takes a whole number, or 0 for no uploads.")


@dataclass(frozen=True)
class Permissions:
    """What one user, whom `authorize` has let in, may see and do."""

    config: EndpointConfig
    deps: Any

    @cached_property
    def labels(self) -> Labels:
        return self.config.labels(self.deps) if self.config.labels else None

    @cached_property
    def given(self) -> Given:
        return self.config.given(self.deps) if self.config.given else None

    @cached_property
    def by(self) -> str | None:
        return self.config.by(self.deps) if self.config.by else None

    @cached_property
    def role(self) -> str | None:
        return self.config.role(self.deps) if self.config.role else None

    def is_own(self, run: Outcome[Any]) -> bool:
        """Tell whether the run has this user's `given` and labels."""
        own = Opening(labels=dict(self.labels or {}), given=checked_given(self.given))
        return Identity.of(own) == Identity.of(run_of(run).start)

    def may_answer(self, call: Call, run: Outcome[Any]) -> bool:
        """Tell whether the page may give a waiting call what it waits for."""
        if call.state == "awaiting_confirmation":
            return self.is_own(run) and not call.other_role_of(self.by, USER)
        if call.state == "awaiting_result":
            return call.name in self.config.browser_tools
        # A rule such as "large refunds need approval" does not mean the customer's own.
        is_for_a_rule = any(broken.role != USER for broken in call.broken_rules)
        if is_for_a_rule and not callable(self.config.user_decides):
            return False
        return (
            call.state == "awaiting_approval"
            and call.may_be_approved_as(self.role)
            and not call.other_role_of(self.by, self.role)
            and self._covers(self.config.user_decides, call)
        )

    def may_see_result(self, call: Call) -> bool:
        config = self.config
        return call.name in config.browser_tools or self._covers(config.show_results, call)

    def _covers(self, calls: Calls, call: Call) -> bool:
        if not callable(calls):
            return call.name in calls
        with logged("endpoint_setting_failed", Exception, tool=call.name):
            return calls(call, self.deps) is True
        return False


def _are_names(value: object) -> bool:
    # In a single string, `in` would find every part of a name.
    if isinstance(value, str | Mapping) or not isinstance(value, Collection):
        return False
    return all(isinstance(name, str) for name in value)


def _is_plain_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)
