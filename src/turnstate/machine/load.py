"""Read a machine file and its parents into one flat, ordered table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

from turnstate.errors import MachineError
from turnstate.machine.document import Value, parse, suggest
from turnstate.machine.spec import Kind, MachineSpec, Place, Row, StateSpec, is_wire

MAX_FILE_BYTES = 256 * 1024
MAX_ROWS = 10_000

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the files inside the package; a checkout keeps them at its top.
_SHIPPED = (_PACKAGE.parents[1] if _PACKAGE.parent.name == "src" else _PACKAGE) / "machines"

_FILE_KEYS = (
    *("name", "doc", "extends", "abstract", "initial", "shared_triggers"),
    *("states", "transitions", "vetoes"),
)
_STATE_KEYS = ("kind", "doc", "triggers", "on_enter", "next", "entered_by")
_EDGE_KEYS = ("dest", "conditions", "unless", "after", "why")


@dataclass(frozen=True)
class _Veto:
    instead_of: tuple[str, ...]
    row: Row


def shipped_machines() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def read_machine(source: str | Path) -> MachineSpec:
    """Read a shipped machine by name, or any machine by path. It is not checked yet."""
    files = list(_lineage(source))
    child = files[0]
    states: dict[str, StateSpec] = {}
    for file in reversed(files):
        for state in _states(file):
            if state.name in states:
                raise state.place.error(
                    f"{state.name!r} is already declared at {states[state.name].place}. "
                    "Remove it here; rows can use it as it is."
                )
            states[state.name] = state
    vetoes = [veto for file in files for veto in _vetoes(file, states)]
    rows, shadowed = _ordered_rows([row for file in files for row in _rows(file)])
    initial = next((file["initial"] for file in files if "initial" in file), None)
    if initial is None:
        raise child["name"].place.error(
            "the machine has no first state. Add 'initial', or 'extends' another machine."
        )
    if (first := initial.text("'initial'")) not in states:
        raise initial.place.error(f"unknown state {first!r}. {suggest(first, states)}")
    return MachineSpec(
        name=child["name"].text("'name'"),
        initial=first,
        states=states,
        rows=tuple(_with_vetoes(rows, vetoes)),
        place=child["name"].place,
        lineage=tuple(file["name"].text("'name'") for file in files),
        is_abstract="abstract" in child and child["abstract"].flag("'abstract'"),
        shared_triggers=tuple(word for file in files for word in _words(file, "shared_triggers")),
        shadowed=tuple(shadowed),
    )


def _lineage(source: str | Path) -> Iterator[dict[str, Value]]:
    path = _locate(source, Path(), None)
    seen = set()
    while True:
        seen.add(path.resolve())
        file = _read(path).fields("the machine", _FILE_KEYS, required=["name"])
        yield file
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
    label = path.name if path.parent == _SHIPPED else str(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise MachineError(f"{label}: cannot be read ({error.strerror}).") from None
    if len(data) > MAX_FILE_BYTES:
        raise MachineError(
            f"{label}: a machine file may hold {MAX_FILE_BYTES // 1024} KiB at most."
        )
    return parse(data, label)


def _words(fields: Mapping[str, Value], key: str) -> tuple[str, ...]:
    return fields[key].words(repr(key)) if key in fields else ()


def _text(fields: Mapping[str, Value], key: str) -> str:
    return fields[key].text(repr(key)) if key in fields else ""


def _states(file: Mapping[str, Value]) -> Iterator[StateSpec]:
    for name, value in (file["states"].fields("'states'") if "states" in file else {}).items():
        fields = value.fields(f"the state {name!r}", _STATE_KEYS, required=["kind"])
        if (kind := _text(fields, "kind")) not in get_args(Kind):
            raise value.place.error(f"unknown kind {kind!r}. {suggest(kind, get_args(Kind))}")
        first_trigger = _words(fields, "next")
        yield StateSpec(
            name=name,
            kind=cast(Kind, kind),
            place=value.place,
            doc=_text(fields, "doc"),
            triggers=first_trigger + _words(fields, "triggers"),
            on_enter=_words(fields, "on_enter"),
            next=_text(fields, "next") or None,
            entered_by=_words(fields, "entered_by"),
        )


def _edge(fields: Mapping[str, Value], place: Place) -> Row:
    if fields["dest"].is_empty:
        raise place.error("'dest' is empty. Name a state, or write 'null' to stay in this one.")
    return Row(
        source="",
        trigger="",
        dest=None if fields["dest"].is_null else _text(fields, "dest"),
        place=place,
        conditions=_words(fields, "conditions"),
        unless=_words(fields, "unless"),
        after=_words(fields, "after"),
        why=_text(fields, "why"),
    )


def _rows(file: Mapping[str, Value]) -> Iterator[Row]:
    count = 0
    for value in file["transitions"].items("'transitions'") if "transitions" in file else []:
        keys = ("source", "trigger", *_EDGE_KEYS)
        fields = value.fields("a row", keys, required=["source", "trigger", "dest"])
        sources, triggers = _words(fields, "source"), _words(fields, "trigger")
        if not (sources and triggers):
            raise value.place.error("a row needs a source and a trigger. Fill the empty list.")
        if (count := count + len(sources) * len(triggers)) > MAX_ROWS:
            raise value.place.error(f"a file may hold {MAX_ROWS:,} rows at most. Use fewer.")
        edge = _edge(fields, value.place)
        for source in sources:
            for trigger in triggers:
                yield replace(edge, source=source, trigger=trigger)


def _vetoes(file: Mapping[str, Value], states: Mapping[str, StateSpec]) -> Iterator[_Veto]:
    for value in file["vetoes"].items("'vetoes'") if "vetoes" in file else []:
        keys = ("instead_of", *_EDGE_KEYS)
        fields = value.fields("a veto", keys, required=["instead_of", "conditions", "dest"])
        instead_of = _words(fields, "instead_of")
        for name in instead_of:
            if name not in states:
                raise value.place.error(f"unknown state {name!r}. {suggest(name, states)}")
        yield _Veto(instead_of, replace(_edge(fields, value.place), is_veto=True))


def _ordered_rows(rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Row]]]:
    """Drop the rows that can never be reached. Overriding a parent's row is no mistake."""
    groups: dict[tuple[str, str], list[Row]] = {}
    kept, shadowed = [], []
    for row in rows:
        group = groups.setdefault((row.source, row.trigger), [])
        winner = next((earlier for earlier in group if _always_beats(earlier, row)), None)
        if winner is None:
            group.append(row)
            kept.append(row)
        elif winner.place.file == row.place.file:
            shadowed.append((row, winner))
    return kept, shadowed


def _always_beats(earlier: Row, later: Row) -> bool:
    return {*earlier.conditions} <= {*later.conditions} and {*earlier.unless} <= {*later.unless}


def _with_vetoes(rows: list[Row], vetoes: list[_Veto]) -> Iterator[Row]:
    """Put each veto ahead of the first wire row of a group that leads where it objects."""
    placed = set()
    for row in rows:
        for number, veto in enumerate(vetoes if is_wire(row.trigger) else []):
            key = (row.source, row.trigger, number)
            if row.dest in veto.instead_of and key not in placed:
                placed.add(key)
                yield replace(veto.row, source=row.source, trigger=row.trigger)
        yield row
