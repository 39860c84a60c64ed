"""Today's workflow on the histories of earlier releases. It takes no server."""

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from tests.support.paths import ROOT
from turnstate.temporal.workflow import RunWorkflow

HISTORIES = ROOT / "tests" / "fixtures" / "temporal"


@pytest.mark.parametrize("release", ["4d7be0e", "47a3bba"])
@pytest.mark.parametrize("name", ["waiting", "timed", "approved_once", "expired_once", "not_begun"])
async def test_an_open_workflow_replays(release, name):
    text = (HISTORIES / release / f"{name}.json").read_text()
    history = WorkflowHistory.from_json(f"turnstate/{release}-{name}", text)
    replayer = Replayer(workflows=[RunWorkflow], workflow_runner=UnsandboxedWorkflowRunner())
    result = await replayer.replay_workflow(history, raise_on_replay_failure=False)
    assert result.replay_failure is None
