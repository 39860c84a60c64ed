"""`turnstate check`."""

from typing import Annotated

from typer import Argument

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.inputs import guards_in
from turnstate.cli.streams import complain_in_lines, deliver
from turnstate.errors import MachineError
from turnstate.machine.load import shipped_machines
from turnstate.run.machines import load_machine
from turnstate.support.escaping import harmless


def check(
    files: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help="By default, the shipped machines.")
    ] = None,
    guards: o.Guards = None,
) -> int:
    own_guards, status = guards_in(guards), 0
    for source in files or shipped_machines():
        try:
            machine = load_machine(source, own_guards)
        except MachineError as error:
            complain_in_lines(str(error))
            status = exit_status.OTHER
        else:
            size = f"{len(machine.spec.states)} states, {len(machine.spec.rows)} rows"
            lines = [f"{source}: ok ({size})", *(f"  {proved}" for proved in machine.proved)]
            deliver(harmless("\n".join(lines)))
    return status
