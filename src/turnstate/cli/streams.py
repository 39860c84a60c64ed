"""Text from models, tools and servers stays text on a terminal."""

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


def complain(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def deliver(text: str) -> None:
    """A pipe gets the exact text, as UTF-8. A terminal gets it with control characters shown."""
    text = harmless(text) if sys.stdout.isatty() else text
    with writing_to_stdout() as stdout:
        stdout.write(text.encode(errors="replace") + b"\n")


@contextmanager
def writing_to_stdout() -> Iterator[BinaryIO]:
    try:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # Its reader has seen enough, which needs no message.
    except OSError as error:
        raise lose_output(error) from None


def lose_output(error: OSError) -> OutputLost:
    # Python would try again at exit, and print a second error.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return OutputLost(f"Cannot write to stdout: {error.strerror}.")


def complain_in_lines(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)
