"""Run the `turnstate` command."""

import os
import pty
import select
import signal
import sys
from pathlib import Path

from typer.testing import CliRunner

from turnstate.cli import app

COMMAND = str(Path(sys.executable).with_name("turnstate"))


def invoke(*arguments, **options):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False, **options)


def options_for(model):
    return ["--model", model.name, "--base-url", model.base_url]


def run(model, script, *arguments, **options):
    model.play(script)
    return invoke("run", *options_for(model), *arguments, **options)


class Terminal:
    def __init__(self, *arguments):
        self.screen = b""
        self.process, self._ours = pty.fork()
        if not self.process:
            # A suite that was started in the background ignores SIGINT, and children inherit that.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
            os.execve(COMMAND, [COMMAND, *arguments], environment)

    def expect(self, text, then=""):
        while text.encode() not in self.screen:
            assert select.select([self._ours], [], [], 60)[0], self.screen
            self.screen += os.read(self._ours, 4096)
        passed, _, self.screen = self.screen.partition(text.encode())
        self.type(then)
        return passed.decode()

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def leave(self):
        self.expect("> ", "\x04")
        self.expect("To come back: turnstate chat --conversation c")
        return self.wait()

    def wait(self):
        status = os.waitpid(self.process, 0)[1]
        os.close(self._ours)
        return os.waitstatus_to_exitcode(status)
