"""`turnstate chat`."""

import shlex
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import typer

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.decisions import Decisions
from turnstate.cli.ending import next_commands, output_text, print_tracebacks
from turnstate.cli.inputs import labels_in, read_lines
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner
from turnstate.cli.streams import complain, complain_in_lines, deliver
from turnstate.cli.transcripts import transcript_lines
from turnstate.conversation.names import checked_conversation_id, checked_labels
from turnstate.errors import LineBlocked, RunBusy, UsageError
from turnstate.outcome.outcome import Outcome

_RECALLED_MESSAGES = 20
_POLL_SECONDS = 0.2


def chat(
    conversation: o.Conversation = None,
    labels: o.Labels = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    instructions: o.Instructions = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    store: o.Store = None,
) -> int:
    """Ctrl-C stops a turn, and Ctrl-D ends the chat. From a pipe, each line is a message."""
    launch = Launch.of(model, base_url, api_key_env, tools, mcp, instructions, agent, deps)
    name = f"chat-{uuid.uuid4().hex[:8]}" if conversation is None else conversation
    given = checked_conversation_id(name), checked_labels(labels_in(labels))
    with closing(Runner(launch, store, conversation=conversation)) as runner:
        talk = _Chat(runner, *given)
        status = talk.at_terminal() if sys.stdin.isatty() else talk.from_pipe()
    if runner.agent.runs.find_sync(conversation=name, limit=1):
        complain(f"To come back: turnstate chat --conversation {shlex.quote(name)}{runner.where}")
    return status


class _Chat:
    def __init__(self, runner: Runner, name: str, labels: dict[str, str]) -> None:
        self._runner, self._name, self._labels = runner, name, labels

    def from_pipe(self) -> int:
        """It stops at a message that gets no reply, since the next one may count on that."""
        for text in read_lines():
            if (outcome := self._send(text)).reply is None:
                return exit_status.BY_STATE.get(outcome.state, exit_status.OTHER)
        return 0

    def at_terminal(self) -> int:
        complain(f"Conversation {self._name}. Ctrl-C stops a turn, and Ctrl-D ends the chat.")
        with suppress(UsageError, KeyboardInterrupt, LineBlocked):
            self._recall()
            self._catch_up()
        for text in _typed_lines():
            try:
                self._catch_up()
                self._send(text)
            except (RunBusy, UsageError) as error:
                complain(f"Not sent; the up arrow brings it back. {error}")
            except (KeyboardInterrupt, typer.Exit):
                complain("Stopped.")
        return 0

    def _recall(self) -> None:
        messages = self._runner.agent.conversations.get_sync(self._name).messages
        shown = [message for message in messages if not message.is_internal]
        if left_out := len(shown[:-_RECALLED_MESSAGES]):
            complain(f"({left_out} earlier messages are left out.)")
        complain_in_lines("\n".join(transcript_lines(shown[-_RECALLED_MESSAGES:])))

    def _catch_up(self) -> None:
        """See the runs that have not ended through, so that their questions and answers show."""
        has_told = False
        for run_id in self._unended():
            while True:
                try:
                    outcome = self._runner.resume(run_id, Decisions())
                    break
                except LineBlocked:
                    raise
                except RunBusy:
                    if not has_told:
                        complain("Waiting for an earlier message.")
                    has_told = True
                    time.sleep(_POLL_SECONDS)
            self._tell(outcome)
            if outcome.waiting:
                raise LineBlocked("The call above has to be dealt with first.")

    def _unended(self) -> list[str]:
        agent = self._runner.agent
        found = agent.runs.find_sync(conversation=self._name, limit=None)
        if not (unended := {run.run_id for run in found if run.kind != "final"}):
            return []
        line = agent.conversations.get_sync(self._name).runs
        return [run.run_id for run in line if run.run_id in unended]

    def _send(self, text: str) -> Outcome[Any]:
        outcome = self._runner.start(text, None, conversation=self._name, labels=self._labels)
        self._tell(outcome)
        return outcome

    def _tell(self, outcome: Outcome[Any]) -> None:
        print_tracebacks(outcome)
        if outcome.reply is not None:
            deliver(output_text(outcome))
        if outcome.state == "awaiting_user":
            complain("(The task is not done yet.)")
        elif not outcome.ok:
            complain(f"{outcome.state}: {outcome.explanation}")
        for line in next_commands(outcome, self._runner.where):
            complain_in_lines(line)


def _typed_lines() -> Iterator[str]:
    # Importing it gives `input` line editing and a history. Windows has those without it.
    with suppress(ImportError):
        import readline  # noqa: F401
    while True:
        try:
            complain("")
            text = input("> " if sys.stdout.isatty() else "").strip()
        except KeyboardInterrupt:
            complain_in_lines("\n(Ctrl-D ends the chat.)")
            continue
        except EOFError:
            complain("")
            return
        if text in ("/quit", "/exit"):
            return
        if text:
            yield text
