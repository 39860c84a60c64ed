"""With `--every-row`, the test run fails unless each shipped row was taken in some test.

A row with several sources or triggers counts once for each pair. A veto counts once.
"""

import pytest

from turnstate.machine.firing import Machine
from turnstate.machine.load import shipped_machines
from turnstate.run.machines import load_machine

_taken = set()


def _name(row):
    return f"{row.place}: " + (row.label if row.is_veto else f"{row.source} --{row.label}-->")


def pytest_addoption(parser):
    parser.addoption("--every-row", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure(config):
    fire = Machine.fire

    def noting(*arguments):
        _taken.add(_name(row := fire(*arguments)))
        return row

    if config.getoption("every_row"):
        Machine.fire = noting


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _taken.update(getattr(node, "workeroutput", {}).get("rows", ()))


def _untaken():
    rows = (row for name in shipped_machines() for row in load_machine(name).spec.rows)
    return sorted({_name(row) for row in rows} - _taken)


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["rows"] = sorted(_taken)
    elif config.getoption("every_row") and _untaken():
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("every_row"):
        terminalreporter.section(f"{len(_untaken())} shipped rows were taken by no test")
        for name in _untaken():
            terminalreporter.line(name)
