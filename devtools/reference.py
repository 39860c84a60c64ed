"""`make reference`: write docs/reference.md from the public names' signatures and docstrings.

It reads the source and not the objects, so that the page is the same on every version of Python.
"""

import ast
import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from turnstate.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = ("turnstate", "turnstate.testing", "turnstate.temporal", "turnstate.ui")
# Members that other modules of the package need, and users do not.
INTERNAL = {
    "Call": "wire spec path media internal values has_ended ref may_have_written may_take_result "
    "signature waits took",
    "Context": "snapshot",
    "Limits": "within",
    "MCPServer": "listing tool refuse_misspelt",
    "Media": "is_image url filename",
    "Outcome": "journal",
    "ReceivedRequest": "rendered",
    "Receipt": "copy",
    "Runs": "durable_store",
    "ScriptedModel": "playable",
    "State": "named",
    "Status": "length",
    "Step": "parts ending reason uses_whole_cap tokens break_ canned chunk_sizes is_json is_stored "
    "polls",
}
_INTRODUCTION = """# Reference

Every public name, with its signature and its docstring. The [glossary](glossary.md) defines the
terms. `make reference` writes this page.

Signatures use a few short names for types:

| Name | Stands for |
|---|---|
| `Prompt` | A string, a list of strings and `Media`, or None |
| `After` | An `Outcome`, a run's id, or None |
| `History` | A list of messages in the protocol's own format, or None |
| `Denials` | A list of call ids, or a mapping from each id to a reason |
| `Settlements` | A mapping from call ids to `Applied` or `NotApplied` |
| `StoreSource` | None for memory, a SQLite file's path, or a `postgresql://` URL |
| `Progress` | One of the [events of a stream](streaming.md) |
| `Effect` | `"read"`, `"idempotent"` or `"write"` |
| `MachineSource` | A YAML file's path, or the name of a shipped machine |
| `Machine`, `Drawable` | What `load_machine` returns; that or a `MachineSource` |
| `OwnGuards` | A list of functions, or a mapping from names to functions |
| `Check`, `ReceiptCheck` | A function of an `Answer`; what `receipt` returns |
| `AnyTool`, `AgentTool` | Anything that `tools=` takes; what `as_tool` returns |
| `Once` | An argument's name, a list of them, or a function of the arguments |
| `Names` | A list of tools' names, or a function of a name |
| `WaitStrategy` | One of tenacity's `wait_...` objects, or a function of its `RetryCallState` |
| `ServerState` | `"previous_response_id"`, `"conversation"` or `"thread"` |
| `Script` | A list of `Step`s, or a function from a `ReceivedRequest` to a `Step` |
| `Scenario` | A function that takes a `ScriptedModel`, and returns the outcome of a run on it |
| `JSON`, `Object` | Plain JSON data; a dict of it |
| `Events` | An async generator of `Progress`, and last the `Outcome` |
| `DepsFor` | An async function from a `RunSummary` to that run's `deps` |
| `T`, `D` | The agent's output type; its [`deps_type`](tools.md#checking-types) |
"""
_SPELLINGS = {
    ": arguments.": ": ",
    ": machines.": ": ",
    "= _NOTHING": "= Step()",
    "= TASK_QUEUE": "= 'turnstate'",
    "[RunWorkflow, Status]": "",
    "tool(function: C, /) -> ContextFunction[C]\n": "",
    "-> ToolDecorator": "-> Callable[[F], F]",
}
_LINE = 100
Function = ast.FunctionDef | ast.AsyncFunctionDef


def _name_of(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
            return ast.unparse(target).removeprefix("self.")
    return None


def _with_notes(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, str]]:
    """Each statement, with the string that follows it, which documents a variable."""
    for node, after in zip_longest(body, body[1:]):
        match after:
            case ast.Expr(value=ast.Constant(value=str(note))):
                yield node, " ".join(note.split())
            case _:
                yield node, ""


def _docstring(node: Function | ast.ClassDef) -> str:
    if not (text := ast.get_docstring(node)):
        raise ValueError(f"{node.name} is public, and has no docstring.")
    return text


def _signature(function: Function, name: str) -> str:
    arguments = function.args
    own = [x for x in arguments.args if x.arg not in ("self", "cls")]
    listed = ast.arguments(**{**vars(arguments), "args": own})
    text = ast.unparse(listed).replace("=", " = ")
    prefix = "async " * isinstance(function, ast.AsyncFunctionDef)
    returns = None if function.name == "__init__" else function.returns
    ending = f" -> {ast.unparse(returns)}" if returns else ""
    if len(line := f"{prefix}{name}({text}){ending}") <= _LINE:
        return line
    return "".join([f"{prefix}{name}(\n", *(f"    {x},\n" for x in _split(text)), f"){ending}"])


