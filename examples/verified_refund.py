"""A model that tries to refund before verifying cannot. The model here is a scripted one.

python examples/verified_refund.py
"""

from pathlib import Path

from turnstate import ToolError, tool
from turnstate.testing import ScriptedModel, call, say

TASK = Path(__file__).with_name("refund_task.yaml")
ORDER = {"order_id": "A-1042", "cents": 4900}
POSTCODE = "0150"


@tool(effect="read")
def find_order() -> dict[str, object]:
    """Look up the order that this ticket is about."""
    return ORDER


@tool(effect="read")
def verify_customer(postcode: str) -> dict[str, bool]:
    """Compare the customer's postcode with the one on the order."""
    return {"verified": postcode == POSTCODE}


@tool(effect="write")
def issue_refund(cents: int) -> str:
    """Pay money back for the order."""
    if cents != ORDER["cents"]:
        raise ToolError("Only the whole amount can be refunded.")
    return f"Refunded {cents} cents."


TOOLS = [find_order, verify_customer, issue_refund]
HASTY_MODEL = [
    call(issue_refund, cents=4900),
    call(verify_customer, postcode="9999") + call(issue_refund, cents=4900),
    say("I have refunded you."),
    call(verify_customer, postcode=POSTCODE) + call(issue_refund, cents=4900),
    say("Your refund is on its way."),
]

if __name__ == "__main__":
    with ScriptedModel("ollama", HASTY_MODEL) as model:
        outcome = model.agent(tools=TOOLS, task=TASK).run_sync("Refund my order.")
    for made in outcome.calls:
        print(f"{made.name:16} {made.state:10} {made.error or made.result}")
    print(f"{outcome.state}, task {outcome.task_state}: {outcome.output}")
