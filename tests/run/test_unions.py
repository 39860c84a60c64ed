"""A bad member of a union never passes as another one."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tests.support.shop import play
from turnstate import Runs, UsageError, tool
from turnstate.testing import call, say


class Flight(BaseModel):
    price: int


class NoFlight(BaseModel):
    pass


class Approve(BaseModel):
    reason: str


class Reject(BaseModel):
    reason: str


class Cat(BaseModel):
    pet: Literal["cat"]


class Dog(BaseModel):
    pet: Literal["dog"]


def answer(value):
    return say(json.dumps({"value": value}))


def named(kind, **data):
    return {"kind": kind, "data": data}


@pytest.mark.parametrize("bad", [named("Flight", price="$350"), {"price": 350}, named("Bus")])
async def test_a_bad_member_is_repaired(model, bad):
    script = [answer(bad), answer(named("Flight", price=350))]
    outcome = await play(model, script, output=Flight | NoFlight)
    assert (outcome.output, len(model.requests)) == (Flight(price=350), 2)
    assert "NoFlight" in json.dumps(model.requests[0].body)


async def test_the_member_survives_the_store_and_an_outer_agent(chat, ollama, tmp_path):
    ollama.play([answer(verdict := named("Reject", reason="Fraud."))])
    judge = ollama.agent(output=Approve | Reject, store=tmp_path / "db")
    stored = await judge.runs.get((await judge.run("Judge.")).run_id)
    assert (type(stored.output), stored.to_dict()["output_kind"]) == (Reject, "Reject")
    script = [call("judge", prompt="Judge."), say("Done.")]
    assert (await play(chat, script, tools=[judge.as_tool("judge")])).receipts[0].result == verdict


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Approve | Reject | None, None, None),
        (Approve | Reject | None, named("Reject", reason=""), Reject(reason="")),
        (list[Approve | Reject], [named("Reject", reason="")], [Reject(reason="")]),
        (list[Flight] | list[NoFlight], {"kind": "list[NoFlight]", "data": [{}]}, [NoFlight()]),
        # Where the JSON says which member it is, nothing is added.
        (Flight | None, {"price": 1}, Flight(price=1)),
        (Flight | str, "None left.", "None left."),
        (Cat | Dog | str, {"pet": "dog"}, Dog(pet="dog")),
        (Annotated[Cat | Dog, Field(discriminator="pet")], {"pet": "dog"}, Dog(pet="dog")),
    ],
)
async def test_forms_of_union(chat, kind, value, expected):
    assert (await play(chat, [answer(value)], output=kind)).output == expected


async def test_a_union_inside_a_class_or_among_a_tools_parameters(chat):
    class Search(BaseModel):
        found: Flight | NoFlight

    @tool
    def book(found: Flight | NoFlight):
        return type(found).__name__

    bad = {"found": {"price": "$350"}}
    assert (await play(chat, [say(json.dumps(bad))], output=Search)).state == "rejected"
    script = [call(book, bad), call(book, found={}), say("Done.")]
    assert [x.result for x in (await play(chat, script, tools=[book])).calls] == [None, "NoFlight"]


def test_members_that_nothing_could_tell_apart_are_refused(chat):
    class Review(BaseModel):
        verdict: Approve | Reject

    with pytest.raises(UsageError, match="Literal"):
        chat.agent(output=Review)


class Flights(BaseModel):
    found: list[Flight] | list[NoFlight]


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (list[Flight] | NoFlight, answer({"price": 5})),
        (Flights, say('{"found": [{"price": "cheap"}]}')),
    ],
)
async def test_a_bad_list_does_not_pass_as_another_member(chat, output, text):
    assert (await play(chat, [text], output=output)).state == "rejected"


class Strict(BaseModel):
    reason: str = Field("none", min_length=3)


@pytest.mark.parametrize("union", [list[Approve] | list[Reject], Approve | Strict])
def test_members_that_differ_in_nothing_that_a_model_writes(chat, union):
    class Review(BaseModel):
        verdict: union

    with pytest.raises(UsageError, match="same fields"):
        chat.agent(output=Review)


async def test_members_inside_a_list_keep_their_names_for_an_outer_agent(chat, ollama):
    named = [{"kind": kind, "data": {"reason": "r"}} for kind in ("Approve", "Reject")]
    ollama.play([answer(named)])
    judge = ollama.agent(output=list[Approve | Reject]).as_tool("judge")
    outcome = await play(chat, [call("judge", prompt="Judge."), say("Done.")], tools=[judge])
    assert outcome.receipts[0].result == named


async def test_runs_takes_an_output_type_as_an_agent_does(chat, durable):
    outcome = await play(chat, [say('{"price": 5}')], output=Flight, store=durable)
    assert (await Runs(durable, Flight).get(outcome.run_id)).output == Flight(price=5)
