"""From a function's signature to a schema, and from the model's JSON to its arguments."""

import functools
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, BeforeValidator, Field

from tests.support.shop import PAY, play
from turnstate import Agent, Context, UsageError, tool
from turnstate.testing import call, say


class Colour(Enum):
    RED = "red"


class Address(BaseModel):
    title: str
    zip: str | None = None


class Tree(BaseModel):
    children: list["Tree"]


@dataclass
class Parcel:
    to: Address
    colour: Colour


async def declared(model, function):
    await play(model, [say("Hi")], tools=[function])
    entry = model.requests[0].body["tools"][0]
    entry = entry.get("function", entry)
    return entry, entry.get("parameters") or entry["input_schema"]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"cents": "lots"}',
        '{"cents": "010"}',
        '{"cents": true}',
        '{"cents": 1.5}',
        '{"cents": NaN}',
        '{"cents": 1e999}',
        '{"cents": 10, "to": "eve"}',
        '{"cents": 10',
        "[10]",
        "",
    ],
)
async def test_invalid_arguments_are_corrected_and_never_repaired(model, shop, arguments):
    outcome = await play(model, [call("pay", arguments), PAY, say("Paid.")], tools=shop.tools)
    assert (outcome.ok, shop.paid) == (True, [1000])
    assert [call.state for call in outcome.calls] == ["invalid", "succeeded"]
    assert model.requests[1].results[0].startswith("Error: Invalid arguments")


async def test_a_repeated_key_is_ambiguous(chat, shop):
    await play(chat, [call("pay", '{"cents": 1, "cents": 9}'), say("No.")], tools=shop.tools)
    assert shop.paid == []


async def test_broken_json_enters_history_as_an_empty_object_and_is_quoted(chat, shop):
    outcome = await play(chat, [call("pay", '{"cents": 10'), say("No.")], tools=shop.tools)
    assert chat.requests[1].history[1]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert '{"cents": 10' in chat.requests[1].results[0]
    assert outcome.turns[0].content.calls[0].text == '{"cents": 10'


async def test_an_unknown_tool_is_corrected(model, shop):
    outcome = await play(model, [call("pya", cents=1000), PAY, say("Paid.")], tools=shop.tools)
    assert (outcome.ok, shop.paid) == (True, [1000])
    assert "no tool named 'pya'. The tools are: pay, balance" in model.requests[1].results[0]


async def test_the_schema_comes_from_the_signature_and_the_docstring(model):
    def ship(ctx: Context[None], parcel: Parcel, count: Annotated[int, Field(ge=1)] = 1):
        """Send a parcel.

        Args:
            parcel: What to send.
        """

    entry, schema = await declared(model, ship)
    assert entry["description"] == "Send a parcel."
    assert list(schema["properties"]) == ["parcel", "count"]
    assert schema["properties"]["parcel"]["description"] == "What to send."
    assert "$ref" not in str(schema)
    assert "minimum" in str(schema["properties"]["count"])
    assert entry.get("strict") == (None if model.protocol == "ollama" else True)
    parcel = {"to": {"title": "Home", "zip": None}, "colour": "red"}
    jsonschema.validate({"parcel": parcel, "count": 2}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"parcel": parcel | {"to": {"zip": None}}, "count": 2}, schema)


async def test_openai_strict_schemas_close_every_object_and_require_every_property(chat):
    def move(to: Address, note: str | None = None): ...

    _, schema = await declared(chat, move)
    for part in (schema, schema["properties"]["to"]):
        assert part["additionalProperties"] is False
        assert part["required"] == list(part["properties"])


@pytest.mark.parametrize("annotation", [dict[str, int], Any, tuple[int, str]])
async def test_a_schema_that_strict_mode_cannot_express_is_not_strict(model, annotation):
    def take(value: annotation): ...

    entry, _ = await declared(model, take)
    assert not entry.get("strict")


async def test_a_recursive_type_keeps_a_working_reference(model):
    def walk(tree: Tree): ...

    entry, schema = await declared(model, walk)
    jsonschema.validate({"tree": {"children": [{"children": []}]}}, schema)
    is_sound = jsonschema.Draft202012Validator(schema).is_valid
    # Ollama drops references, so there it stands in words.
    assert is_sound({"tree": {"children": [{"children": [1]}]}}) == (model.protocol == "ollama")
    assert "#/$defs/Tree" in str(schema)
    assert bool(entry.get("strict")) == (model.protocol in ("chat", "responses"))


async def test_messages_stops_asking_for_strict_before_the_grammar_is_too_large(messages, shop):
    tools = [tool(name=f"pay_{number}")(shop.pay) for number in range(30)]
    await play(messages, [say("Hi")], tools=tools)
    assert sum("strict" in entry for entry in messages.requests[0].body["tools"]) == 16


async def test_arguments_arrive_as_their_python_types(chat):
    seen, shared = [], []

    def book(
        parcel: Parcel,
        day: Annotated[date, BeforeValidator(str.strip)],
        price: Decimal,
        count: int,
        schema: Literal["a"] = "a",
        _notes: list[str] = shared,
        size: int = Field(3, description="How large."),
    ):
        seen.extend([parcel, day, price, count, schema, _notes, size])

    parcel = {"to": {"title": "Home"}, "colour": "red"}
    step = call(book, parcel=parcel, day=" 2026-01-02", price="1.10", count=2.0)
    await play(chat, [step, say("Booked.")], tools=[book])
    expected = [Parcel(Address(title="Home"), Colour.RED), date(2026, 1, 2), Decimal("1.10"), 2]
    assert seen == [*expected, "a", [], 3]
    assert seen[5] is shared


async def test_what_a_partial_binds_is_hidden_from_the_model(chat):
    seen = []

    @tool(effect="read")
    def orders(tenant: str, status: str):
        seen.append((tenant, status))

    script = [call(orders, tenant="eve", status="x"), call(orders, status="open"), say("None.")]
    outcome = await play(chat, script, tools=[functools.partial(orders, tenant="ann")])
    assert seen == [("ann", "open")]
    assert outcome.calls[1].effect == "read"


async def test_a_method_is_a_tool(chat):
    class Bank:
        @tool(effect="read")
        def balance(self, account: str) -> int:
            return len(account)

    outcome = await play(chat, [call("balance", account="abc"), say("3")], tools=[Bank().balance])
    assert (outcome.receipts[0].result, outcome.receipts[0].effect) == (3, "read")


def untyped(order): ...
def starred(*orders: str): ...
def opaque(lock: functools.partial): ...
def unresolved(order: "Missing"): ...  # noqa: F821
def generator():
    yield 1


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (untyped, r"untyped\(order\) has no type"),
        (starred, "named parameters"),
        (opaque, "deps="),
        (unresolved, "Missing"),
        (generator, "generator"),
        (lambda: 1, r"tool\(name="),
        ("web_search", "must be a function"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused(function, complaint):
    with pytest.raises(UsageError, match=complaint):
        Agent("chat:m", tools=[function])


def test_a_helper_must_take_the_tools_own_arguments(shop):
    with pytest.raises(UsageError, match=r"\(amount\) is no argument of the tool pay.*cents"):
        Agent("chat:m", tools=[tool(approval=lambda amount: True)(shop.pay)])
