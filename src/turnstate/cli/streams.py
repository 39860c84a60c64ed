"""Write to stdout and stderr. Text from models, tools and servers stays text on a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from turnstate.errors import TurnstateError
from turnstate.support.escaping import harmless


class OutputLost(TurnstateError):
    """Stdout does not take what is written to it."""


def one_line(text: str, limit: int | None = None) -> str:
    line = harmless(" ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def print_err(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def print_err_lines(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def print_out(text: str) -> None:
    """Print the exact text as UTF-8, except that a terminal is shown control characters."""
    text = harmless(text) if sys.stdout.isatty() else text
    with writing_to_stdout() as stdout:
        stdout.write(text.encode(errors="replace") + b"\n")


def drop_typed_keys() -> None:
    """Forget what was typed at the terminal so far, which is no answer to a question to come."""
    if not sys.stdin.isatty():
        return
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


@contextmanager
def writing_to_stdout() -> Iterator[BinaryIO]:
    try:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # Its reader has seen enough, which needs no message.
    except OSError as error:
        raise discard_stdout(error) from None


def discard_stdout(error: OSError) -> OutputLost:
    # Python would try again at exit, and print a second error.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return OutputLost(f"Cannot write to stdout: {error.strerror}.")
