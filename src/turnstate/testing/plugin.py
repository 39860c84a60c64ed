"""The `scripted_model` fixture, and the tests in task files."""

import inspect
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from turnstate.errors import TurnstateError
from turnstate.testing import PROTOCOLS, ScriptedModel


@pytest.fixture(params=PROTOCOLS)
def scripted_model(request: pytest.FixtureRequest) -> Iterator[ScriptedModel]:
    """Give a model on each protocol in turn. The test fails if it is sent an invalid history."""
    with ScriptedModel(request.param) as model:
        yield model
    assert not model.rejections


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "turnstate_policies",
        "Task files whose tests are run. Each line is one policy: its files, and any Python file "
        "with their guards.",
        type="linelist",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    for name in " ".join(config.getini("turnstate_policies")).split():
        if not (config.rootpath / name).is_file():
            raise pytest.UsageError(f"turnstate_policies names {name}, which is no file.")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Collect a task file that the configuration lists, or that the command line names."""
    if file_path.suffix not in (".yaml", ".yml"):
        return None
    config = parent.config
    for line in config.getini("turnstate_policies"):
        if file_path in (files := [config.rootpath / name for name in line.split()]):
            return TaskFile.from_parent(parent, path=file_path, files=files)
    if parent.session.isinitpath(file_path) and b"steps" in file_path.read_bytes():
        return TaskFile.from_parent(parent, path=file_path, files=[file_path])
    return None


class TaskFile(pytest.File):
    def __init__(self, *, files: list[Path], **options: Any) -> None:
        super().__init__(**options)
        self._files = files

    def collect(self) -> Iterator[pytest.Item]:
        # Few projects have such files, and every one that has turnstate loads this plugin.
        from turnstate.checking.file_tests import FileTests
        from turnstate.checking.tools import tools_in_files
        from turnstate.run.machines import policy_for
        from turnstate.task.policy import Governor

        guards: dict[str, Any] = {}
        for path in (path for path in self._files if path.suffix == ".py"):
            guards |= {x: y for x, y in runpy.run_path(str(path)).items() if _is_guard(y)}
        try:
            policy = policy_for([path for path in self._files if path.suffix != ".py"], guards)
        except TurnstateError as error:
            hint = "Files that need one another go on one line of the setting turnstate_policies."
            raise self.CollectError(f"{error}\n{hint}") from None
        tests = FileTests(Governor(policy), tools_in_files(policy))
        for test in (
            test for test in tests.all if test.place and test.place.file == str(self.path)
        ):
            run = partial(lambda each: tests.run(each).failure, test)
            yield FileTestItem.from_parent(self, name=test.says, run=run)


def _is_guard(value: object) -> bool:
    return inspect.isfunction(value) and not inspect.iscoroutinefunction(value)


class FileTestItem(pytest.Item):
    def __init__(self, *, run: Callable[[], str | None], **options: Any) -> None:
        super().__init__(**options)
        self._run = run

    def runtest(self) -> None:
        if failure := self._run():
            pytest.fail(failure, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
