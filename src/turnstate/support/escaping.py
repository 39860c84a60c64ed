"""Keep text from doing more than text should: on a screen, or in an HTTP header."""

import re
from collections.abc import Mapping

from turnstate.errors import UsageError

# Control characters start escape sequences, and the bidirectional ones reorder what is shown.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2029-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(value, str) and re.fullmatch(r"(?a)[\w-]+: [ -~]*", f"{name}: {value}")):
            raise UsageError(f"The header {name!r} holds a character that HTTP cannot carry.")
    return {name: value.strip() for name, value in headers.items()}
