"""Node.js from conda-forge, for the chat clients and the example page."""

import os
import subprocess
from pathlib import Path

from devtools.programs import CACHE, install


def node_programs() -> Path:
    return install("nodejs 22.*", CACHE / "nodejs")


def npm(folder: Path, *arguments: str) -> None:
    environment = os.environ | {"PATH": f"{node_programs()}{os.pathsep}{os.environ['PATH']}"}
    command = ["npm", "--loglevel=error", "--ignore-scripts", "--prefix", str(folder)]
    subprocess.run([*command, *arguments], env=environment, check=True)
