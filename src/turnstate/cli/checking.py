"""`turnstate check`."""

from pathlib import Path

from turnstate.cli import exit_status
from turnstate.cli.loading import guards_in
from turnstate.cli.text import complain_in_lines, deliver
from turnstate.errors import MachineError
from turnstate.machine.load import shipped_machines
from turnstate.plain import harmless
from turnstate.run.machines import load_machine


def check_files(files: list[str], guards_file: Path | None) -> int:
    guards, status = guards_in(guards_file), 0
    for source in files or shipped_machines():
        try:
            machine = load_machine(source, guards)
        except MachineError as error:
            complain_in_lines(str(error))
            status = exit_status.OTHER
        else:
            size = f"{len(machine.spec.states)} states, {len(machine.spec.rows)} rows"
            lines = [f"{source}: ok ({size})", *(f"  {proved}" for proved in machine.proved)]
            deliver(harmless("\n".join(lines)))
    return status
