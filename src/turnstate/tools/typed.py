"""What type checkers know of tools, so that they can compare a `Context` with `deps_type`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar

F = TypeVar("F", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")


class ContextFunction(Generic[F]):
    """The type of a declared tool whose first parameter is a `Context`. `F` is the function's own.

    No object has this class: at run time the tool is a plain function.
    """

    if TYPE_CHECKING:
        __name__: str

        def __call__(
            self: "ContextFunction[Callable[P, R]]", /, *args: P.args, **kwargs: P.kwargs
        ) -> R: ...

        # Types cannot say "any callable but this one". So `OtherCallable` asks for a method that
        # every object has, and this class denies having it.
        __sizeof__: None  # type: ignore[assignment]


class OtherCallable(Protocol):
    """Any callable that is no `ContextFunction`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __sizeof__(self) -> int: ...
