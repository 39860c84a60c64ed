"""A private Temporal dev server on loopback."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from devtools.programs import CACHE, free_port, install, serving


@contextmanager
def local_temporal() -> Iterator[str]:
    """Yield its address."""
    program, port = install("temporalio-cli", CACHE / "temporal") / "temporal", free_port()

    def is_up() -> bool:
        ask = [
            "operator",
            "namespace",
            "describe",
            "-n",
            "default",
            "--address",
            f"127.0.0.1:{port}",
        ]
        return not subprocess.run([program, *ask], capture_output=True, check=False).returncode

    with serving(
        [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)],
        is_up,
    ):
        yield f"127.0.0.1:{port}"
