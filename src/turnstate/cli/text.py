"""Text from models, tools and servers stays text on a terminal."""

import sys

from turnstate.plain import harmless


def one_line(text: str, limit: int | None = None) -> str:
    line = harmless(" ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def complain(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def deliver(text: str) -> None:
    """A pipe gets the exact text, as UTF-8. A terminal gets it with control characters shown."""
    text = harmless(text) if sys.stdout.isatty() else text
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def complain_in_lines(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)
