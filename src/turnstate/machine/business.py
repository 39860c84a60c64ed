"""Read the keys that only a task file has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from turnstate.machine.document import Value, suggest
from turnstate.machine.spec import About, Business, FactSpec, Formula, RuleSpec, SourceSpec

MOST_ENTRIES = 500
"""For each of facts, lets and rules."""
BUSINESS_KEYS = ("lasts", "per", "facts", "let", "rules", "ungoverned", "confirm", "given")
SOURCE_KEYS = ("from", "when", "each", "key", "value", "initial")
RULE_KEYS = ("about", "tools", "writes", "require", "says", "else", "role", "within")
GIVEN_TYPES = ("string", "integer", "number", "boolean", "list", "map")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)([dhms])")
_DEEPEST_GIVEN = 8

Fields = Mapping[str, Value]


def read_business(files: Sequence[Fields]) -> Business:
    """Read the task keys of `files`, which are a file and the files that it extends."""
    per, lasts = (next((x[key] for x in files if key in x), None) for key in ("per", "lasts"))
    return Business(
        lasts is not None and choice(lasts, "'lasts'", ("task", "conversation")) == "conversation",
        per.text("'per'") if per else None,
        per.place if per else None,
        tuple(_fact(*entry) for entry in _entries(files, "facts")),
        tuple((name, value.formula(f"the let {name!r}")) for name, value in _entries(files, "let")),
        tuple(_rule(*entry) for entry in _entries(files, "rules")),
        tuple(
            (name, file["ungoverned"].place)
            for file in files
            if "ungoverned" in file
            for name in file["ungoverned"].words("'ungoverned'")
        ),
        tuple(_quote(*entry) for entry in _entries(files, "confirm")),
        _shape(dict(_entries(files, "given")), 1) if any("given" in x for x in files) else None,
    )


def _entries(files: Sequence[Fields], key: str) -> Iterator[tuple[str, Value]]:
    seen: dict[str, Value] = {}
    for file in (file for file in reversed(files) if key in file):
        for name, value in file[key].fields(repr(key)).items():
            if (first := seen.setdefault(name, value)) is not value:
                raise value.place.error(f"{name!r} is already defined at {first.place}. Keep one.")
            if len(seen) > MOST_ENTRIES:
                raise value.place.error(f"{key!r} may hold {MOST_ENTRIES} entries at most.")
            yield name, value


def choice(value: Value, what: str, choices: Sequence[str]) -> str:
    if (word := value.text(what)) not in choices:
        raise value.place.error(f"{what} cannot be {word!r}. {suggest(word, choices)}")
    return word


def _tools(value: Value, what: str) -> tuple[str, ...]:
    if value.is_null or not (names := value.words(what)):
        raise value.place.error(f"{what} names no tool. Name at least one.")
    return tuple(dict.fromkeys(names))


def _formula(fields: Fields, key: str) -> Formula | None:
    return fields[key].formula(repr(key)) if key in fields else None


def _fact(name: str, value: Value) -> FactSpec:
    what, sources, initial = f"the fact {name!r}", list[SourceSpec](), None
    for part in value.items(what) if value.is_list else [value]:
        if "from" not in (fields := part.fields(what, SOURCE_KEYS)):
            break
        when, each, key = (_formula(fields, key) for key in ("when", "each", "key"))
        if each and not key:
            raise each.place.error("'each' makes a row of every element, so it needs a 'key'.")
        if sources and bool(key) != bool(sources[0].key):
            raise part.place.error(f"either every source of {what} has a 'key', or none has.")
        if key and "initial" in fields:
            raise part.place.error("a fact with a 'key' begins empty. Remove 'initial'.")
        initial = _formula(fields, "initial") or initial
        said = _formula(fields, "value") or Formula("item" if each else "result", part.place)
        tools = _tools(fields["from"], "'from'")
        sources.append(SourceSpec(tools, fields["from"].place, said, when, key, each))
    else:
        if sources:
            return FactSpec(name, value.place, tuple(sources), initial)
    raise value.place.error(f"no tool supplies {what}. Name one in 'from'.")


def _rule(name: str, value: Value) -> RuleSpec:
    fields = value.fields(what := f"the rule {name!r}", RULE_KEYS, required=["require"])
    about, otherwise = "call", "forbidden"
    if "about" in fields:
        about = choice(fields["about"], "'about'", ("call", "result", "text"))
    if "else" in fields:
        otherwise = choice(fields["else"], "'else'", ("approval", "forbidden"))
    covered = [fields[key] for key in ("tools", "writes") if key in fields]
    if about == "text" and covered:
        raise covered[0].place.error("a rule about text covers no tool. Remove this key.")
    if about != "text" and not covered:
        raise value.place.error(f"{what} has no 'tools'. Add it, or 'writes: true'.")
    if len(covered) > 1:
        raise value.place.error(f"{what} has both 'tools' and 'writes'. Keep one.")
    if "writes" in fields and not fields["writes"].flag("'writes'"):
        raise fields["writes"].place.error("'writes' can only be true. List reads in 'tools'.")
    if about != "call" and otherwise == "approval":
        raise fields["else"].place.error("only a call can wait for approval. Remove 'else'.")
    for key in (key for key in ("role", "within") if key in fields and otherwise != "approval"):
        raise fields[key].place.error(f"{key!r} is about an approval. Add 'else: approval'.")
    return RuleSpec(
        name,
        covered[0].place if covered else value.place,
        _tools(fields["tools"], "'tools'") if "tools" in fields else (),
        fields["require"].formula("'require'"),
        fields["says"].sentence("'says'") if "says" in fields else f"It breaks the rule {name}.",
        asks_approval=otherwise == "approval",
        about=cast(About, about),
        covers_writes="writes" in fields,
        role=_role(fields["role"]) if "role" in fields else None,
        within=_seconds(fields["within"]) if "within" in fields else None,
    )


def _role(value: Value) -> str:
    if not ((role := value.text("'role'")) and role.isprintable()):
        raise value.place.error("'role' must be a name on one line, such as supervisor.")
    return role


def _seconds(value: Value) -> float:
    text = value.text("'within'").replace(" ", "")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
    if _SPAN.sub("", text) or not seconds:
        raise value.place.error("'within' is a time in d, h, m or s, such as 24h or 1h30m.")
    return seconds


def _quote(tool: str, value: Value) -> RuleSpec:
    says = "The user must be told what this call does."
    formula = value.formula(f"the quote for {tool}")
    return RuleSpec("confirm", value.place, (tool,), formula, says, about="quote")


def _shape(fields: Fields, depth: int) -> dict[str, Any]:
    """Read the declared fields of `given`, or of a map inside it, as a JSON Schema."""
    properties: dict[str, Any] = {}
    required = []
    for name, value in fields.items():
        what, is_optional = f"the type of {name!r}", False
        if value.is_list:
            properties[name] = {"type": "string", "enum": list(value.words(what))}
        elif not value.is_mapping:
            words = value.text(what)
            is_optional = words.startswith("optional ")
            kind = words.removeprefix("optional ").strip()
            if kind not in GIVEN_TYPES:
                raise value.place.error(f"{what} cannot be {kind!r}. {suggest(kind, GIVEN_TYPES)}")
            kind = {"list": "array", "map": "object"}.get(kind, kind)
            properties[name] = {"type": [kind, "null"] if is_optional else kind}
        elif depth < _DEEPEST_GIVEN:
            properties[name] = _shape(value.fields(what), depth + 1)
        else:
            raise value.place.error(f"'given' may be nested {_DEEPEST_GIVEN} deep at most.")
        if not is_optional:
            required.append(name)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }
