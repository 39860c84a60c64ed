"""Text from models, tools and servers stays text on a terminal."""

import re
import sys

# Control characters start escape sequences, and the bidirectional ones reorder what is shown.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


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
