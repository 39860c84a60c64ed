"""Read a function's parameters, through wrappers and partials."""

import functools
import inspect
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import is_protocol, is_typeddict

from turnstate.errors import UsageError
from turnstate.protocols.values import Object
from turnstate.run.answer.validation import with_usable_typed_dicts
from turnstate.tools.declare import Context, name_of


def origin_of(function: Any) -> tuple[Any, set[str]]:
    """Return the function under all wrappers and partials, and the keywords they have bound."""
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function), functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def annotation_of(function: Any, parameter: inspect.Parameter) -> Any:
    origin = origin_of(function)[0]
    module = inspect.getmodule(origin)
    names = getattr(origin, "__globals__", None) or (vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return get_type_hints(holder, names, include_extras=True)["value"]
    except NameError as error:
        raise UsageError(
            f"The type of {name_of(function)}({parameter.name}) cannot be resolved: {error}. "
            "Define or import it at the top level of the module."
        ) from None


def is_context(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) is Context


def takes_context(function: Any, parameter: inspect.Parameter) -> bool:
    return parameter.name == "ctx" or is_context(annotation_of(function, parameter))


def deps_type(function: Any, parameter: inspect.Parameter) -> Any:
    """Return the `D` of a parameter that is a `Context[D]`."""
    try:
        return next(iter(get_args(annotation_of(function, parameter))), Any)
    except UsageError:
        return Any  # A reconciler's `ctx` needs no type that can be resolved.


def may_fit(given: Any, wanted: Any) -> bool:
    """Return False only if the classes show that a value of one type is not of the other."""
    if get_origin(wanted) in (Union, UnionType):
        return any(may_fit(given, member) for member in get_args(wanted))
    classes = [get_origin(kind) or kind for kind in (given, wanted)]
    return not all(map(_is_nominal, classes)) or issubclass(*classes)


def _is_nominal(kind: Any) -> bool:
    """Return whether it is a class that only its own subclasses fit."""
    is_special = kind in (Any, Annotated, Union, UnionType)
    return isinstance(kind, type) and not (is_special or is_protocol(kind) or is_typeddict(kind))


def admits_none(annotation: Any) -> bool:
    is_open = annotation in (Any, object) or isinstance(annotation, TypeVar)
    return is_open or annotation is NoneType or NoneType in get_args(annotation)


class _MarkingDecimals(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> Object:
        return {"type": "string", "format": "decimal"}


def result_schema_of(function: Any) -> Object | None:
    """Return the schema of a function's return type, if the type says what is recorded."""
    try:
        returned = inspect.signature(function).return_annotation
        parameter = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=returned)
        adapter = pydantic.TypeAdapter(with_usable_typed_dicts(annotation_of(function, parameter)))
        schema = adapter.json_schema(
            mode="serialization", by_alias=True, schema_generator=_MarkingDecimals
        )
    except (UsageError, TypeError, pydantic.PydanticUserError):
        return None
    return None if "Media" in schema.get("$defs", ()) or schema.get("title") == "Media" else schema
