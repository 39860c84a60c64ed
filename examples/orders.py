"""An order agent that may not answer without having looked the order up.

python examples/orders.py ollama:qwen3:8b [BASE_URL]

With `--tools examples/orders.py`, an agent can also refund, once the user says yes to a quote.
"""

import asyncio
import sys
from typing import Any

from pydantic import BaseModel

from turnstate import Agent, CallFinished, Outcome, ToolError, Transition, receipt, tool

QUESTION = "What is the status of order A-1042?"
REFUND_REQUEST = "Please refund order A-1042."


class Order(BaseModel):
    order_id: str
    status: str
    arrives: str


ORDERS = {"A-1042": Order(order_id="A-1042", status="shipped", arrives="Friday")}
PAID_CENTS = {"A-1042": 4900}


@tool(effect="read")
def find_order(order_id: str) -> Order:
    """Look up the status of an order.

    Args:
        order_id: The id of the order.
    """
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


def quote_refund(order_id: str) -> str:
    if order_id not in PAID_CENTS:
        raise ToolError(f"There is no order {order_id}.")
    return f"Refund {PAID_CENTS[order_id] / 100:.2f} euros for order {order_id} to your card."


@tool(effect="write", confirm=quote_refund)
def issue_refund(order_id: str) -> str:
    """Refund an order.

    Args:
        order_id: The id of the order.
    """
    return f"Refunded {PAID_CENTS[order_id] / 100:.2f} euros."


def order_agent(model: str, **settings: Any) -> Agent[Any]:
    return Agent(model, tools=[find_order], done_when=[receipt(find_order)], **settings)


async def main(model: str, base_url: str | None = None) -> bool:
    print(f"{model}: {QUESTION}\n")
    outcome: Outcome[Any]
    async for event in order_agent(model, base_url=base_url).stream(QUESTION):
        match event:
            case Transition():
                print(f"  {event.source:>12} -> {event.dest:<13} {event.trigger}", flush=True)
            case CallFinished(call=call):
                print(f"{'':18}{call.name}({call.arguments}) {call.state}", flush=True)
            case Outcome():
                outcome = event
    print(f"\n{outcome.state}: {outcome.output if outcome.ok else outcome.explanation}")
    return outcome.ok


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    sys.exit(0 if asyncio.run(main(*sys.argv[1:])) else 1)
