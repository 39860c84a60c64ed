"""A coding agent in the current folder. It reads freely, and asks before it changes anything.

turnstate chat --agent examples/coding_agent.py:agent --deps examples/coding_agent.py:here

The file tools stay inside the folder. A command that you allow can do whatever you can.
"""

import os
import subprocess
from pathlib import Path

from turnstate import Agent, Context, Limits, Model, ToolError, drop_results, summarise, tool

INSTRUCTIONS = (
    "You are a careful programmer. Read before you edit, change as little as you can, and run the "
    "tests before you say that you are done."
)
COMMAND_SECONDS = 300


def _inside(ctx: Context[Path], path: str) -> Path:
    """Hidden files are left out, since that is where keys are kept.

    Paths are whole, so that an approval means the same in whichever folder the run is resumed.
    """
    root, target = ctx.deps.resolve(), Path(path).resolve()
    if not (Path(path).is_absolute() and target.is_relative_to(root)):
        raise ToolError(f"Give a whole path inside the project, which is {root}.")
    if any(part.startswith(".") for part in target.relative_to(root).parts):
        raise ToolError(f"{path} is hidden.")
    return target


def _folder(ctx: Context[Path], path: str) -> Path:
    if not (folder := _inside(ctx, path)).is_dir():
        raise ToolError(f"{path} is no folder.")
    return folder


def _text_of(file: Path) -> str:
    try:
        return file.read_bytes().decode()
    except (OSError, UnicodeDecodeError) as error:
        raise ToolError(f"{file.name} cannot be read as text ({type(error).__name__}).") from None


@tool(effect="read")
def list_files(ctx: Context[Path], folder: str) -> list[str]:
    """List a folder of the project. The names of folders end with a slash."""
    entries = _folder(ctx, folder).iterdir()
    return sorted(x.name + "/" * x.is_dir() for x in entries if not x.name.startswith("."))


@tool(effect="read")
def read_file(ctx: Context[Path], path: str) -> str:
    """Read a text file."""
    return _text_of(_inside(ctx, path))


@tool(approval=True)
def edit_file(ctx: Context[Path], path: str, old: str, new: str) -> str:
    """Replace a text that occurs once in a file. To make a new file, leave `old` empty."""
    file = _inside(ctx, path)
    text = _text_of(file) if old or file.exists() else ""
    if (count := text.count(old)) != 1:
        raise ToolError(f"That text occurs {count} times in {path}, and must occur once.")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.replace(old, new).encode())
    return f"Changed {path}."


@tool(approval=True)
def run_command(ctx: Context[Path], folder: str, command: str) -> dict[str, object]:
    """Run a shell command in a folder of the project."""
    # One that times out may have done half its work, so the run then waits for a person's word.
    done = subprocess.run(
        command,
        shell=True,
        cwd=_folder(ctx, folder),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=COMMAND_SECONDS,
        check=False,
    )
    return {"status": done.returncode, "output": done.stdout}


def coding_agent(model: Model) -> Agent[str]:
    return Agent(
        model,
        name="coder",
        instructions=lambda root: f"{INSTRUCTIONS} The project is in {root}. Use whole paths.",
        tools=[list_files, read_file, edit_file, run_command],
        # Files can be read again, so they go first. What commands printed needs a summary.
        compact=[drop_results(), summarise()],
        limits=Limits(turns=200, tool_calls=500, context_tokens=24_000, result_chars=20_000),
    )


here = Path.cwd()
agent = coding_agent(Model(os.environ.get("TURNSTATE_MODEL", "ollama:qwen3:8b")))
