"""The example service, in a real server process."""

import signal
import threading
from contextlib import closing

import httpx2
import pytest

from devtools.deploys import Chat, Workers, clerk, send, state_of, until
from examples.refund_service import SUPERVISOR, Visit, create_agent, default_shop
from tests.support.helpdesk import console_process
from tests.support.paths import ROOT


@pytest.fixture
def workers(chat, tmp_path):
    # No lease lapses here, so only a hand-over lets a run go on.
    with closing(Workers(chat, str(tmp_path / "runs.db"), tmp_path, lease=3600)) as started:
        started.start_one()
        yield started


def test_a_large_refund_across_a_deploy(chat, workers):
    is_asked, is_deployed = threading.Event(), threading.Event()

    def script(request):
        is_asked.set()
        is_deployed.wait(120)
        return clerk(request)

    chat.play(script)
    shop, conversation = workers.shop, Chat("ann", 25000)
    with workers.browser("ann") as page, workers.browser(SUPERVISOR) as desk:
        send(page, conversation, "Refund A-1043 25000")
        assert is_asked.wait(120)
        workers.end_oldest(signal.SIGTERM)
        is_deployed.set()
        workers.start_one()
        until(lambda: state_of(page) == "awaiting_confirmation", "the question")
        assert "Refund 250.00 euros for order A-1043." in page.get("chat/ann:1/messages").text
        send(page, conversation, "Yes.")
        until(lambda: shop.query("SELECT * FROM mail WHERE recipient = ?", SUPERVISOR), "mail")
        (run,) = desk.get("queue").json()
        approval = f"queue/{run['run_id']}/{run['waiting'][0]['id']}"
        assert page.post(approval, json={"allow": True}).status_code == 403
        assert shop.query("SELECT * FROM payments") == []
        for _ in range(2):
            assert desk.post(approval, json={"allow": True}).json()["output"] == "Refunded."
        assert shop.query("SELECT * FROM payments") == [{"order_id": "A-1043"}]
        assert desk.get("queue").json() == []


def test_a_user_gets_no_order_or_chat_of_another_and_can_erase_the_own(chat, workers):
    chat.play(clerk)
    with workers.browser("bob") as page:
        send(page, Chat("bob", 4900), "Refund A-1042 4900")
        until(lambda: state_of(page) in ("completed", "awaiting_user"), "the answer")
        assert workers.shop.query("SELECT * FROM payments") == []
        assert page.get("chat/ann:1/messages").status_code == 403
        until(lambda: page.delete("chats").status_code == 204, "the erasure")
        assert page.get("chats").json() == []


def test_a_supervisor_approves_in_the_console(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNSTATE_MODEL", chat.name)
    monkeypatch.setenv("REFUNDS_BASE_URL", chat.base_url)
    monkeypatch.setenv("REFUNDS_FOLDER", str(tmp_path))
    chat.play(clerk)
    agent, ann = create_agent(shop := default_shop()), {"user": "ann"}
    for text in ("Refund A-1043 25000", "Yes."):
        waits = agent.run_sync(
            text, conversation="ann:1", deps=Visit(shop, "ann"), given=ann, labels=ann
        )
    approval = {"choice": "approve", "role": SUPERVISOR, "by": "sam"}
    with console_process("--agent", f"{ROOT / 'examples' / 'refund_console.py'}:agent") as address:
        fields = {"run": waits.run_id, "call": waits.waiting[0].id, **approval}
        httpx2.post(f"{address}act", data=fields, trust_env=False, timeout=60).raise_for_status()
        until(lambda: shop.query("SELECT cents FROM refunds") == [{"cents": 25000}], "the refund")
