"""Text that looks like an answer and is none: a model's reasoning, or a call that it wrote out.

A server's parser should take both out of the text. One that does not know the model leaves them in.
Where a response holds nothing but such calls, they can be taken from its text.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from turnstate.protocols.base import Protocol
from turnstate.protocols.reply import Reply, WireCall, function_call
from turnstate.protocols.values import JSON, Unreadable, parse_exactly

WRITTEN_CALL = "It spells out a call to"

_BAR = "[|\uff5c]"
_THINK = r"(?:\w+:)?(?:think|thinking|thought|reasoning|reflection|scratchpad)"
# How reasoning opens, and how it closes.
_REASONING = [
    (re.compile(opens, re.IGNORECASE), re.compile(closes, re.IGNORECASE))
    for opens, closes in (
        (f"<{_THINK}>", f"</{_THINK}>"),
        (r"\[THINK\]", r"\[/THINK\]"),
        ("◁think▷", "◁/think▷"),
        (r"<\|(?:START_THINKING|begin_of_thought)\|>", r"<\|(?:END_THINKING|end_of_thought)\|>"),
        (r"(?:<\|start\|>assistant)?<\|channel\|>analysis", r"<\|end\|>|(?=<\|channel\|>final)"),
        (r"<\|channel>thought", r"<channel\|>"),
    )
]
# Some templates put the opening tag into the prompt.
_ENDS_WITH_REASONING = re.compile(r"(?<!`)</think>\s*\Z")
_EMPTY_FINAL_CHANNEL = re.compile(
    r"(?:<\|start\|>assistant)?<\|channel\|>final(?:<\|(?:message|return|end)\|>|\s)*"
)
_SPACE = re.compile(r"\s*")

# What opens a call in the chat templates of the model families.
_OPENER = (
    rf"<{_BAR}?(?:\w+[:_]|DSML{_BAR})?(?:tool|function)[_▁ -]?(?:call|use)[^<>]{{0,40}}>"
    rf"|<{_BAR}(?:python_tag|python_start|START_ACTION|action_start|tools_prefix){_BAR}>"
    rf"|<(?:\w+:|{_BAR}DSML{_BAR})?(?:function|invoke)(?:=|\s+name=)"
    r"|\[TOOL_(?:CALLS|REQUEST)\]|✿FUNCTION✿|functools\[|```tool_(?:code|call)"
    r"|(?:<\|start\|>assistant\s*)?(?:<\|channel\|>\w+\s+)?to=functions\."
)
# Outside a code block, markup that begins a line is a call, whichever tool it names.
_ANY_CALL = re.compile(rf"(?im)^[ \t]*(?:{_OPENER})")
_CODE_BLOCK = re.compile(r"```(?!tool_).*?```", re.DOTALL)
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input", "action_input")
# NAME stands for any declared tool.
_CALLS_BY_NAME = (
    r"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*["'](?:functions\.)?(NAME)["']\s*,"""
    r"""(?:\s*["']\w+["']\s*:\s*["'][^"'\n]{0,200}["']\s*,){0,3}"""
    rf"""\s*["'](?:{"|".join(_ARGUMENT_FIELDS)})["']""",
    r"""["'](?:arguments|parameters)["']\s*:\s*\{[\s\S]{0,2000}?\}\s*,\s*["']name["']\s*:\s*"""
    r"""["'](NAME)["']""",
    rf"(?i:{_OPENER})[\s\S]{{0,200}}?(?<![\w-])(NAME)(?![\w-])",
    r"(?m)^Action:\s*(NAME)\s*\nAction Input:",
    r"(?m)^>>>(NAME)\s*\n\{",
    r"(?m)^<(NAME)>",
    r"\A\s*(?:```\w*\s*)?\[?(NAME)\([\s\S]*\)\]?\s*(?:```\s*)?\Z",
    r"""\A\s*\[?\{\s*"name"\s*:\s*"(NAME)"\s*\}\]?\s*\Z""",
)

