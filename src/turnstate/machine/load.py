"""Read a machine file and its parents into one flat, ordered table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import cast, get_args

from turnstate.errors import MachineError
from turnstate.machine.business import (
    BUSINESS_KEYS,
    Fields,
    choice,
    is_about_facts,
    read_business,
    words_for_user,
)
from turnstate.machine.document import Value, parse, parse_shipped, suggest
from turnstate.machine.outline import read_outline
from turnstate.machine.spec import Kind, MachineSpec, Place, Promise, Row, StateSpec, is_wire

MAX_FILE_BYTES = 256 * 1024
MAX_ROWS = 10_000
MAX_STATES = 200

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the files inside the package; a checkout keeps them at its top.
_SHIPPED = _PACKAGE / "machines"
if not _SHIPPED.is_dir():
    _SHIPPED = _PACKAGE.parents[1] / "machines"

SCHEMA = _SHIPPED / "schema.json"

FILE_KEYS = (
    *("name", "doc", "extends", "abstract", "initial", "guards", "tools", "normal_path", "folded"),
    *("groups", "overview", "states", "transitions", "vetoes", "promises"),
    *BUSINESS_KEYS,
)
_TASK_STATE_KEYS = ("tools", "ends", "turn", "tells_model", "tells_user")
STATE_KEYS = (
    "kind",
    "doc",
    "accepting",
    "triggers",
    "on_enter",
    "next",
    "entered_by",
    "ends_like",
    "ignores",
    *_TASK_STATE_KEYS,
)
_EDGE_KEYS = ("dest", "conditions", "unless", "after", "why")
ROW_KEYS = ("source", "trigger", "sealed", "when", *_EDGE_KEYS)
VETO_KEYS = ("instead_of", *_EDGE_KEYS)
PROMISE_KEYS = ("says", "source", "trigger", "action", "dest", "needs")


@dataclass(frozen=True)
class Veto:
    instead_of: tuple[str, ...]
    row: Row


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    shadowed: list[tuple[Row, Row]] = field(default_factory=list)
    overridden: list[tuple[Row, Row]] = field(default_factory=list)


@cache
def shipped_machines() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def read_machine(source: str | Path) -> MachineSpec:
    """Read a shipped machine by name, or any machine by path. It is not checked yet."""
    paths, files = zip(*_lineage(source), strict=True)
    child, is_task = files[0], _is_task(files[-1])

    def everywhere(key: str) -> tuple[str, ...]:
        return tuple(word for file in files for word in _words(file, key))

    states: dict[str, StateSpec] = {}
    for file in reversed(files):
        for name, value in _declared_states(file).items():
            if name in states:
                raise value.place.error(
                    f"{name!r} is already declared at {states[name].place}. "
                    "Remove it here; rows can use it as it is."
                )
            states[name] = _state(name, value, everywhere("tools") if is_task else None)
    for key in () if is_task else child.keys() & {"tools", *BUSINESS_KEYS}:
        raise child[key].place.error(f"{key!r} is for task machines. Remove it.")
    business = read_business(files)
    for promise in () if is_task else business.promises:
        raise promise.place.error("'always' is for task machines. Use 'dest' and 'needs'.")
    vetoes = [veto for file in files for veto in _vetoes(file, states)]
    table = in_order([list(_rows(file)) for file in files], vetoes)
    for row in table.rows:
        if row.when and not is_task:
            raise row.place.error("'when' is for task machines. Use a guard in 'conditions'.")
    return MachineSpec(
        name=child["name"].text("'name'"),
        initial=_initial(files, states),
        states=states,
        rows=(*table.rows, *(_stays(states, table.rows) if is_task else ())),
        place=child["name"].place,
        lineage=everywhere("name"),
        files=tuple(file["name"].file for file in files),
        shipped_parent=next((path.stem for path in paths[1:] if path.parent == _SHIPPED), None),
        is_abstract=_flag(child, "abstract"),
        is_task=is_task,
        own_guards=everywhere("guards"),
        promises=tuple(promise for file in reversed(files) for promise in _promises(file)),
        normal_path=next(filter(None, (_words(file, "normal_path") for file in files)), ()),
        folded=everywhere("folded"),
        shadowed=tuple(table.shadowed),
        overridden=tuple(table.overridden),
        business=business,
        doc=_doc(child),
        outline=read_outline(files, states, None if _flag(child, "abstract") else table.rows),
    )


def _doc(file: Fields) -> str:
    return _text(file, "doc") if "doc" in file and file["doc"].is_text else ""


def _initial(files: Sequence[Fields], states: Mapping[str, StateSpec]) -> str:
    """Return the first state, or an empty text for a task file with rules or facts alone."""
    keys = {key: value for file in files for key, value in file.items()}
    if keys.keys() & {"rules", "facts", "let", "confirm", "given", "tests", "promises"} and not (
        states or "initial" in keys
    ):
        for key in keys.keys() & {"per", "tools", "transitions"}:
            raise keys[key].place.error(f"{key!r} needs 'states' and 'initial'. Add them.")
        for promise in (promise for file in files for promise in _promises(file)):
            raise promise.place.error(
                "'promises' with 'dest' needs 'states' and 'initial'. Add them."
            )
        return ""
    initial = next((file["initial"] for file in files if "initial" in file), None)
    if initial is None:
        raise files[0]["name"].place.error(
            "the machine has no first state. Add 'initial', or 'extends' another machine."
        )
    if (first := initial.text("'initial'")) not in states:
        raise initial.place.error(f"unknown state {first!r}. {suggest(first, states)}")
    return first


def _declared_states(file: Fields) -> dict[str, Value]:
    states = file["states"].fields("'states'") if "states" in file else {}
    if len(states) > MAX_STATES:
        raise file["states"].place.error(f"a file may hold {MAX_STATES} states at most.")
    return states


def _is_task(root: Fields) -> bool:
    """Return whether a file is a task machine: it lists tools, or no triggers of turnstate's."""
    states = _declared_states(root).items()
    keys = {
        key for name, value in states for key in value.fields(f"the state {name!r}", STATE_KEYS)
    }
    return "tools" in root or "tools" in keys or not keys & {"triggers", "next"}


