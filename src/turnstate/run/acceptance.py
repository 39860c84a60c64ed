"""What an answer must satisfy before the run may call itself `completed`."""

import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from turnstate.run.records import Receipt


@dataclass(frozen=True)
class Answer:
    """What a `done_when` check is given."""

    output: Any
    text: str
    receipts: list[Receipt]
    deps: Any


Check = Callable[[Answer], object | Awaitable[object]]
"""Passes with a true value. A string fails, and is what the model is told."""


@dataclass(frozen=True)
class ReceiptCheck:
    tool: str
    where: Callable[[Receipt], object] | None
    function: object = None
    on_server: bool = False

    def __call__(self, answer: Answer) -> bool | str:
        found = [x for x in answer.receipts if (x.name, x.on_server) == (self.tool, self.on_server)]
        if any(self.where is None or _holds(self.where, receipt) for receipt in found):
            return True
        if found:
            return f"The task is not done: no call to {self.tool} so far is the one that it needs."
        return f"The task is not done: there has been no successful call to {self.tool}."


def _holds(where: Callable[[Receipt], object], receipt: Receipt) -> bool:
    verdict = where(receipt)
    if isinstance(verdict, Awaitable):
        raise TypeError("receipt(where=...) takes a plain function, not an async one")
    return bool(verdict)


def receipt(tool: object, where: Callable[[Receipt], object] | None = None) -> ReceiptCheck:
    """A `done_when` check: a call to `tool` succeeded in this task, and `where` holds for it."""
    if isinstance(tool, str):
        return ReceiptCheck(tool, where)
    return ReceiptCheck(getattr(tool, "__name__", None) or getattr(tool, "name", ""), where, tool)


def complaint(check: Check, verdict: object) -> str | None:
    """What to tell the model about a check's verdict, or None if it passed."""
    if isinstance(verdict, str) and verdict:
        return verdict
    if verdict:
        return None
    name = getattr(check, "__name__", None)
    about = (check.__doc__ or name).strip() if name and name != "<lambda>" else None
    return f"The answer failed this check: {about}" if about else "The answer failed a check."


# The forms in which chat templates spell a call. NAME stands for any declared tool.
_CALL_SPELLINGS = (
    r"""["'](?:name|tool|tool_name|function)["']\s*:\s*["'](?:functions\.)?(NAME)["']\s*,\s*"""
    r"""["'](?:arguments|parameters|args|input)["']""",
    r"""["'](?:arguments|parameters)["']\s*:\s*\{[^\n]{0,2000}?\}\s*,\s*["']name["']\s*:\s*"""
    r"""["'](NAME)["']""",
    r"(?:<\|?(?:tool_call|function_call|python_tag|tool▁)[^>]{0,40}>|\[TOOL_CALLS\]|```tool_code)"
    r"[\s\S]{0,200}?(?<![\w-])(NAME)(?![\w-])",
    r"""<(?:\w+:)?(?:function|invoke)(?:=|\s+name=)["']?(NAME)["'>]""",
    r"to=functions\.(NAME)\b",
    r"\A\s*(?:```\w*\s*)?\[?(NAME)\([\s\S]*\)\]?\s*(?:```\s*)?\Z",
    r"""\A\s*\[?\{\s*"name"\s*:\s*"(NAME)"\s*\}\]?\s*\Z""",
)


def call_written_as_text(text: str, tool_names: Collection[str]) -> str | None:
    """The tool that this text tries to call. Prose that merely names a tool is not a call."""
    if mentioned := "|".join(re.escape(name) for name in tool_names if name in text):
        for spelling in _CALL_SPELLINGS:
            if found := re.search(spelling.replace("NAME", mentioned), text):
                return found[1]
    return None
