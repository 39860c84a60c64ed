"""The names with which users write tools."""

import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, Literal, Protocol, TypeVar, cast, get_args, overload

from turnstate.errors import UsageError
from turnstate.journal.ledger import Effect, Receipt
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.policy import PolicySnapshot
from turnstate.run.state import Run
from turnstate.support.cached import cached_property
from turnstate.tools.typed import ContextFunction

D = TypeVar("D", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])
Once = str | Sequence[str] | Callable[..., object] | None
Confirm = bool | Callable[..., str | Awaitable[str]]
OnceIn = Literal["conversation", "store"]


@dataclass(frozen=True)
class Context(Generic[D]):
    """What a tool gets in a parameter with this annotation. The model never sees that parameter."""

    deps: D
    """The object that the caller passed as `deps=`."""
    run_id: str
    call_id: str
    idempotency_key: str
    """The same for every try at this call, and for no other call."""
    conversation_id: str = ""
    snapshot: PolicySnapshot | None = field(default=None, repr=False, compare=False)
    on_progress: Callable[[str, float | None], None] | None = field(
        default=None, repr=False, compare=False
    )
    confirmed: str | None = None
    """The quote to which the user has said yes, if the call needed one."""

    def progress(self, message: str, share: float | None = None) -> None:
        """Tell whoever streams the run how the call is getting on. `share` is from 0 to 1.

        It can be called from any thread, and nothing is stored.
        """
        if self.on_progress:
            self.on_progress(str(message), share)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Those of the task files when the call started, by name. What is in doubt is left out."""
        return self.snapshot.facts() if self.snapshot else {}

    @cached_property
    def receipts(self) -> list[Receipt]:
        """Those in the conversation's ledger when the call started, the oldest first."""
        return self.snapshot.receipts() if self.snapshot else []


def context_of(plan: Plan, run: Run, call: Call | None, deps: Any) -> Context[Any]:
    ids = (call.id, call.idempotency_key) if call else ("", "")
    snapshot = PolicySnapshot(plan, run, ids[1])
    confirmed = call.internal.confirmed if call else None
    return Context(deps, run.id, *ids, run.start.conversation_id, snapshot, confirmed=confirmed)


@dataclass(frozen=True)
class Applied:
    """The call had its effect, and this is its result. Leave that out if it is not known."""

    result: Any = None


@dataclass(frozen=True)
class NotApplied:
    """The call had no effect and can no longer have one, or its key makes a repeat harmless."""


@dataclass(frozen=True)
class ToolOptions:
    effect: Effect = "write"
    approval: bool | Callable[..., object] = False
    timeout: float | None = None
    reconcile: Callable[..., Any] | None = None
    once: Once = None
    description: str | None = None
    schema: Mapping[str, Any] | None = None
    vendor: Mapping[str, Any] = field(default_factory=dict)
    ends: bool = False
    polls: bool = False
    once_in: OnceIn = "conversation"
    confirm: Confirm = False

    def __post_init__(self) -> None:
        if self.effect not in get_args(Effect):
            raise UsageError(
                f"effect must be 'read', 'idempotent' or 'write'; got {self.effect!r}."
            )
        timeout = self.timeout
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < math.inf):
            raise UsageError(f"timeout must be a number of seconds above zero; got {timeout!r}.")
        if not isinstance(self.approval, bool) and (
            not callable(self.approval) or is_async(self.approval)
        ):
            raise UsageError("approval must be True, False or a plain function of the arguments.")
        if not (isinstance(self.confirm, bool) or callable(self.confirm)):
            raise UsageError("confirm must be True, False or a function that returns the quote.")
        if self.reconcile is not None and not callable(self.reconcile):
            raise UsageError("reconcile must be a function.")
        is_named = isinstance(self.once, str | list | tuple) and self.once
        is_computed = callable(self.once) and not is_async(self.once)
        if not (self.once is None or is_named or is_computed):
            raise UsageError("once must name arguments, or be a plain function of the arguments.")
        if self.once_in not in get_args(OnceIn):
            raise UsageError(f"once_in must be 'conversation' or 'store'; got {self.once_in!r}.")
        if self.once_in == "store" and not self.once:
            raise UsageError("once_in goes with once=, which names the key.")
        for name in ("ends", "polls"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False.")
        if self.once and self.effect == "read":
            raise UsageError("once is for tools that write. A read is harmless to repeat.")


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def options_of(function: Callable[..., Any]) -> ToolOptions:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "tool_options", None) or ToolOptions()


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


C = TypeVar("C", bound=Callable[Concatenate[Context[Any], ...], Any])


class ToolDecorator(Protocol):
    @overload
    def __call__(self, function: C, /) -> ContextFunction[C]: ...

    @overload
    def __call__(self, function: F, /) -> F: ...


@overload
def tool(function: C, /) -> ContextFunction[C]: ...


@overload
def tool(function: F, /) -> F: ...


@overload
def tool(
    *,
    effect: Effect = "write",
    approval: bool | Callable[..., object] = False,
    confirm: Confirm = False,
    timeout: float | None = None,
    reconcile: Callable[..., Any] | None = None,
    once: Once = None,
    once_in: OnceIn = "conversation",
    name: str | None = None,
    description: str | None = None,
    schema: Mapping[str, Any] | None = None,
    vendor: Mapping[str, Any] = ...,
    ends: bool = False,
    polls: bool = False,
) -> ToolDecorator: ...


def tool(function: F | None = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Declare how a function behaves as a tool. It stays callable as it was.

    `effect` says what may be done when a call's result is lost. The default is `"write"`, which is
    never repeated on a guess. `approval` makes a call wait for a person. `confirm` makes it wait
    for the user's yes to a quote, which is the text that this function returns or, with `True`, the
    tool's description and arguments. `timeout` is in seconds.
    `reconcile` is a function that finds out whether a lost call happened. `once` names the
    arguments for which the tool runs only once in a conversation or, with `once_in="store"`, in all
    of them. `schema` replaces the signature, and `vendor` adds to the provider's declaration. With
    `ends`, a receipt ends the run, and the result is the output. `polls` lets it give the same
    result again and again, which `Limits.repeats` would take for a lack of progress.
    """
    declared = ToolOptions(**options)

    def decorate(function: F) -> F:
        if not callable(function):
            raise UsageError('tool() takes keywords only, as in @tool(effect="read").')

        # A wrapper, so that one function can be declared in two ways.
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)

        wrapper: Any = functools.wraps(function)(call_async if is_async(function) else call)
        wrapper.__name__ = name or name_of(function)
        wrapper.tool_options = declared
        return cast(F, wrapper)

    return decorate if function is None else decorate(function)
