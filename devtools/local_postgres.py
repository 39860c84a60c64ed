"""A private PostgreSQL on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from devtools.programs import free_port, install, serving

# PostgreSQL refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


class LocalPostgres:
    def __init__(self, programs: Path, folder: Path) -> None:
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._password = uuid.uuid4().hex
        (folder / "password").write_text(self._password)
        self._call("initdb", "-U", "turnstate", "-A", "scram-sha-256", "--pwfile", "password", "-N")

    def url(self, database: str) -> str:
        return f"postgresql://turnstate:{self._password}@127.0.0.1:{self._port}/{database}"

    def new_database(self) -> str:
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}".encode())
        return self.url(name)

    @contextmanager
    def behind_pgbouncer(self, url: str) -> Iterator[str]:
        """Yield a URL on which all clients share one session, a transaction at a time."""
        port, folder = free_port(), self._folder
        (folder / "users.txt").write_text(f'"turnstate" "{self._password}"')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users.txt\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )

        def is_up() -> bool:
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
        with serving([program, "pgbouncer.ini"], is_up, cwd=folder, user=_USER):
            yield url.replace(f":{self._port}/", f":{port}/")

    def start(self) -> None:
        settings = f"-p {self._port} -h 127.0.0.1 -k '' -N 400"
        self._call("pg_ctl", "start", "--wait", "--log", "log", "-o", settings)

    def stop(self) -> None:
        """Without a checkpoint, as in a crash."""
        self._call("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def _call(self, program: str, *arguments: str) -> None:
        command: list[str | Path] = [self._programs / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=_USER, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def local_postgres() -> Iterator[LocalPostgres]:
    with tempfile.TemporaryDirectory() as folder:
        # Here and not in the cache, which another user cannot enter.
        programs = install("postgresql 18.*", Path(folder) / "programs")
        if _USER:
            shutil.chown(folder, _USER)
        server = LocalPostgres(programs, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
