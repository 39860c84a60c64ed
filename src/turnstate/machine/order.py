"""The order in which the rows of a machine and its parents are tried."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from turnstate.machine.spec import Row, is_wire


@dataclass(frozen=True)
class Veto:
    instead_of: tuple[str, ...]
    row: Row


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    shadowed: list[tuple[Row, Row]] = field(default_factory=list)
    overridden: list[tuple[Row, Row]] = field(default_factory=list)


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