def _stays(states: Mapping[str, StateSpec], rows: list[Row]) -> Iterator[Row]:
    """Yield the rows that keep a task machine in its state when no other row holds."""
    decided = {(row.source, row.trigger) for row in rows if not row.is_guarded}
    for state in states.values():
        for tool in state.triggers:
            if (state.name, tool) not in decided:
                yield Row(state.name, tool, None, state.place)


def _lineage(source: str | Path) -> Iterator[tuple[Path, Fields]]:
    path = _locate(source, Path(), None)
    seen = set()
    while True:
        seen.add(path.resolve())
        file = _read(path).fields("the machine", FILE_KEYS, required=["name"])
        yield path, file
        if not (parent := file.get("extends")):
            return
        path = _locate(parent.text("'extends'"), path.parent, parent.place)
        if path.resolve() in seen:
            raise parent.place.error("'extends' goes round in a circle. Extend a shipped machine.")


def _locate(source: str | Path, folder: Path, named_at: Place | None) -> Path:
    shipped = shipped_machines()
    if isinstance(source, str) and source in shipped:
        return shipped[source]
    if (folder / source).is_file():
        return folder / source
    message = f"{str(source)!r} is neither a file nor a shipped machine. "
    message += suggest(str(source), shipped)
    raise named_at.error(message) if named_at else MachineError(message)


