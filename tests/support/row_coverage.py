"""With `--every-row`, the test run fails unless each shipped row was taken in some test.

A row with several sources or triggers counts once for each pair. A veto counts once.
"""

import pytest

from devtools.machine_rows import row_name, shipped_rows
from turnstate.machine.firing import Machine

_taken = set()


def pytest_addoption(parser):
    parser.addoption("--every-row", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure(config):
    fire = Machine.fire

    def noting(*arguments):
        _taken.add(row_name(row := fire(*arguments)))
        return row

    if config.getoption("every_row"):
        Machine.fire = noting


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _taken.update(getattr(node, "workeroutput", {}).get("rows", ()))


def _untaken():
    return sorted(shipped_rows() - _taken)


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