# Only a response that ended normally is read, so an open fence does not mean that JSON is missing.
_FENCED = re.compile(r"```(?:json)?(.*?)(?:```)?", re.DOTALL | re.IGNORECASE)

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_LEADING_MARK = re.compile(r"\A(?:\[TOOL_CALLS\]|<\|python_tag\|>)")
_FUNCTION = re.compile(r"<function=([\w-]+)>\s*(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
# Markup inside a value means that a tag is missing, and null may be meant as a word or as none.
_UNCLEAR_VALUE = re.compile(r"</?(parameter|function)\b|\A(null|None)\Z")
_SHAPES = ({"name"}, {"name", "arguments"}, {"name", "parameters"})


def after_reasoning(text: str) -> str:
    """Return the text without the reasoning that it begins with.

    Reasoning that is never closed runs to the end.
    """
    position = 0
    while True:
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        for opens, closes in _REASONING:
            if opened := opens.match(text, position):
                closed = closes.search(text, opened.end())
                position = closed.end() if closed else len(text)
                break
        else:
            return text[position:]


def without_reasoning(text: str) -> str:
    """Return an answer without the reasoning before it, also where no tag opens that."""
    rest = after_reasoning(text)
    # Some templates put the opening tag into the prompt.
    if "</think>" in rest and not rest.startswith(("{", "[", '"', "`", "<tool_call>")):
        return rest.partition("</think>")[2].lstrip()
    return rest


def is_only_thinking(text: str) -> bool:
    rest = after_reasoning(text)
    if not rest or _EMPTY_FINAL_CHANNEL.fullmatch(rest):
        return True
    return "<think>" not in rest and bool(_ENDS_WITH_REASONING.search(rest))


def describes_a_call(fields: Collection[str]) -> bool:
    """Whether an output type with the given fields has the shape of a call on purpose."""
    return any(name in fields for name in _ARGUMENT_FIELDS)


def call_written_as_text(text: str, tool_names: Collection[str]) -> str | None:
    """Name the tool that the text tries to call. Prose that merely names a tool is no call."""
    answer = after_reasoning(text)
    if mentioned := "|".join(re.escape(name) for name in tool_names if name in text):
        for spelling in _CALLS_BY_NAME:
            pattern = re.compile(spelling.replace("NAME", mentioned))
            if found := pattern.search(text) or pattern.search(answer):
                return found[1]
    return "a tool" if _ANY_CALL.search(_CODE_BLOCK.sub("", answer)) else None


def is_prose(text: str) -> bool:
    """Whether the text is words for a person, with no attempt at JSON."""
    return "{" not in text and not text.lstrip().startswith(("[", "```"))


def unwrapped(text: str) -> tuple[str, list[str]]:
    """Strip what models put around JSON. Return the rest, and in words what was stripped."""
    rest = without_reasoning(text).rstrip()
    undone = [] if rest == text.strip() else ["reasoning came before the JSON"]
    fenced = _FENCED.fullmatch(rest)
    return (fenced[1], [*undone, "the JSON stood in a code block"]) if fenced else (rest, undone)


def with_text_calls(
    reply: Reply, protocol: Protocol, names: Collection[str], id_prefix: str
) -> Reply:
    """Turn the reply's text into calls, if all of it is whole calls to the named tools."""
    if reply.calls or reply.server_items or reply.refusal is not None:
        return reply
    text = _LEADING_MARK.sub("", unwrapped(reply.text)[0]).strip()
    try:
        bodies = (
            [x[1] for x in _all_of(_TAGGED, text)] if text.startswith("<tool_call>") else [text]
        )
        written = [each for body in bodies for each in _calls_in(body.strip())]
    except (ValueError, Unreadable):
        return reply
    calls: list[WireCall] = []
    for name, arguments in written:
        call = function_call(f"call_{id_prefix}_{len(calls)}", name, arguments)
        calls.append(replace(call, undone=["the call was written as text", *call.undone]))
    if not calls or any(call.problem or call.name not in names for call in calls):
        return reply
    # The text stays. A template that parses no calls seldom shows any, and a model that does not
    # see its own call makes it again.
    history = protocol.turn_with_calls(reply.history, calls)
    return replace(
        reply, text="", answer="", last_text="", calls=calls, history=history, is_altered=True
    )


def _all_of(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    found, position = [], 0
    while position < len(text):
        if not (match := pattern.match(text, position)):
            raise ValueError("other text stands between them")
        found.append(match)
        position = match.end()
    return found


def _calls_in(body: str) -> list[tuple[str, JSON]]:
    if function := _FUNCTION.fullmatch(body):
        pairs = [(found[1], found[2]) for found in _all_of(_PARAMETER, function[2])]
        if len(arguments := dict(pairs)) < len(pairs):
            raise ValueError("a parameter is given twice")
        if any(map(_UNCLEAR_VALUE.search, arguments.values())):
            raise ValueError("a value has two readings")
        return [(function[1], arguments)]
    entries = value if isinstance(value := parse_exactly(body), list) else [value]
    if not all(isinstance(x, dict) and {*x} - {"type"} in _SHAPES for x in entries):
        raise ValueError("it is no call")
    return [(str(x["name"]), x.get("arguments", x.get("parameters"))) for x in entries]
