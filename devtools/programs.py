"""Install real servers from conda-forge into a cache folder, and run them on loopback."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import rattler

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("TURNSTATE_CACHE") or _USER_CACHE / "turnstate-dev").absolute()
_START_SECONDS = 180


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def install(spec: str, prefix: Path) -> Path:
    """Return the folder of its programs. Each has a prefix of its own: their libraries clash."""
    done = prefix / "installed"
    if not done.exists():
        packages = rattler.VirtualPackage.detect()
        records = asyncio.run(rattler.solve(["conda-forge"], [spec], virtual_packages=packages))
        megabytes = sum(record.size or 0 for record in records) / 1e6
        say(f"Downloading {spec} ({megabytes:.0f} MB) from conda-forge into {prefix}.")
        asyncio.run(rattler.install(records, prefix, cache_dir=CACHE / "packages"))
        done.touch()
    return prefix / "bin"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def answers(url: str) -> bool:
    try:
        return httpx2.get(url, trust_env=False).is_success
    except httpx2.TransportError:
        return False


@contextmanager
def serving(
    command: Sequence[str | Path], is_up: Callable[[], bool], **options: Any
) -> Iterator[None]:
    log = CACHE / f"{Path(command[0]).name}.log"
    with log.open("wb") as output:
        # A group of its own, so that the processes that it spawns stop with it.
        process = subprocess.Popen(
            command, stdout=output, stderr=output, process_group=0, **options
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start; see {log}.")
            time.sleep(0.1)
        yield
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()
