"""A typed Python function as a tool: its schema, and the validation of its arguments."""

import functools
import inspect
import json
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Optional

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo

from turnstate.errors import UsageError
from turnstate.protocols.base import ToolSchema
from turnstate.protocols.schema_dialects import for_any_server
from turnstate.protocols.schemas import simplify, subschemas
from turnstate.protocols.values import Object
from turnstate.run.answer.output import has_lookalikes
from turnstate.run.answer.validation import (
    DATE_FORMATS,
    Invalid,
    require_written_dates,
    validate,
    with_usable_typed_dicts,
)
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context, options_of
from turnstate.tools.signature import admits_none, annotation_of, deps_type, is_context, origin_of

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.name, self.options = function, name, options_of(function)
        origin, self._bound = origin_of(function)
        if inspect.isgeneratorfunction(origin) or inspect.isasyncgenfunction(origin):
            raise UsageError(f"The tool {name} is a generator. Make it return its result.")
        self._parameters: list[inspect.Parameter] = []
        self._context_names: list[str] = []
        self._takes_more = False
        # What a partial has bound is the developer's choice, and hidden from the model.
        for parameter in (parameters := inspect.signature(function).parameters).values():
            if parameter.name not in self._bound:
                self._add_parameter(parameter)
        doc = docstring_parser.parse(inspect.getdoc(origin) or "")
        description = self.options.description or (doc.description or "").strip()
        shown = for_any_server(self._describe(doc))
        schema = ToolSchema(name, description, shown, self.options.vendor)
        super().__init__(schema, self.options)
        self.deps_types += (deps_type(function, parameters[name]) for name in self._context_names)

    def _add_parameter(self, parameter: inspect.Parameter) -> None:
        where = f"{self.name}({parameter.name})"
        # A provider decides on its built-in's arguments, and may add to them.
        if parameter.kind is parameter.VAR_KEYWORD and "type" in self.options.vendor:
            self._takes_more = True
            return
        if parameter.kind not in _BY_KEYWORD:
            raise UsageError(f"{where} cannot be passed by name. Give the tool named parameters.")
        if parameter.annotation is parameter.empty:
            raise UsageError(f"{where} has no type. Annotate it, so that it can be validated.")
        annotation = annotation_of(self._function, parameter)
        if is_context(annotation):
            self._context_names.append(parameter.name)
        else:
            annotation = with_usable_typed_dicts(annotation)
            if parameter.default is None and not admits_none(annotation):
                annotation = Optional[annotation]  # noqa: UP045
            self._parameters.append(parameter.replace(annotation=annotation))

    def _describe(self, doc: docstring_parser.Docstring) -> Object:
        # Aliases, because a parameter may be called `schema`, `json` or `_private`.
        fields: dict[str, Any] = {
            f"field_{number}": (
                Annotated[p.annotation, pydantic.Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for number, p in enumerate(self._parameters)
        }
        config = pydantic.ConfigDict(extra="allow" if self._takes_more else "forbid")
        try:
            model = pydantic.create_model("arguments", __config__=config, **fields)
            self._adapter = pydantic.TypeAdapter(model)
            parameters = simplify(self._adapter.json_schema())
        except pydantic.PydanticUserError as error:
            raise UsageError(
                f"A parameter of {self.name} has a type that a model cannot write as JSON. "
                "Pass such objects through deps= and Context."
            ) from error
        # A misspelt field would be dropped, and the tool would run with that field's default.
        parts = list(subschemas(parameters))
        is_open = any("properties" in x and x.get("additionalProperties") for x in parts)
        is_ambiguous = has_lookalikes(parameters, f"A parameter of {self.name}")
        self._forbids_extra = is_ambiguous or not is_open
        self._has_dates = any(part.get("format") in DATE_FORMATS for part in parts)
        for entry in doc.params:
            if entry.description and (described := parameters["properties"].get(entry.arg_name)):
                described.setdefault("description", entry.description)
        return parameters

    @property
    def validation(self) -> object:
        return self._adapter.core_schema

    def validated(self, text: str) -> dict[str, Any]:
        if self._has_dates:
            require_written_dates(json.loads(text), self.meant, self.meant, "")
        model = validate(self._adapter, text, forbids_extra=self._forbids_extra)
        more = model.model_extra or {}
        if hidden := more.keys() & {*self._bound, *self._context_names}:
            raise Invalid(f"{hidden.pop()} is not an argument")
        arguments = dict(more)
        for number, p in enumerate(self._parameters):
            is_given = (name := f"field_{number}") in model.model_fields_set
            # A plain default is passed as the very object that the function has.
            is_validated = is_given or isinstance(p.default, FieldInfo)
            arguments[p.name] = getattr(model, name) if is_validated else p.default
        return arguments

    def typed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn a default such as `rate: float = 1` into a float, since it is not validated."""
        return arguments | {
            p.name: float(arguments[p.name])
            for p in self._parameters
            if type(p.default) is int
            and p.annotation in (float, Decimal)
            and type(arguments[p.name]) is int
        }

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]:
        contexts = dict.fromkeys(self._context_names, context)
        return functools.partial(self._function, **arguments, **contexts)
