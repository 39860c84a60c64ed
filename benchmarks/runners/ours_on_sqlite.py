"""The same, with a journal on disk."""

import tempfile
from pathlib import Path

from benchmarks.runners import Function, Run, ours

PACKAGE = ours.PACKAGE
_FOLDER = tempfile.TemporaryDirectory()


def make(protocol: str, url: str, tool: Function) -> Run:
    return ours.make(protocol, url, tool, store=Path(_FOLDER.name) / "runs.db")
