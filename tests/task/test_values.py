"""The types of the values that rules see."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.orders import DONE, fates
from turnstate import MachineError, tool
from turnstate.testing import call


class Account(BaseModel):
    balance: Decimal
    opened: datetime
    status: Literal["active", "frozen"]


class Line(BaseModel):
    price: Decimal


@tool(effect="read")
def look() -> Account:
    return Account(balance="9000.50", opened="2020-01-01T00:00:00Z", status="active")


def pay(
    amount: Decimal = Decimal(1),
    rate: float = 1,
    lines: list[Line] = (),
    on: date = date(2030, 1, 1),
):
    return "paid"


@tool(schema={"type": "object", "properties": {"rate": {"type": "number"}}})
def raw(rate):
    return "paid"


def policy(require):
    return f"""
    name: bank
    initial: open
    tools: [look, pay, raw]
    states: {{open: {{accepting: true}}}}
    facts:
      account: {{from: look}}
    rules:
      only: {{tools: [pay], require: "{require}"}}
      raw: {{tools: [raw], require: args.rate / 1000.0 <= 1.0}}
    """


@pytest.mark.parametrize(
    ("require", "step", "fate"),
    [
        ("args.amount <= double(account.balance)", call(pay, amount="50000.00"), "forbidden"),
        ("args.amount <= double(account.balance)", call(pay, amount="95.00"), "succeeded"),
        ("args.amount <= double(account.balance)", call(pay, amount=50), "succeeded"),
        ("args.amount <= 100", call(pay), "succeeded"),
        ("args.amount != 0", call(pay, amount="0"), "forbidden"),
        ("args.lines[0].price != 0", call(pay, lines=[{"price": "0.0"}]), "forbidden"),
        ("args.rate * 1.01 <= 100.0", call(pay, rate=10), "succeeded"),
        ("args.rate * 1.01 <= 100.0", call(pay), "succeeded"),
        ("args.rate / 1000 <= 1", call(pay, rate=1999), "forbidden"),
        ("round(args.rate + 0.2, 2) <= 0.3", call(pay, rate=0.1), "succeeded"),
        ("true", call(raw, rate=1000), "succeeded"),
        ("true", call(raw, rate=1999), "forbidden"),
    ],
)
async def test_a_verdict_does_not_depend_on_how_a_number_is_written(
    chat, task_file, require, step, fate
):
    chat.play([call(look), step, DONE])
    outcome = await chat.agent(tools=[look, pay, raw], task=task_file(policy(require))).run("Go.")
    assert fates(outcome) == ["succeeded", fate]


@pytest.mark.parametrize(
    ("require", "cause"),
    [
        ("args.amount <= account.balance", r"Decimal in a result is text. Write double"),
        ("account.balance != 0", "Decimal in a result is text"),
        ("account.status != 'Frozen'", "can never be 'Frozen'. Did you mean 'frozen'"),
        ("!(account.status in ['frozen', 'closed'])", "can never be 'closed'"),
        ("states.bank != 'opn'", "can never be 'opn'. Did you mean 'open'"),
        ("args.on != timestamp('2030-01-01T00:00:00Z')", "a date in JSON is text"),
        ("args.on > now", "a date in JSON is text"),
        ("now - account.opened > duration('1h')", "Write timestamp"),
        ("args.rate != 'all'", "joins a number with a text"),
        ("args.rate", "must be true or false, and is a number"),
        ("account.status.matches('[')", "is not valid. Write the pattern"),
        ("args.on != None", "Write null"),
        (r"account.status == '\ud800'", "half of a character"),
    ],
)
def test_a_comparison_that_cannot_be_right_is_refused(chat, task_file, require, cause):
    with pytest.raises(MachineError, match=rf"yaml:8: .*{cause}"):
        chat.agent(tools=[look, pay, raw], task=task_file(policy(require)))
