"""`turnstate chat`."""

import itertools
import shlex
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import typer

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.decisions import Decisions
from turnstate.cli.ending import next_commands, output_text, print_tracebacks
from turnstate.cli.inputs import given_in, labels_in, read_lines
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner
from turnstate.cli.streams import complain, complain_in_lines, deliver
from turnstate.cli.transcripts import transcript_lines
from turnstate.conversation.names import checked_conversation_id, checked_labels
from turnstate.errors import ConversationBlocked, RunBusy, UsageError
from turnstate.outcome.outcome import Outcome

_RECALLED_MESSAGES = 20
_POLL_SECONDS = 0.2
_KEYS = "Ctrl-C stops a turn, and Ctrl-D or /quit ends the chat."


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
    task: o.Task = None,
    text_calls: o.TextCalls = False,
    fallback: o.Fallback = None,
    given: o.Given = None,
    store: o.Store = None,
) -> int:
    """Ctrl-C stops a turn, and Ctrl-D ends the chat. From a pipe, each line is a message."""
    launch = Launch.of(
        *(model, base_url, api_key_env, tools, mcp, instructions),
        *(agent, deps, task, text_calls, fallback),
    )
    name = f"chat-{uuid.uuid4().hex[:8]}" if conversation is None else conversation
    options = {"labels": checked_labels(labels_in(labels)), "given": given_in(given)}
    with closing(Runner(launch, store, conversation=conversation)) as runner:
        talk = _Chat(runner, checked_conversation_id(name), options)
        status = talk.at_terminal() if sys.stdin.isatty() else talk.from_pipe()
    if runner.agent.runs.find_sync(conversation=name, limit=1):
        complain(f"To come back: turnstate chat --conversation {shlex.quote(name)}{runner.where}")
    return status


class _Chat:
    def __init__(self, runner: Runner, name: str, options: Mapping[str, Any]) -> None:
        self._runner, self._name, self._options = runner, name, options
        self._left_waiting: list[str] = []

    def from_pipe(self) -> int:
        """It stops at a message that gets no reply, since the next one may count on that."""
        for text in read_lines():
            if (outcome := self._send(text)).reply is None:
                return exit_status.BY_STATE.get(outcome.state, exit_status.OTHER)
        return 0

    def at_terminal(self) -> int:
        complain(f"Conversation {self._name}. {_KEYS}")
        with suppress(UsageError, ConversationBlocked):
            self._recall()
            self._catch_up()
        for text in _typed_lines():
            try:
                if self._catch_up():
                    self._send(text)
                else:
                    complain("Not sent; the up arrow brings it back. An earlier one comes first.")
            except (RunBusy, UsageError) as error:
                complain(f"Not sent; the up arrow brings it back. {error}")
            except typer.Exit:
                complain("Stopped.")
        return 0

    def _recall(self) -> None:
        messages = self._runner.agent.conversations.get_sync(self._name).messages
        shown = [message for message in messages if not message.is_internal]
        if left_out := len(shown[:-_RECALLED_MESSAGES]):
            complain(f"({left_out} earlier messages are left out.)")
        complain_in_lines("\n".join(transcript_lines(shown[-_RECALLED_MESSAGES:])))

    def _catch_up(self) -> bool:
        """See earlier runs through, so their questions and answers show. False if one waits."""
        for run_id in dict.fromkeys([*self._left_waiting, *self._unended()]):
            if (outcome := self._seen_through(run_id)) is None:
                return False
            self._tell(outcome)
            if outcome.waiting:
                return False
        return True

    def _seen_through(self, run_id: str) -> Outcome[Any] | None:
        """None after Ctrl-C."""
        for tries in itertools.count():
            try:
                return self._runner.resume(run_id, Decisions())
            except ConversationBlocked:
                raise
            except RunBusy:
                if not tries:
                    complain("Waiting for an earlier message.")
            try:
                time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:
                break
        return None

    def _unended(self) -> list[str]:
        agent = self._runner.agent
        found = agent.runs.find_sync(conversation=self._name, limit=None)
        if not (unended := {run.run_id for run in found if run.kind != "final"}):
            return []
        line = agent.conversations.get_sync(self._name).runs
        return [run.run_id for run in line if run.run_id in unended]

    def _send(self, text: str) -> Outcome[Any]:
        outcome = self._runner.start(text, None, conversation=self._name, **self._options)
        self._tell(outcome)
        return outcome

    def _tell(self, outcome: Outcome[Any]) -> None:
        print_tracebacks(outcome)
        self._left_waiting = [outcome.run_id] * bool(outcome.waiting)
        if outcome.reply is not None:
            deliver(output_text(outcome))
        if outcome.state == "awaiting_user":
            complain("(The task is not done yet.)")
        elif outcome.state == "awaiting_approval":
            complain("The call waits. You are asked again before your next message. Or elsewhere:")
        elif not outcome.ok:
            complain(f"{outcome.state}: {outcome.explanation}")
        for line in next_commands(outcome, self._runner.where):
            complain_in_lines(line)


def _typed_lines() -> Iterator[str]:
    # Importing it gives `input` line editing and a history. Windows has those without it.
    with suppress(ImportError):
        import readline

        # So that several lines that are pasted are one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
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
        if text == "/help":
            complain(_KEYS)
        elif text:
            yield text
