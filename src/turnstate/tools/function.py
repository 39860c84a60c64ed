"""A typed Python function as a tool: its schema, and the validation of its arguments."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, get_origin, get_type_hints

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo

from turnstate.errors import UsageError
from turnstate.protocols.base import ToolSchema
from turnstate.protocols.schemas import simplify
from turnstate.run.records import CallOpened
from turnstate.run.validation import Invalid, to_json_data, validate
from turnstate.tools.declare import Context, name_of, options_of

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _origin(function: Any) -> tuple[Any, set[str]]:
    """The function under all wrappers and partials, and the keywords that those have bound."""
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function), functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def _annotation(function: Any, parameter: inspect.Parameter) -> Any:
    origin = _origin(function)[0]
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


def _is_context(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) is Context


def _canonical(key: Any) -> Any:
    """Equal keys as equal JSON, in every process: a set has no order, and 1.50 is 1.5."""
    if isinstance(key, pydantic.BaseModel):
        key = dict(key)
    if isinstance(key, set | frozenset):
        return sorted(map(_canonical, key), key=repr)
    if isinstance(key, list | tuple):
        return list(map(_canonical, key))
    if isinstance(key, dict):
        return {str(name): _canonical(value) for name, value in key.items()}
    if type(key) in (float, Decimal):
        return str(Decimal(str(key)).normalize())
    return to_json_data(key)


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise UsageError(
                f"A tool must be a function; got {type(function).__name__}. "
                "A provider's own tool goes in params={'tools': [...]}."
            )
        self.function = function
        self.name = name_of(function)
        self.options = options_of(function)
        self.effect = self.options.effect
        self.has_reconciler = self.options.reconcile is not None
        origin, bound = _origin(function)
        if not _LEGAL_NAME.fullmatch(self.name):
            raise UsageError(
                f"Providers reject the tool name {self.name!r}. Give it one of up to 64 letters, "
                "digits, '_' and '-', with tool(name=...)."
            )
        if inspect.isgeneratorfunction(origin) or inspect.isasyncgenfunction(origin):
            raise UsageError(f"The tool {self.name} is a generator. Make it return its result.")
        self._parameters: list[inspect.Parameter] = []
        self._context_names: list[str] = []
        # What a partial has bound is the developer's choice, and hidden from the model.
        for parameter in inspect.signature(function).parameters.values():
            if parameter.name not in bound:
                self._add_parameter(parameter)
        self._describe(docstring_parser.parse(inspect.getdoc(origin) or ""))
        self.select = functools.cache(self._names_wanted_by)
        for helper in (self.options.approval, self.options.reconcile, self.options.once):
            if callable(helper):
                self.select(helper)
        once = self.options.once
        self._key_names = [once] if isinstance(once, str) else [] if callable(once) else once or []
        for name in self._key_names:
            if name not in self.schema.parameters["properties"]:
                raise UsageError(f"once={name!r} is no argument of the tool {self.name}.")

    def _add_parameter(self, parameter: inspect.Parameter) -> None:
        where = f"{self.name}({parameter.name})"
        if parameter.kind not in _BY_KEYWORD:
            raise UsageError(f"{where} cannot be passed by name. Give the tool named parameters.")
        if parameter.annotation is parameter.empty:
            raise UsageError(f"{where} has no type. Annotate it, so that it can be validated.")
        annotation = _annotation(self.function, parameter)
        if _is_context(annotation):
            self._context_names.append(parameter.name)
        else:
            self._parameters.append(parameter.replace(annotation=annotation))

    def _describe(self, doc: docstring_parser.Docstring) -> None:
        # Aliases, because a parameter may be called `schema`, `json` or `_private`.
        fields: dict[str, Any] = {
            f"field_{number}": (
                Annotated[p.annotation, pydantic.Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for number, p in enumerate(self._parameters)
        }
        config = pydantic.ConfigDict(extra="forbid")
        try:
            model = pydantic.create_model("arguments", __config__=config, **fields)
            self._adapter = pydantic.TypeAdapter(model)
            parameters = simplify(self._adapter.json_schema())
        except pydantic.PydanticUserError as error:
            raise UsageError(
                f"A parameter of {self.name} has a type that a model cannot write as JSON. "
                "Pass such objects through deps= and Context."
            ) from error
        for entry in doc.params:
            if entry.description and entry.arg_name in parameters["properties"]:
                parameters["properties"][entry.arg_name].setdefault(
                    "description", entry.description
                )
        self.schema = ToolSchema(self.name, (doc.description or "").strip(), parameters)

    def _names_wanted_by(self, helper: Callable[..., Any]) -> tuple[list[str], list[str]]:
        """Which arguments a reconciler or a predicate takes, and under which names the context."""
        ours = [parameter.name for parameter in self._parameters]
        arguments, contexts = [], []
        for p in inspect.signature(helper).parameters.values():
            if p.kind is p.VAR_KEYWORD:
                arguments = ours
            elif p.name in ours:
                arguments.append(p.name)
            elif helper is self.options.reconcile and (
                p.name in (*self._context_names, "ctx") or _is_context(_annotation(helper, p))
            ):
                contexts.append(p.name)
            elif p.default is p.empty and p.kind is not p.VAR_POSITIONAL:
                raise UsageError(
                    f"{name_of(helper)}({p.name}) is no argument of the tool {self.name}. It is "
                    f"called with the tool's arguments, by name: {', '.join(ours) or 'none'}."
                )
        return arguments, contexts

    def _validated(self, text: str) -> dict[str, Any]:
        model = validate(self._adapter, text)
        return {
            p.name: getattr(model, name)
            if (name := f"field_{number}") in model.model_fields_set
            or isinstance(p.default, FieldInfo)
            or p.default is p.empty
            else p.default
            for number, p in enumerate(self._parameters)
        }

    def vet(self, call: CallOpened) -> CallOpened:
        try:
            arguments = self._validated(call.wire.text)
        except Invalid as error:
            return replace(call, problem=f"Invalid arguments: {error}")
        try:
            key = self._key(arguments)
        except Exception as error:
            problem = f"Invalid arguments: finding their key raised {type(error).__name__}"
            return replace(call, problem=problem)
        defaults = {
            name: schema["default"]
            for name, schema in self.schema.parameters["properties"].items()
            if "default" in schema and name not in call.wire.arguments
        }
        needs_approval = self._needs_approval(arguments)
        return CallOpened(call.id, call.wire, call.effect, None, needs_approval, key, defaults)

    def _key(self, arguments: dict[str, Any]) -> str | None:
        if not (once := self.options.once):
            return None
        if callable(once):
            key = once(**{name: arguments[name] for name in self.select(once)[0]})
        else:
            key = [arguments[name] for name in self._key_names]
        return json.dumps(_canonical(key), sort_keys=True)

    def _needs_approval(self, arguments: dict[str, Any]) -> bool:
        if not callable(approval := self.options.approval):
            return approval
        try:
            return bool(approval(**{name: arguments[name] for name in self.select(approval)[0]}))
        except Exception:
            # A rule that cannot decide leaves the decision to a person.
            return True

    def bind(
        self, text: str, context: Context[Any], helper: Callable[..., Any] | None = None
    ) -> Callable[[], Any]:
        """The tool, or its helper, ready to call. Raises `Invalid`."""
        arguments, contexts = self._validated(text), self._context_names
        if helper:
            names, contexts = self.select(helper)
            arguments = {name: arguments[name] for name in names}
        return functools.partial(
            helper or self.function, **arguments, **dict.fromkeys(contexts, context)
        )
