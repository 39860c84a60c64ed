"""`turnstate schema`."""

from turnstate.cli.streams import deliver
from turnstate.machine.load import SCHEMA


def schema() -> int:
    deliver(SCHEMA.read_text(encoding="utf-8").rstrip())
    return 0
