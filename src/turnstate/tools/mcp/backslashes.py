"""Find the Windows paths whose single backslashes a parser would take for escapes."""

import re
from collections.abc import Iterator

REMEDY = "A single backslash begins an escape. In a path, write / or two backslashes."

_COMMENT_OR_STRING = re.compile(
    r"""//[^\n]*|/\*.*?\*/|("(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)""", re.DOTALL
)
_DOUBLED = "\0"
# Either JSON does not have the escape, or nobody means it, as with the backspace in `\bin`.
_NO_ESCAPE = re.compile(r"""\\(?!["'/nrt\r\n]|u[0-9a-fA-F]{4})""")
_AFTER_A_DRIVE = re.compile(r"(?<![\w\\])[A-Za-z]:\\(?!/)")
_FOLDER_OR_ESCAPE = re.compile(r"[^\s\\]\\[nrt]\w")
_START_OF_A_PATH = re.compile(
    rf"(?:\$\{{[^}}]*\}}|%\w+%|(?<!\w)[.~])\\[nrt]\w|\w{_DOUBLED}\w|^.{_DOUBLED}"
)


def is_misread(literal: str) -> bool:
    """Whether a quoted string, as it is written, seems to hold a path with single backslashes."""
    text = literal.replace("\\\\", _DOUBLED)
    if _NO_ESCAPE.search(text) or _AFTER_A_DRIVE.search(text):
        return True
    if not _FOLDER_OR_ESCAPE.search(text):
        return False
    # Lines of prose and PEM keys have spaces, and none of the signs of a path.
    return " " not in text or bool(
        _START_OF_A_PATH.search(text) or re.search(rf":{_DOUBLED}", text)
    )


def misread_strings(text: str) -> Iterator[tuple[str, int]]:
    """Those of a JSON text with comments, as they are written, each with its line."""
    for found in _COMMENT_OR_STRING.finditer(text):
        if found[1] and is_misread(found[1]):
            yield found[1], text.count("\n", 0, found.start()) + 1
