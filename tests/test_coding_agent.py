"""The coding agent of the examples, on a real folder."""

import sys

import pytest

from examples.coding_agent import coding_agent
from tests.support.shop import states
from tests.support.windows import within
from turnstate import Model
from turnstate.testing import call, say


def agent_on(model):
    return coding_agent(Model(model.name, base_url=model.base_url))


async def test_it_mends_a_project_that_is_larger_than_its_window(chat, tmp_path):
    for number in range(12):
        (tmp_path / f"m{number}.py").write_text("# filler\n" * 400 + f"VALUE = {number}\n")
    check = call(
        "run_command",
        folder=str(tmp_path),
        command=f'{sys.executable} -B -c "import m7; assert m7.VALUE == 70"',
    )
    reads = (call("read_file", path=f"{tmp_path}/m{number}.py") for number in range(12))
    edit = call("edit_file", path=f"{tmp_path}/m7.py", old="VALUE = 7", new="VALUE = 70")
    steps = iter(
        [call("list_files", folder=str(tmp_path)), check, *reads, edit, check, say("Mended.")]
    )
    chat.play(within(15_000, lambda _: next(steps)))
    agent, asked = agent_on(chat), []
    outcome = await agent.run("Mend it.", deps=tmp_path)
    while outcome.waiting:
        asked += (made.name for made in outcome.waiting)
        outcome = await agent.resume(outcome.run_id, approve=[outcome.waiting[0].id], deps=tmp_path)
    assert (outcome.output, asked) == ("Mended.", ["run_command", "edit_file", "run_command"])
    assert [x.result["status"] for x in outcome.receipts if x.name == "run_command"] == [1, 0]
    assert "compacting" in states(outcome)


@pytest.mark.parametrize(
    "path", ["{}/project/../key", "{}/project/link", "{}/project/.env", "{}/key"]
)
async def test_it_reads_nothing_outside_its_folder(chat, tmp_path, path):
    (project := tmp_path / "project").mkdir()
    for file in (tmp_path / "key", project / ".env"):
        file.write_text("hunter2")
    (project / "link").symlink_to(tmp_path / "key")
    chat.play([call("read_file", path=path.format(tmp_path)), say("No.")])
    outcome = await agent_on(chat).run("Read.", deps=project)
    assert (outcome.calls[0].state, "hunter2" in str(outcome.history)) == ("failed", False)


async def test_an_approval_from_another_folder_changes_nothing(chat, tmp_path):
    for name in ("project", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.py").write_text("old")
    chat.play(
        [call("edit_file", path=f"{tmp_path}/project/a.py", old="old", new="new"), say("No.")]
    )
    waiting = await (agent := agent_on(chat)).run("Edit.", deps=tmp_path / "project")
    await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id], deps=tmp_path / "other")
    assert [file.read_text() for file in tmp_path.glob("*/a.py")] == ["old", "old"]
