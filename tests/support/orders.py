"""A shop with two customers' orders, and task files that are written on the spot."""

from itertools import count
from textwrap import dedent
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from turnstate import Context, tool
from turnstate.testing import call, say

DONE = say("Done.")
ORDERS = """
name: orders
lasts: conversation
per: order_id
initial: unseen
tools: [find_order]
states:
  unseen: {accepting: true}
  open: {accepting: true, tools: [issue_refund]}
  refunded: {accepting: true}
transitions:
  - {source: unseen, trigger: find_order, when: "result.status == 'paid'", dest: open}
  - {source: open, trigger: issue_refund, dest: refunded}
facts:
  customer: {from: verify_customer, when: result.verified, value: result.customer_id}
  orders: {from: find_order, key: args.order_id, value: result}
let:
  order: orders[args.order_id]
rules:
  own_order: {tools: [issue_refund], require: order.customer_id == customer, says: Not theirs.}
  in_time:
    tools: [issue_refund]
    require: now - timestamp(order.paid_at) <= duration('720h')
    says: Too late.
  small: {tools: [issue_refund], require: args.cents <= 10000, else: approval}
"""
VERIFY = call("verify_customer", name="ann")


def find(order_id):
    return call("find_order", order_id=order_id)


def refund(order_id, cents=100):
    return call("issue_refund", order_id=order_id, cents=cents)


def fates(outcome):
    return [each.state for each in outcome.calls]


class Order(BaseModel):
    customer_id: str
    status: str
    paid_at: str


class Orders:
    """An order's first letter is its customer's. One with `old` in its id is from 2001."""

    def __init__(self):
        self.refunded, self.seen = [], []

        @tool(effect="read")
        async def verify_customer(name: str) -> dict[str, object]:
            return {"verified": name != "nobody", "customer_id": name[0].upper()}

        @tool(effect="read")
        async def find_order(order_id: str) -> Order | None:
            paid_at = "2001-01-01T00:00:00Z" if "old" in order_id else "2201-01-01T00:00:00Z"
            found = Order(customer_id=order_id[0], status="paid", paid_at=paid_at)
            return None if "none" in order_id else found

        async def issue_refund(
            ctx: Context[None],
            order_id: Annotated[str, AfterValidator(str.strip)],
            cents: int = 100,
        ):
            self.refunded.append(order_id)
            self.seen.append(ctx)
            return {"cents": cents}

        self.issue_refund = issue_refund
        self.reads = [verify_customer, find_order]
        self.tools = [*self.reads, issue_refund]


@pytest.fixture
def orders():
    return Orders()


@pytest.fixture
def task_file(tmp_path):
    numbers = count()

    def write(text):
        name = f"t{next(numbers)}"
        text = dedent(text).lstrip("\n")
        (path := tmp_path / f"{name}.yaml").write_text(
            text if text.startswith("name:") else f"{text}\nname: {name}\n", encoding="utf-8"
        )
        return path

    return write


ONCE = """
facts:
  refunded: {from: issue_refund, key: args.order_id, value: result.cents}
rules:
  once: {tools: [issue_refund], require: "!(args.order_id in refunded)", says: Not twice.}
"""


@pytest.fixture
def clerk(chat, orders, task_file):
    def make(script, *texts, **settings):
        chat.play([*script, DONE])
        files = [task_file(text) for text in texts or [ORDERS]]
        return chat.agent(**{"tools": orders.tools, "task": files, **settings})

    return make
