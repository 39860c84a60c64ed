"""Read the keys that only a task file has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast, get_args

from turnstate.machine.document import Value, suggest
from turnstate.machine.spec import (
    About,
    Business,
    Ending,
    FactSpec,
    FileTest,
    Formula,
    RuleSpec,
    SourceSpec,
    StepSpec,
    plain_says,
)

MOST_ENTRIES = 500
"""For each of facts, lets and rules."""
BUSINESS_KEYS = ("lasts", "per", "facts", "let", "rules", "ungoverned", "confirm", "given", "tests")
SOURCE_KEYS = ("from", "when", "each", "key", "value", "initial")
RULE_KEYS = ("about", "tools", "writes", "require", "says", "else", "role", "within")
ALWAYS_KEYS = ("says", "tools", "writes", "always")
TEST_KEYS = ("says", "given", "now", "steps")
_KINDS_OF_STEP = {
    "call": ("args", "result", "ends", "expect", "quote"),
    "text": ("expect",),
    "user": (),
    "new_task": (),
}
STEP_KEYS = (*_KINDS_OF_STEP, *_KINDS_OF_STEP["call"], "given", "now")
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
        tuple(_promise(x) for x in _listed(files, "promises") if is_about_facts(x)),
        tuple(map(_test, _listed(files, "tests"))),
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


def _listed(files: Sequence[Fields], key: str) -> Iterator[Value]:
    for file in (file for file in reversed(files) if key in file):
        yield from file[key].items(repr(key))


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
        fields["says"].sentence("'says'") if "says" in fields else plain_says(name),
        asks_approval=otherwise == "approval",
        about=cast(About, about),
        covers_writes="writes" in fields,
        role=_role(fields["role"]) if "role" in fields else None,
        within=_seconds(fields["within"]) if "within" in fields else None,
        has_own_words="says" in fields,
    )


def _role(value: Value) -> str:
    if value.is_list:
        raise value.place.error("'role' names one role. For several, write a rule for each.")
    if not ((role := value.text("'role'")) and role.isprintable()):
        raise value.place.error("'role' must be a name on one line, such as supervisor.")
    return role


def _seconds(value: Value) -> float:
    text = value.text("'within'").replace(" ", "")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
    if _SPAN.sub("", text) or not seconds:
        raise value.place.error("'within' is a time in d, h, m or s, such as 24h or 1h30m.")
    return seconds


def words_for_user(value: Value, what: str) -> Formula:
    formula = value.formula(what)
    hint = """Plain words go in quotes inside YAML's own: "'Like this.'"."""
    return replace(formula, doubt=formula.doubt or hint)


def _quote(tool: str, value: Value) -> RuleSpec:
    says = "The user must be told what this call does."
    formula = words_for_user(value, f"the quote for {tool}")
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


def is_about_facts(promise: Value) -> bool:
    """Return whether a promise has an expression. The others are about paths between states."""
    return not promise.fields("a promise").keys().isdisjoint(ALWAYS_KEYS[1:])


def _promise(value: Value) -> RuleSpec:
    fields = value.fields("a promise", ALWAYS_KEYS, required=["says", "always"])
    says = fields["says"].sentence("'says'")
    if "writes" in fields and ("tools" in fields or not fields["writes"].flag("'writes'")):
        raise value.place.error("a promise has either 'tools' or 'writes: true'. Keep one.")
    return RuleSpec(
        says,
        value.place,
        _tools(fields["tools"], "'tools'") if "tools" in fields else (),
        fields["always"].formula("'always'"),
        says,
        about="promise",
        covers_writes="writes" in fields,
    )


def _test(value: Value) -> FileTest:
    fields = value.fields("a test", TEST_KEYS, required=["says", "steps"])
    if not (steps := tuple(map(_step, fields["steps"].items("'steps'")))):
        raise fields["steps"].place.error("a test needs at least one step.")
    given = _mapping(fields, "given") or {}
    return FileTest(fields["says"].sentence("'says'"), steps, given, _now(fields), value.place)


def _step(value: Value) -> StepSpec:
    fields = value.fields("a step", STEP_KEYS)
    if len(kinds := [kind for kind in _KINDS_OF_STEP if kind in fields]) != 1:
        raise value.place.error("a step has exactly one of 'call', 'text', 'user' and 'new_task'.")
    for key in fields.keys() - {*kinds, *_KINDS_OF_STEP[kinds[0]], "given", "now"}:
        raise fields[key].place.error(f"a step with {kinds[0]!r} takes no {key!r}. Remove it.")
    call, text, user, quote = (
        fields[key].sentence(repr(key)) if key in fields else None
        for key in ("call", "text", "user", "quote")
    )
    ends = choice(fields["ends"], "'ends'", get_args(Ending)) if "ends" in fields else "succeeded"
    if ends != "succeeded" and "result" in fields:
        raise value.place.error(f"a call that ends {ends!r} has no 'result'. Keep one.")
    return StepSpec(
        call,
        _mapping(fields, "args") or {},
        fields["result"].data("'result'") if "result" in fields else None,
        cast(Ending, ends),
        text,
        user,
        "new_task" in fields and fields["new_task"].flag("'new_task'"),
        _mapping(fields, "given"),
        _now(fields),
        fields["expect"].words("'expect'") if "expect" in fields else (),
        quote,
        value.place,
    )


def _mapping(fields: Fields, key: str) -> dict[str, Any] | None:
    if key not in fields:
        return None
    fields[key].fields(repr(key))
    return fields[key].data(repr(key)) or {}


def _now(fields: Fields) -> datetime | None:
    if "now" not in fields:
        return None
    try:
        moment = datetime.fromisoformat(fields["now"].text("'now'"))
    except ValueError:
        raise fields["now"].place.error("'now' is a time, such as 2030-01-31T12:00:00Z.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
