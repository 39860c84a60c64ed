"""`turnstate run`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o
from turnstate.cli.ending import report_ending
from turnstate.cli.inputs import given_in, labels_in, read_prompt
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner
from turnstate.journal.records import IfBusy


def run(
    prompt: Annotated[
        str | None, Argument(help="The task. Leave it out, or write -, to read stdin.")
    ] = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    instructions: o.Instructions = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    task: o.Task = None,
    text_calls: o.TextCalls = False,
    fallback: o.Fallback = None,
    given: o.Given = None,
    store: o.Store = None,
    run_id: Annotated[str | None, Option(help="A name for this run.", metavar="ID")] = None,
    after: Annotated[str | None, Option(help="Go on from this run.", metavar="RUN")] = None,
    conversation: o.Conversation = None,
    labels: o.Labels = None,
    if_busy: Annotated[
        IfBusy, Option(help="What to do while an earlier message is being dealt with.")
    ] = "wait",
    as_json: o.AsJson = False,
) -> int:
    launch = Launch.of(
        *(model, base_url, api_key_env, tools, mcp, instructions),
        *(agent, deps, task, text_calls, fallback),
    )
    with closing(Runner(launch, store, earlier_run=after, conversation=conversation)) as runner:
        outcome = runner.start(
            read_prompt(prompt, is_needed=after is None),
            run_id,
            after=after,
            conversation=conversation,
            labels=labels_in(labels),
            if_busy=if_busy,
            given=given_in(given),
        )
    return report_ending(outcome, as_json=as_json, where=runner.where)
