"""The example service, in a real server process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time

import httpx2
import pytest

from examples.refund_service import Ledger
from tests.support.faulty_store import FaultyStore, entering
from turnstate import Runs, StoreError
from turnstate.testing import call, say

REFUND = call("issue_refund", order_id="A-1042", cents=4900)


class Service:
    def __init__(self, model, folder):
        self._socket = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"
        self.http = httpx2.Client(base_url=url, trust_env=False, timeout=60)
        self.ledger = Ledger(folder / "ledger.db")
        self._environment = os.environ | {
            "TURNSTATE_MODEL": model.name,
            "REFUNDS_BASE_URL": model.base_url,
            "REFUNDS_FOLDER": str(folder),
            "REFUNDS_LEASE_SECONDS": "0.5",
        }

    def start(self):
        descriptor = self._socket.fileno()
        command = [sys.executable, "-m", "uvicorn", "--fd", str(descriptor), "--factory"]
        self._process = subprocess.Popen(
            [*command, "examples.refund_service:create_app"],
            env=self._environment,
            pass_fds=[descriptor],
        )

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self.http.close()
        self._socket.close()

    def refunds(self):
        return self.ledger.query("SELECT order_id, cents FROM refunds")


@pytest.fixture
def service(ollama, tmp_path):
    service = Service(ollama, tmp_path)
    service.start()
    yield service
    service.close()


def events(response):
    frames = (frame.split("\n") for frame in response.text.strip().split("\n\n"))
    return [(name[7:], json.loads(data[6:])) for name, data in frames]


def from_ann(text):
    return {"user": "ann", "text": text}


def test_a_refund_across_a_question_a_disconnect_and_two_restarts(ollama, service):
    hung_up, asked_for_answer, killed = threading.Event(), threading.Event(), threading.Event()

    def script(request):
        if request.history[-1]["content"] == "I want a refund.":
            return say("Which order?")
        if not request.results:
            hung_up.wait(60)
            return say("Looking. ") + call("find_order", order_id="A-1042")
        if len(request.results) == 1:
            return REFUND
        asked_for_answer.set()
        killed.wait(60)
        return say("Refunded.")

    ollama.play(script)
    http = service.http
    asked = events(http.put("chats/c/messages/1", json=from_ann("I want a refund.")))[-1][1]
    assert (asked["state"], asked["reply"]) == ("awaiting_user", "Which order?")
    with http.stream("PUT", "chats/c/messages/2", json=from_ann("A-1042")) as response:
        next(response.iter_lines())
    hung_up.set()
    seen = events(http.get("runs/c:2/events"))
    assert "".join(data for name, data in seen if name == "preview") == "Looking. "
    news = events(http.put("chats/c/messages/3", json=from_ann("Any news?")))[-1][1]
    assert (news["state"], service.refunds()) == ("awaiting_approval", [])

    service.kill()
    service.start()
    (waiting,) = http.get("approvals").json()
    approval = f"runs/{waiting['run_id']}/calls/{waiting['waiting'][0]['id']}"
    with http.stream("POST", approval, json={"allow": True}):
        asked_for_answer.wait(60)
        assert http.post(approval, json={"allow": True}).status_code == 409
        service.kill()
    killed.set()
    service.start()
    deadline = time.monotonic() + 60
    while (chat := http.get("chats/c").json())["state"] != "completed":
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert [message["text"] for message in chat["messages"]] == [
        *("I want a refund.", "Which order?", "A-1042", "Looking. ", "Any news?", "Refunded.")
    ]
    assert events(http.post(approval, json={"allow": True}))[-1][1]["output"] == "Refunded."
    assert service.refunds() == [{"order_id": "A-1042", "cents": 4900}]


def test_words_are_no_refund_mistakes_have_a_status_and_a_user_is_forgotten(ollama, service):
    ollama.play([say("I have refunded you.")])
    http = service.http
    for _ in range(2):
        outcome = events(http.put("chats/c/messages/1", json=from_ann("Refund it.")))[-1][1]
        assert (outcome["ok"], len(ollama.requests), service.refunds()) == (False, 1, [])
    assert http.put("chats/c/messages/1", json=from_ann("Another.")).status_code == 400
    assert [chat["id"] for chat in http.get("users/ann/chats").json()] == ["c"]
    assert http.delete("users/ann").status_code == 204
    assert (http.get("chats/c").status_code, http.get("runs/c:1/events").status_code) == (404, 404)


def test_the_sweeper_leaves_the_runs_of_other_agents_alone(service, ollama, tmp_path):
    ollama.play([say("Hello.")])
    for name in ("faq", "refunds"):
        store = FaultyStore(tmp_path / "runs.db", entering("answered"))
        with pytest.raises(StoreError):
            ollama.agent(name=name, store=store).run_sync("Hi.", run_id=name)
    runs, deadline = Runs(tmp_path / "runs.db"), time.monotonic() + 60
    while runs.get_sync("refunds").state != "rejected":
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert runs.get_sync("faq").state == "generating"
