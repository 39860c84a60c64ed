"""A tool whose arguments a raw JSON Schema describes.

The schema's patterns may be JavaScript's regular expressions, or Python's.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import jsonschema
import regex

from turnstate.errors import UsageError
from turnstate.protocols.base import ToolSchema
from turnstate.protocols.schema_dialects import for_any_server
from turnstate.protocols.schemas import admits, bundled, simplify, subschemas
from turnstate.protocols.values import JSON, Object
from turnstate.run.answer.validation import Invalid
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context, ToolOptions, options_of
from turnstate.tools.signature import annotation_of, deps_type, is_context, origin_of

_Errors = Iterator[jsonschema.ValidationError]

# A pattern that backtracks could otherwise hold up the whole process.
_MATCHING_SECONDS = 0.25
_TOKEN = regex.compile(r"\\u\{(\w{1,6})\}|\\.|\[\^\]|\[(?:\\.|[^\]\\])*\]|\$", regex.DOTALL)
_AS_IN_PYTHON = {"$": r"\Z", "[^]": r"[\s\S]"}


_ERRORS_SHOWN = 8
_ERROR_LENGTH = 300


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """Compile a pattern to a search, which may raise `TimeoutError`. Raises `regex.error`."""

    def translated(token: regex.Match[str]) -> str:
        return f"\\U{token[1]:0>8}" if token[1] else _AS_IN_PYTHON.get(token[0], token[0])

    return partial(regex.compile(_TOKEN.sub(translated, pattern)).search, timeout=_MATCHING_SECONDS)


def _pattern(validator: Any, pattern: str, value: JSON, schema: Object) -> _Errors:
    if isinstance(value, str) and not searcher(pattern)(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Object, value: JSON, schema: Object) -> _Errors:
    for pattern, part in patterns.items() if isinstance(value, dict) else ():
        for name in filter(searcher(pattern), value):
            yield from validator.descend(value[name], part, path=name)


def _other_properties(validator: Any, allowed: JSON, value: JSON, schema: Object) -> _Errors:
    if isinstance(value, dict):
        searches = list(map(searcher, schema.get("patternProperties", ())))
        others = {x: y for x, y in value.items() if not any(search(x) for search in searches)}
        plain = jsonschema.Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from plain(validator, allowed, others, {"properties": schema.get("properties", {})})


Validator: Any = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _other_properties,
    },
)


class SchemaTool(Tool):
    def __init__(self, name: str, description: str, schema: Object, options: ToolOptions) -> None:
        try:
            real = bundled(schema)
            Validator.check_schema(real, format_checker=None)
            plain = simplify(real)
            for part in subschemas(plain):
                patterns = [part.get("pattern"), *part.get("patternProperties", ())]
                for pattern in filter(None, patterns):
                    searcher(pattern)
        except jsonschema.SchemaError as error:
            raise UsageError(f"The schema of {name} is not valid: {error.message}.") from None
        except regex.error as error:
            raise UsageError(f"The schema of {name} has a broken pattern: {error}.") from None
        except LookupError as error:
            raise UsageError(
                f"The schema of {name} refers to {error}, which is not in it."
            ) from None
        except (TypeError, AttributeError, ValueError):
            raise UsageError(f"The schema of {name} is not valid JSON Schema.") from None
        except RecursionError:
            raise UsageError(f"The schema of {name} is nested too deeply.") from None
        if not admits(plain, "object"):
            raise UsageError(f"The schema of {name} must describe an object.")
        self._validator = Validator(real)
        self._plain = plain
        shown = for_any_server(plain) | {"type": "object"}
        super().__init__(ToolSchema(name, description, shown, options.vendor, is_raw=True), options)

    @property
    def meant(self) -> Object:
        return self._plain

    def validated(self, text: str) -> dict[str, Any]:
        arguments: Object = json.loads(text)
        try:
            errors = list(islice(self._validator.iter_errors(arguments), _ERRORS_SHOWN))
        except TimeoutError:
            raise Invalid("a text is too hard to match against its pattern") from None
        except Exception as error:
            raise Invalid(f"the tool's schema cannot be applied ({type(error).__name__})") from None
        if errors := [jsonschema.exceptions.best_match([error]) for error in errors]:
            raise Invalid("; ".join(f"{e.json_path}: {e.message[:_ERROR_LENGTH]}" for e in errors))
        return arguments

    def typed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(_with_declared_numbers(arguments, self.schema.parameters))


def _with_declared_numbers(value: JSON, schema: JSON) -> JSON:
    if not isinstance(schema, dict):
        return value
    for member in schema.get("anyOf", ()):
        value = _with_declared_numbers(value, member)
    if isinstance(value, dict):
        known = schema.get("properties", {})
        return {name: _with_declared_numbers(x, known.get(name)) for name, x in value.items()}
    if isinstance(value, list):
        return [_with_declared_numbers(part, schema.get("items")) for part in value]
    kinds = schema.get("type", ())
    if type(value) not in (int, float) or abs(value) >= 2**53:
        return value
    if "integer" in kinds and value % 1 == 0:
        return int(value)
    return float(value) if "number" in kinds else value


class SchemaFunctionTool(SchemaTool):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        options, (origin, bound) = options_of(function), origin_of(function)
        description = options.description or inspect.getdoc(origin) or ""
        super().__init__(name, description, dict(options.schema or {}), options)
        self._function, self._signature = function, inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._contexts = [p.name for p in parameters if is_context(annotation_of(function, p))]
        self.deps_types += (deps_type(function, p) for p in parameters if p.name in self._contexts)
        self._hidden = {*bound, *self._contexts}

    def validated(self, text: str) -> dict[str, Any]:
        arguments = super().validated(text)
        if hidden := self._hidden & arguments.keys():
            raise Invalid(f"{hidden.pop()} is not an argument")
        try:
            # Found out later, a mismatch would look like a write that failed half way.
            self._signature.bind(**arguments, **dict.fromkeys(self._contexts))
        except TypeError as error:
            raise Invalid(str(error)) from None
        return arguments

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]:
        return partial(self._function, **arguments, **dict.fromkeys(self._contexts, context))
