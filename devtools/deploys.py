"""Run the refund service as several workers under chat traffic, and restart them in turn."""

import itertools
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
from fastapi import FastAPI

from examples import refund_service
from examples.refund_service import SUPERVISOR, Shop
from turnstate.testing import ScriptedModel, call, say

SMALL, LARGE = 4900, 25000
_PATIENCE_SECONDS = 120
_THINKING_SECONDS, _PAYING_SECONDS = 0.3, 0.15


class SlowShop(Shop):
    """Pays slowly, so that restarts hit its writes, and notes each payment, a repeated one too."""

    def pay(self, key: str, order_id: str, cents: int) -> None:
        time.sleep(_PAYING_SECONDS)
        with closing(sqlite3.connect(self.books, timeout=60)) as books, books:
            books.execute("INSERT INTO payments VALUES (?)", [order_id])
            books.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [key, order_id, cents])
        time.sleep(_PAYING_SECONDS)


def create_app() -> FastAPI:
    return refund_service.create_app(SlowShop(Path(os.environ["REFUNDS_FOLDER"]) / "books.db"))


def clerk(request: Any) -> Any:
    """Play a model that is told "Refund ORDER CENTS"."""
    time.sleep(_THINKING_SECONDS)
    _, order, cents = next(x["content"] for x in request.history if x["role"] == "user").split()
    steps = [
        call("find_order", order_id=order),
        call("issue_refund", order_id=order, cents=int(cents)),
        say("Refunded."),
    ]
    return steps[len(request.results)]


def until(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited in vain for {what}.")
        time.sleep(0.1)


class Workers:
    """uvicorn processes that accept from one socket, as those of `--workers` do."""

    def __init__(self, model: ScriptedModel, store: str, folder: Path, lease: float) -> None:
        self._socket, self._folder = socket.create_server(("127.0.0.1", 0)), folder
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"
        self.shop = Shop(folder / "books.db")
        self.shop.open()
        self.shop.query("CREATE TABLE IF NOT EXISTS payments (order_id TEXT)")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._numbers = itertools.count()
        self._environment = os.environ | {
            "TURNSTATE_MODEL": model.name,
            "REFUNDS_BASE_URL": model.base_url,
            "REFUNDS_STORE": store,
            "REFUNDS_FOLDER": str(folder),
            "REFUNDS_LEASE_SECONDS": str(lease),
        }

    def start_one(self) -> None:
        descriptor, log = self._socket.fileno(), self._folder / f"worker-{next(self._numbers)}.log"
        options = ["--fd", str(descriptor), "--timeout-graceful-shutdown", "0", "--no-access-log"]
        command = [sys.executable, "-m", "uvicorn", "--factory", "devtools.deploys:create_app"]
        with log.open("wb") as output:
            self._processes.append(
                subprocess.Popen(
                    [*command, *options],
                    env=self._environment,
                    cwd=Path(__file__).parent.parent,
                    pass_fds=[descriptor],
                    stderr=output,
                )
            )
        until(lambda: "startup complete" in log.read_text(), f"the worker of {log}")

    def end_oldest(self, by: signal.Signals) -> None:
        self._processes[0].send_signal(by)
        self._processes[0].wait(_PATIENCE_SECONDS)
        del self._processes[0]

    def close(self) -> None:
        while self._processes:
            self.end_oldest(signal.SIGKILL)
        self._socket.close()

    def browser(self, user: str) -> httpx2.Client:
        cookies = {"user": user}
        return httpx2.Client(base_url=self.url, cookies=cookies, trust_env=False, timeout=60)


@dataclass
class Chat:
    user: str
    cents: int
    accepted: list[str] = field(default_factory=list)
    """The texts of the messages that got a status of 200."""

    @property
    def id(self) -> str:
        return f"{self.user}:1"

    @property
    def order(self) -> str:
        return f"of-{self.user}"


def send(page: httpx2.Client, chat: Chat, text: str) -> None:
    """Send a message until it is accepted, and hang up. Only the service can see it through."""
    message = {"id": f"m{len(chat.accepted)}", "role": "user"}
    body = {"id": chat.id, "messages": [{**message, "parts": [{"type": "text", "text": text}]}]}

    def is_accepted() -> bool:
        with suppress(httpx2.TransportError), page.stream("POST", "chat/", json=body) as response:
            return response.status_code == 200
        return False

    until(is_accepted, f"{chat.id} to take {text!r}")
    chat.accepted.append(text)


def state_of(page: httpx2.Client) -> str | None:
    """Return the state of the user's chat, from a listing, which resumes nothing."""
    with suppress(httpx2.TransportError):
        if (response := page.get("chats")).is_success:
            return str(response.json()[0]["state"])
    return None


def _shop_for_refunds(workers: Workers, chats: list[Chat], who: int, done: threading.Event) -> None:
    for number in itertools.count():
        if done.is_set():
            return
        chats.append(chat := Chat(f"c{who}-{number}", LARGE if (who + number) % 2 else SMALL))
        sql = "INSERT INTO orders VALUES (?, ?, ?)"
        workers.shop.query(sql, chat.order, chat.user, chat.cents)
        _ask_for_refund(workers, chat)


def _ask_for_refund(workers: Workers, chat: Chat) -> None:
    with workers.browser(chat.user) as page:
        send(page, chat, f"Refund {chat.order} {chat.cents}")
        until(lambda: state_of(page) == "awaiting_confirmation", f"the question in {chat.id}")
        send(page, chat, "Yes.")
        until(lambda: state_of(page) in ("completed", "awaiting_approval"), f"the end of {chat.id}")


def _supervise(workers: Workers, done: threading.Event) -> None:
    with workers.browser(SUPERVISOR) as desk:
        while not done.wait(1):
            with suppress(httpx2.HTTPError):
                queue = desk.get("queue").raise_for_status().json()
                # The oldest are left to wait.
                for run in (run for run in queue[:-2] if run["waiting"]):
                    call_id = run["waiting"][0]["id"]
                    desk.post(f"queue/{run['run_id']}/{call_id}", json={"allow": True})


@dataclass
class Deploys:
    workers: Workers
    chats: list[Chat] = field(default_factory=list)
    signals: list[tuple[float, signal.Signals]] = field(default_factory=list)


@contextmanager
def after_deploys(store: str, folder: Path, restarts: int = 20) -> Iterator[Deploys]:
    """Restart three workers in turn, by SIGTERM and SIGKILL. They still run during the block."""
    done = threading.Event()
    with (
        ScriptedModel("chat", clerk) as model,
        closing(Workers(model, store, folder, lease=2)) as workers,
    ):
        deploys = Deploys(workers)
        for _ in range(3):
            workers.start_one()
        with ThreadPoolExecutor(16) as pool:
            people = [pool.submit(_supervise, workers, done)]
            for who in range(8):
                people.append(pool.submit(_shop_for_refunds, workers, deploys.chats, who, done))
            try:
                for by in itertools.islice(
                    itertools.cycle([signal.SIGTERM, signal.SIGKILL]), restarts
                ):
                    time.sleep(1)
                    deploys.signals.append((time.time(), by))
                    workers.end_oldest(by)
                    workers.start_one()
            finally:
                done.set()
            for person in people:
                person.result()
        yield deploys
