"""Read the keys that only a task file has."""

from collections.abc import Iterator, Mapping, Sequence

from turnstate.machine.document import Value, suggest
from turnstate.machine.spec import Business, FactSpec, Formula, RuleSpec, SourceSpec

MOST_ENTRIES = 500
"""For each of facts, lets and rules."""
BUSINESS_KEYS = ("lasts", "per", "facts", "let", "rules", "ungoverned")
SOURCE_KEYS = ("from", "when", "each", "key", "value", "initial")
RULE_KEYS = ("tools", "require", "says", "else")

Fields = Mapping[str, Value]


def read_business(files: Sequence[Fields]) -> Business:
    """Read the task keys of `files`, which are a file and the files that it extends."""
    per, lasts = (next((x[key] for x in files if key in x), None) for key in ("per", "lasts"))
    return Business(
        lasts is not None and _choice(lasts, "'lasts'", ("task", "conversation")) == "conversation",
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


def _choice(value: Value, what: str, choices: Sequence[str]) -> str:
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
    fields = value.fields(f"the rule {name!r}", RULE_KEYS, required=["tools", "require"])
    return RuleSpec(
        name,
        fields["tools"].place,
        _tools(fields["tools"], "'tools'"),
        fields["require"].formula("'require'"),
        fields["says"].sentence("'says'") if "says" in fields else f"It breaks the rule {name}.",
        "else" in fields
        and _choice(fields["else"], "'else'", ("approval", "forbidden")) == "approval",
    )
