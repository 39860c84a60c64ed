"""Check what a caller gives against the shape that the task files declare for it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.protocols.values import Object
from turnstate.task.definitions import Definitions, given_read


def require_declared(given: Object, files: Sequence[Definitions]) -> None:
    """Raise `UsageError` for a field that is missing, of another type, or that no file knows."""
    shapes = {file: shape for file in files if (shape := file.spec.business.given) is not None}
    if not shapes:
        return
    from jsonschema.exceptions import best_match  # It is slow to load, and few agents need it.

    known: set[str | None] = {name for shape in shapes.values() for name in shape["properties"]}
    known.update(*(given_read(file) for file in files if file not in shapes))
    for name in () if None in known else sorted(given.keys() - known):
        hint = suggest(name, list(map(str, known)))
        raise UsageError(f"given= has {name!r}, which no task file declares. {hint}")
    for file, shape in shapes.items():
        own = {name: value for name, value in given.items() if name in shape["properties"]}
        if flaw := best_match(_validator()(shape).iter_errors(own)):
            where = flaw.json_path.replace("$", "given", 1)
            raise UsageError(
                f"given= does not fit the task file {file.spec.name!r}. In {where}: {flaw.message}."
            )


@cache
def _validator() -> Any:
    """To JSON Schema 3.0 is an integer, but an expression would divide it as a fraction."""
    from jsonschema import Draft202012Validator, validators

    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, x: type(x) is int)
    extend: Any = validators.extend
    return extend(Draft202012Validator, type_checker=types)
