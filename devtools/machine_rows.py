"""Name the rows of the shipped machines, to count which of them were taken."""

from turnstate.machine.load import shipped_machines
from turnstate.machine.spec import Row
from turnstate.run.machines import load_machine


def row_name(row: Row) -> str:
    """A row with several sources or triggers has a name for each pair. A veto has one."""
    return f"{row.place}: " + (row.label if row.is_veto else f"{row.source} --{row.label}-->")


def shipped_rows() -> set[str]:
    return {row_name(row) for name in shipped_machines() for row in load_machine(name).spec.rows}
