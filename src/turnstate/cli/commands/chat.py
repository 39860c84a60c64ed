"""`turnstate chat`."""

import itertools
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import typer

from turnstate.choices import Decisions
from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.display import (
    next_commands,
    print_reply,
    print_tracebacks,
    sender_options,
    transcript_lines,
)
from turnstate.cli.inputs import given_in, labels_in, read_lines
from turnstate.cli.launch import LaunchOptions, takes_launch_options
from turnstate.cli.runner import Runner
from turnstate.cli.streams import drop_typed_keys, print_err, print_err_lines
from turnstate.conversation.names import checked_conversation_id, checked_labels
from turnstate.errors import ConversationBlocked, RunBusy, UsageError
from turnstate.journal.records import ToldUser
from turnstate.outcome.outcome import Outcome, explanation_of, run_of
from turnstate.support.advice import message_of

_RECALLED_MESSAGES = 20
_POLL_SECONDS = 0.2
_KEYS = "Ctrl-C stops a turn, and Ctrl-D or /quit ends the chat."


@takes_launch_options
def chat(
    conversation: o.Conversation = None,
    labels: o.Labels = None,
    *,
    launch: LaunchOptions,
    given: o.Given = None,
    by: o.By = None,
    store: o.Store = None,
) -> int:
    """Ctrl-C stops a turn, and Ctrl-D ends the chat. From a pipe, each line is a message."""
    name = f"chat-{uuid.uuid4().hex[:8]}" if conversation is None else conversation
    options: dict[str, Any] = {
        "labels": checked_labels(labels_in(labels)),
        "given": given_in(given),
    }
    with closing(Runner(launch, store, conversation=conversation)) as runner:
        talk = _Chat(runner, checked_conversation_id(name), options | {"by": by})
        status = talk.at_terminal() if sys.stdin.isatty() else talk.from_pipe()
    if runner.agent.runs.find_sync(conversation=name, limit=1):
        print_err(f"To come back: turnstate chat {sender_options(name, **options)}{runner.where}")
    return status


class _Chat:
    def __init__(self, runner: Runner, name: str, options: Mapping[str, Any]) -> None:
        self._runner, self._name, self._options = runner, name, options
        self._left_waiting: list[str] = []
        self._question: ToldUser | None = None
        """The open question that the user has been shown."""

    def from_pipe(self) -> int:
        """Send each line, and stop at one that gets no reply, since the next may count on it."""
        for text in read_lines():
            if (outcome := self._send(text)).reply is None:
                return exit_status.BY_STATE.get(outcome.state, exit_status.OTHER)
        return exit_status.BY_STATE["awaiting_confirmation"] if self._question else 0

    def at_terminal(self) -> int:
        print_err(f"Conversation {self._name}. {_KEYS}")
        with suppress(UsageError, ConversationBlocked):
            self._print_history()
            self._catch_up()
        for text in _typed_lines():
            try:
                if self._catch_up():
                    self._send(text)
                else:
                    print_err("Not sent; the up arrow brings it back. An earlier one comes first.")
            except (RunBusy, UsageError) as error:
                print_err(f"Not sent; the up arrow brings it back. {message_of(error, 'shell')}")
            except typer.Exit:
                print_err("Stopped.")
        return 0

    def _print_history(self) -> None:
        messages = self._runner.agent.conversations.get_sync(self._name).messages
        shown = [message for message in messages if not message.is_internal]
        if left_out := len(shown[:-_RECALLED_MESSAGES]):
            print_err(f"({left_out} earlier messages are left out.)")
        print_err_lines("\n".join(transcript_lines(shown[-_RECALLED_MESSAGES:])))

    def _catch_up(self) -> bool:
        """Finish earlier runs, and show their questions and answers.

        Return False if one waits for anything but the answer to a question that was shown before.
        """
        for run_id in dict.fromkeys([*self._left_waiting, *self._unended_runs()]):
            if (outcome := self._resume_when_free(run_id)) is None:
                return False
            if self._question and run_of(outcome).question == self._question:
                return True
            self._print_outcome(outcome)
            if outcome.waiting:
                return False
        return True

    def _resume_when_free(self, run_id: str) -> Outcome[Any] | None:
        """Resume a run once no other process has it. Return None after Ctrl-C."""
        for tries in itertools.count():
            try:
                return self._runner.resume(run_id, Decisions())
            except ConversationBlocked:
                raise
            except RunBusy:
                if not tries:
                    print_err("Waiting for an earlier message.")
            try:
                time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:
                break
        return None

    def _unended_runs(self) -> list[str]:
        agent = self._runner.agent
        found = agent.runs.find_sync(conversation=self._name, limit=None)
        if not (unended := {run.run_id for run in found if run.kind != "final"}):
            return []
        line = agent.conversations.get_sync(self._name).runs
        return [run.run_id for run in line if run.run_id in unended]

    def _send(self, text: str) -> Outcome[Any]:
        outcome = self._runner.start(text, None, conversation=self._name, **self._options)
        self._print_outcome(outcome)
        return outcome

    def _print_outcome(self, outcome: Outcome[Any]) -> None:
        print_tracebacks(outcome)
        self._left_waiting = [outcome.run_id] if outcome.waiting else []
        self._question = run_of(outcome).question
        if self._question:
            drop_typed_keys()
        if outcome.reply is not None:
            print_reply(outcome)
        if self._question:
            return
        if outcome.state == "awaiting_user":
            print_err("(The task is not done yet.)")
        elif any(call.needs for call in outcome.waiting):
            print_err("The call waits for someone in another role, who can decide so:")
        elif outcome.state == "awaiting_approval":
            print_err("The call waits. You are asked again before your next message. Or elsewhere:")
        elif not outcome.ok:
            print_err(f"{outcome.state}: {explanation_of(outcome, 'shell')}")
        for line in next_commands(outcome, self._runner.where):
            print_err_lines(line)


def _typed_lines() -> Iterator[str]:
    # Importing it gives `input` line editing and a history. Windows has those without it.
    with suppress(ImportError):
        import readline

        # So that several lines that are pasted are one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
    while True:
        try:
            print_err("")
            text = input("> " if sys.stdout.isatty() else "").strip()
        except KeyboardInterrupt:
            print_err_lines("\n(Ctrl-D ends the chat.)")
            continue
        except EOFError:
            print_err("")
            return
        if text in ("/quit", "/exit"):
            return
        if text == "/help":
            print_err(_KEYS)
        elif text:
            yield text
