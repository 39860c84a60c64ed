"""The runners, each in its process. The frameworks have an environment of their own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from devtools.programs import CACHE, say

PROTOCOLS = ("responses", "messages", "chat")
FRAMEWORKS = ("openai_agents", "pydantic_ai", "langchain")
TITLES = {
    "ours": "turnstate",
    "ours_on_sqlite": "turnstate on SQLite",
    "floor": "Floor: `aiohttp` and `json.loads`",
    "by_hand": "Hand-written loop",
    "openai_agents": "openai-agents",
    "pydantic_ai": "pydantic-ai",
    "langchain": "LangChain",
}
# Otherwise, in a process with a small heap, glibc maps 256 kB anew for each read of a socket. That
# would make the floor look dearer than it is.
_STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
_QUIET = {"LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true", "PYDANTIC_AI_NO_BANNER": "1"}
ENVIRONMENT = os.environ | _QUIET | _STEADY_HEAP | {"no_proxy": "127.0.0.1"}


def _frameworks_python() -> Path:
    folder, wanted = CACHE / "frameworks", Path(__file__).with_name("requirements.txt")
    installed = folder / "installed"
    if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
        say(f"Installing the three frameworks into {folder}.")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_bytes(wanted.read_bytes())
    return folder / "bin" / "python"


def python_for(name: str) -> str:
    return str(_frameworks_python()) if name in FRAMEWORKS else sys.executable


class Contender:
    def __init__(self, name: str) -> None:
        self.name = name
        self.protocols = [x for x in PROTOCOLS if (name, x) != ("openai_agents", "messages")]
        self.process = subprocess.Popen(
            [python_for(name), "-W", "ignore", "-m", "benchmarks.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=ENVIRONMENT,
        )
        self.title = f"{TITLES[name]} {self.ask('version') * (name in FRAMEWORKS)}".strip()

    def ask(self, *order: str) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(order), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.name} failed at {order}.")
        return json.loads(line)


@contextmanager
def contenders(names: Iterable[str]) -> Iterator[list[Contender]]:
    started: list[Contender] = []
    try:
        started.extend(map(Contender, names))
        yield started
    finally:
        for contender in started:
            contender.process.communicate()


def print_table(title: str, head: list[str], rows: Iterable[list[str]]) -> None:
    lines = [head, ["---"] * len(head), *rows]
    print(f"\n## {title}\n", *(f"| {' | '.join(cells)} |" for cells in lines), sep="\n", flush=True)
