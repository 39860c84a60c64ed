"""A real model carries a refund through quote, yes and receipt, as in `make console`."""

import pytest

from devtools.local_model import MODEL
from examples.orders import REFUND_REQUEST, find_order, issue_refund
from turnstate import Agent

pytestmark = pytest.mark.live

QUOTE = "Refund 49.00 euros for order A-1042 to your card."


async def test_a_refund_waits_for_the_yes_to_its_quote(real_ollama):
    agent = Agent(f"ollama:{MODEL}", base_url=real_ollama.url, tools=[find_order, issue_refund])
    asked = await agent.run(REFUND_REQUEST, conversation="c")
    assert asked.state == "awaiting_confirmation", asked.explanation
    assert asked.reply.endswith(f"{QUOTE}\n\nShall I go ahead? Reply yes to confirm.")
    assert not [x for x in asked.receipts if x.effect == "write"]

    done = await agent.run("yes", conversation="c")
    assert (done.state, done.run_id) == ("completed", asked.run_id), done.explanation
    (refund,) = (x for x in done.calls if x.effect == "write")
    assert refund.receipt.arguments == {"order_id": "A-1042"}
    assert (refund.receipt.result, refund.tries) == ("Refunded 49.00 euros.", 1)
    assert [(x.role, x.verdict, x.quote) for x in refund.decisions] == [("user", "approved", QUOTE)]