def _read(path: Path) -> Value:
    is_shipped = path.parent == _SHIPPED
    label = path.name if is_shipped else str(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise MachineError(f"{label}: cannot be read ({error.strerror}).") from None
    if len(data) > MAX_FILE_BYTES:
        raise MachineError(
            f"{label}: a machine file may hold {MAX_FILE_BYTES // 1024} KiB at most."
        )
    return (parse_shipped if is_shipped else parse)(data, label)


def _words(fields: Fields, key: str) -> tuple[str, ...]:
    return fields[key].words(repr(key)) if key in fields else ()


def _text(fields: Fields, key: str) -> str:
    return fields[key].text(repr(key)) if key in fields else ""


def _flag(fields: Fields, key: str) -> bool:
    return key in fields and fields[key].flag(repr(key))


def _state(name: str, value: Value, common_tools: tuple[str, ...] | None) -> StateSpec:
    """Read a state. `common_tools` is None except in a task machine."""
    what = f"the state {name!r}"
    if common_tools is None:
        fields = value.fields(what, {*STATE_KEYS} - {*_TASK_STATE_KEYS}, required=["kind"])
        triggers = _words(fields, "next") + _words(fields, "triggers")
    else:
        fields = value.fields(what, ("kind", "doc", "accepting", *_TASK_STATE_KEYS))
        triggers = tuple(dict.fromkeys(_words(fields, "tools") + common_tools))
    if (kind := _text(fields, "kind") or "working") not in get_args(Kind):
        raise value.place.error(f"unknown kind {kind!r}. {suggest(kind, get_args(Kind))}")
    turn = choice(fields["turn"], "'turn'", ("model", "user")) if "turn" in fields else "user"
    if turn == "model" and (_flag(fields, "ends") or not triggers):
        raise value.place.error("the model can call nothing here, so it cannot be its turn.")
    for_model, for_user = fields.get("tells_model"), fields.get("tells_user")
    return StateSpec(
        name=name,
        kind=cast(Kind, kind),
        place=value.place,
        doc=_text(fields, "doc"),
        triggers=triggers,
        on_enter=_words(fields, "on_enter"),
        next=_text(fields, "next") or None,
        entered_by=_words(fields, "entered_by"),
        is_accepting=_flag(fields, "accepting"),
        ends_like=_text(fields, "ends_like") or None,
        ignores=_words(fields, "ignores"),
        ends_run=_flag(fields, "ends"),
        is_models_turn=turn == "model",
        tells_model=for_model.sentence("'tells_model'") if for_model else "",
        tells_user=words_for_user(for_user, "'tells_user'") if for_user else None,
    )


def _promises(file: Fields) -> Iterator[Promise]:
    for value in file["promises"].items("'promises'") if "promises" in file else []:
        if is_about_facts(value):
            continue
        fields = value.fields("a promise", PROMISE_KEYS, required=["says", "dest", "needs"])
        sources, triggers, actions, dests, needs = (_words(fields, x) for x in PROMISE_KEYS[1:])
        yield Promise(_text(fields, "says"), sources, triggers, actions, dests, needs, value.place)


def _edge(fields: Fields, place: Place) -> Row:
    if fields["dest"].is_empty:
        raise place.error("'dest' is empty. Name a state, or write 'null' to stay in this one.")
    when = fields["when"].formula("'when'") if "when" in fields else None
    return Row(
        source="",
        trigger="",
        dest=None if fields["dest"].is_null else _text(fields, "dest"),
        place=place,
        conditions=_words(fields, "conditions") + ((f"when {when.text}",) if when else ()),
        when=when,
        unless=_words(fields, "unless"),
        after=_words(fields, "after"),
        why=_text(fields, "why"),
        is_sealed=_flag(fields, "sealed"),
    )


def _rows(file: Fields) -> Iterator[Row]:
    count = 0
    for value in file["transitions"].items("'transitions'") if "transitions" in file else []:
        fields = value.fields("a row", ROW_KEYS, required=["source", "trigger", "dest"])
        sources, triggers = _words(fields, "source"), _words(fields, "trigger")
        if not (sources and triggers):
            raise value.place.error("a row needs a source and a trigger. Fill the empty list.")
        if (count := count + len(sources) * len(triggers)) > MAX_ROWS:
            raise value.place.error(f"a file may hold {MAX_ROWS:,} rows at most. Use fewer.")
        edge = _edge(fields, value.place)
        for source in sources:
            for trigger in triggers:
                yield replace(edge, source=source, trigger=trigger)


def _vetoes(file: Fields, states: Mapping[str, StateSpec]) -> Iterator[Veto]:
    for value in file["vetoes"].items("'vetoes'") if "vetoes" in file else []:
        fields = value.fields("a veto", VETO_KEYS, required=["instead_of", "conditions", "dest"])
        instead_of = _words(fields, "instead_of")
        for name in instead_of:
            if name not in states:
                raise value.place.error(f"unknown state {name!r}. {suggest(name, states)}")
        yield Veto(instead_of, replace(_edge(fields, value.place), is_veto=True))


def in_order(files: list[list[Row]], vetoes: list[Veto]) -> Table:
    """Order the rows: a child's before its parent's, except any that the parent has sealed."""
    rows = [row for file in reversed(files) for row in file if row.is_sealed]
    rows += [row for file in files for row in file if not row.is_sealed]
    table, groups = Table(), dict[tuple[str, str], list[Row]]()
    for row in rows:
        group = groups.setdefault((row.source, row.trigger), [])
        winner = next((earlier for earlier in group if _always_beats(earlier, row)), None)
        if winner is None:
            group.append(row)
            table.rows.append(row)
        elif winner.place.file == row.place.file or winner.is_sealed:
            table.shadowed.append((row, winner))
        else:
            table.overridden.append((row, winner))
    table.rows = list(_with_vetoes(table.rows, vetoes))
    return table


def _always_beats(earlier: Row, later: Row) -> bool:
    return {*earlier.conditions} <= {*later.conditions} and {*earlier.unless} <= {*later.unless}


def _with_vetoes(rows: list[Row], vetoes: list[Veto]) -> Iterator[Row]:
    """Put each veto ahead of the first wire row of a group that leads where it objects."""
    placed = set()
    for row in rows:
        for number, veto in enumerate(vetoes if is_wire(row.trigger) else []):
            key = (row.source, row.trigger, number)
            if row.dest in veto.instead_of and key not in placed:
                placed.add(key)
                yield replace(veto.row, source=row.source, trigger=row.trigger)
        yield row