def _split(arguments: str) -> Iterator[str]:
    """At the commas that are outside all brackets."""
    depth, start = 0, 0
    for position, character in enumerate(f"{arguments},"):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            yield arguments[start:position].strip()
            start = position + 1


def _code(*signatures: str) -> str:
    return "\n".join(["```text", *signatures, "```"])


def _table(heading: str, rows: Sequence[tuple[str, str]]) -> Iterator[str]:
    if rows:
        cells = [(f"`{name}`", text.replace("\n", " ")) for name, text in rows]
        lines = ("| " + " | ".join(x.replace("|", r"\|") for x in row) + " |" for row in cells)
        yield "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def _field(node: ast.AnnAssign) -> str:
    default = f" = {ast.unparse(node.value)}" if isinstance(node.value, ast.Constant) else ""
    return f"{_name_of(node)}: {ast.unparse(node.annotation)}{default}"


def _original_of(member: ast.stmt, owner: ast.ClassDef) -> ast.AsyncFunctionDef | None:
    """Return the async method of which the member is the `_sync` twin, if it is one."""
    match member:
        case ast.Assign(value=ast.Call(func=ast.Name(id="blocking"), args=[ast.Name(id=name)])):
            methods = (x for x in owner.body if isinstance(x, ast.AsyncFunctionDef))
            return next(x for x in methods if x.name == name)
    return None


def _class(node: ast.ClassDef) -> Iterator[str]:
    hidden = INTERNAL.get(node.name, "").split()
    makers = [x for x in node.body if isinstance(x, Function) and x.name == "__init__"]
    if makers and node.name not in ("Outcome", "Conversation"):
        yield _code(_signature(makers[-1], node.name))
    elif bases := [x.id for x in node.bases if isinstance(x, ast.Name) and x.id != "Record"]:
        yield _code(f"class {node.name}({', '.join(bases)})")
    yield _docstring(node)
    if node.name == "Agent":
        settings = ast.parse(inspect.getsource(Settings)).body[0]
        assert isinstance(settings, ast.ClassDef)
        fields = (
            (x, note) for x, note in _with_notes(settings.body) if isinstance(x, ast.AnnAssign)
        )
        yield from _table("Setting", [(_field(x), note) for x, note in fields])
    set_at_start = [(x, note) for maker in makers for x, note in _with_notes(maker.body) if note]
    attributes, methods = [], []
    for member, note in [*set_at_start, *_with_notes(node.body)]:
        if (name := _name_of(member)) is None or name.startswith("_") or name in hidden:
            continue
        if isinstance(member, ast.AnnAssign):
            attributes.append((_field(member), note))
        elif original := _original_of(member, node):
            twin = _signature(original, f"{node.name}.{name}").removeprefix("async ")
            methods += [_code(twin), f"`{original.name}`, for code that is not async."]
        elif not isinstance(member, Function):
            attributes.append((name, note))
        elif any("property" in ast.unparse(x) for x in member.decorator_list):
            kind = ast.unparse(member.returns) if member.returns else "object"
            attributes.append((f"{name}: {kind}", _docstring(member)))
        elif not any("overload" in ast.unparse(x) for x in member.decorator_list):
            methods += [_code(_signature(member, f"{node.name}.{name}")), _docstring(member)]
    if any(note for _, note in attributes):
        yield from _table("Attribute", attributes)
    elif attributes:
        yield f"It has {', '.join(f'`{name}`' for name, _ in attributes)}."
    yield from methods


def _definitions(module_name: str, name: str) -> list[tuple[ast.stmt, str]]:
    """A function has several if it is overloaded."""
    value = getattr(importlib.import_module(module_name), name)
    homes = [value.__module__] if hasattr(value, "__module__") else sorted(sys.modules)
    for home in (home for home in homes if home.startswith(module_name)):
        body = ast.parse(inspect.getsource(sys.modules[home])).body
        if found := [(node, note) for node, note in _with_notes(body) if _name_of(node) == name]:
            return found
    raise LookupError(f"{module_name}.{name} has no definition.")


def _entry(module_name: str, name: str) -> Iterator[str]:
    yield f"### {name}"
    *overloads, (node, note) = _definitions(module_name, name)
    if isinstance(node, ast.ClassDef):
        yield from _class(node)
    elif isinstance(node, Function):
        # An implementation that takes `**options` says less than its overloads do.
        shown = [x for x, _ in overloads if isinstance(x, Function) and node.args.kwarg] or [node]
        yield _code(*(_signature(function, name) for function in shown))
        yield _docstring(node)
    else:
        yield note


def reference() -> str:
    parts = [_INTRODUCTION.strip()]
    for module_name in MODULES:
        parts.append(f"## `{module_name}`")
        for name in sorted(importlib.import_module(module_name).__all__, key=str.lower):
            parts += _entry(module_name, name)
    page = "\n\n".join(parts) + "\n"
    for in_source, for_readers in _SPELLINGS.items():
        page = page.replace(in_source, for_readers)
    return page


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
