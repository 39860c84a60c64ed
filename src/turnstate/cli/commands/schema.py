"""`turnstate schema`."""

from turnstate.cli.streams import print_out
from turnstate.machine.load import SCHEMA


def schema() -> int:
    print_out(SCHEMA.read_text(encoding="utf-8").rstrip())
    return 0
