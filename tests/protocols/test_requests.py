"""What goes out: schemas and histories that the servers take."""

import json
import struct
import typing
from typing import Annotated, Literal

import httpx2
import pytest
from pydantic import BaseModel, Field

from tests.support.recordings import each_recording
from turnstate import Media, UsageError, tool
from turnstate.testing import PROTOCOLS, ScriptedModel, call, end_with, item, say
from turnstate.testing.wire import WIRES

DONE = say("Done.")
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def fields(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def with_schema(schema):
    return tool(name="odd", effect="read", schema=schema)(lambda **arguments: arguments)


def shown(request):
    declared = (declared := request.body["tools"][0]).get("function", declared)
    return declared.get("parameters") or declared["input_schema"]


SCHEMAS = {
    "definitions": (fields(a={"$ref": "#/definitions/A"}) | {"definitions": {"A": NUMBER}}, 1, "x"),
    "pointer": (fields(b=NUMBER, a={"$ref": "#/properties/b"}), 1, "x"),
    "escaped": (fields(a={"$ref": "#/$defs/x~1y%20z"}) | {"$defs": {"x/y z": NUMBER}}, 1, "x"),
    "anchor": (fields(a={"$ref": "#n"}) | {"$defs": {"N": NUMBER | {"$anchor": "n"}}}, 1, "x"),
    "id": (fields(a={"$ref": "urn:n"}) | {"$defs": {"N": NUMBER | {"$id": "urn:n"}}}, 1, "x"),
    "root": (fields(n=NUMBER, a={"$ref": "#"}) | DRAFT_7, {"a": {"n": 1}}, {"a": {"n": "x"}}),
    "from root": ({"$ref": "#/definitions/A", "definitions": {"A": fields(a=NUMBER)}}, 1, "x"),
    "tuple": (fields(a={"type": "array", "items": [NUMBER, TEXT]}), [1, "x"], ["x", 1]),
    "draft 4": (fields("a", a=NUMBER | {"minimum": 0, "exclusiveMinimum": True}), 1, 0),
    "mixed": (fields(b={"minimum": 0, "exclusiveMinimum": True}, a={"const": 1}) | DRAFT_7, 1, 2),
    "needs": (fields(a={"dependencies": {"x": ["y"]}}), {"x": 1, "y": 1}, {"x": 1}),
    "slow": (fields(a=TEXT | {"pattern": "^(a|aa)+$"}), "aaa", "a" * 200 + "!"),
    "no items": (fields(a={"type": "array"}), [1, "x"], 5),
    "true": (fields(a=NUMBER, b=True, c=False), 1, "x"),
    "union": ({"oneOf": [fields("a", a=NUMBER), fields("b", b=TEXT)]}, 1, "x"),
    "all of": ({"allOf": [fields("a", a=NUMBER), fields(a={"maximum": 5})]}, 1, 6),
    "odd name": (fields(a=fields(["$top[]"], **{"$top[]": NUMBER})), {"$top[]": 1}, {}),
    "ecma": (fields(a=TEXT | {"pattern": r"^\p{L}+$"}), "Åse", "Åse\n"),
    "python": (fields(a=TEXT | {"pattern": r"\A(?P<x>a)\Z"}), "a", "b"),
    "ecma names": (
        fields(a={"patternProperties": {r"^\p{Lu}": NUMBER}, "additionalProperties": False}),
        {"Å": 1},
        {"å": 1},
    ),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("kind", SCHEMAS)
async def test_a_schema_is_accepted_and_the_real_one_is_enforced(protocol, kind):
    schema, good, bad = SCHEMAS[kind]
    with ScriptedModel(protocol, [call("odd", a=good), call("odd", a=bad), DONE]) as model:
        outcome = await model.agent(tools=[with_schema(schema)]).run("Go.")
    assert [each.state for each in outcome.calls] == ["succeeded", "invalid"], outcome.explanation
    sent = shown(model.requests[0])
    assert "a" in sent["properties"] and ("$ref" in json.dumps(sent)) == (kind == "root")


@pytest.mark.parametrize(
    ("protocol", "kind", "words"),
    [
        ("messages", "odd name", 'further properties\\": {\\"$top[]'),
        ("messages", "union", 'oneOf\\": [{'),
        ("chat", "ecma", "p{L}"),
        ("ollama", "all of", 'maximum\\": 5'),
    ],
)
async def test_what_a_server_does_not_take_is_said_in_words(protocol, kind, words):
    with ScriptedModel(protocol, [DONE]) as model:
        await model.agent(tools=[with_schema(SCHEMAS[kind][0])]).run("Go.")
    assert words in json.dumps(shown(model.requests[0]))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (fields(a={"$ref": "#/definitions/gone"}), "refers to #/definitions/gone"),
        (fields(a=TEXT | {"pattern": "("}), "broken pattern"),
    ],
)
def test_a_schema_that_cannot_be_used_names_the_cause(chat, schema, cause):
    with pytest.raises(UsageError, match=cause):
        chat.agent(tools=[with_schema(schema)])


class Card(BaseModel):
    kind: Literal["card"]
    digits: Annotated[str, Field(max_length=4)]


class Cash(BaseModel):
    kind: Literal["cash"]


async def test_ollama_is_sent_only_what_it_keeps():
    def pay(way: Annotated[Card | Cash, Field(discriminator="kind")]):
        return "paid"

    with ScriptedModel("ollama", [DONE]) as model:
        await model.agent(tools=[pay]).run("Go.")
    card, cash = (x["properties"] for x in shown(model.requests[0])["properties"]["way"]["anyOf"])
    assert (card["kind"]["enum"], cash["kind"]["enum"]) == (["card"], ["cash"])
    assert card["digits"] == {"type": "string", "description": '{"maxLength": 4}'}


class Address(typing.TypedDict):
    city: str
    floor: typing.NotRequired[int]


async def test_the_signatures_that_people_write(chat):
    def ship(to: list[Address] | None, note: str = None):  # noqa: RUF013
        return [to, note]

    script = [call(ship, to=[{"city": "Oslo"}], note=None), call(ship, to=[{"floor": 1}])]
    chat.play([*script, say('{"city": "Oslo"}')])
    outcome = await chat.agent(tools=[ship], output=Address).run("Go.")
    assert [each.result for each in outcome.calls] == [[[{"city": "Oslo"}], None], None]
    assert outcome.output == {"city": "Oslo"} and outcome.calls[0].undone == []


@tool(effect="read")
def echo(word: str = "") -> str:
    return word


def with_id(protocol, word):
    head = {"name": "echo", "input": {"word": word}, "type": "tool_use", "id": "functions.echo:0"}
    if protocol == "messages":
        return end_with("tool_use", item(head))
    arguments = json.dumps(head["input"])
    return item({"type": "function_call", "call_id": "c", "name": "echo", "arguments": arguments})


@pytest.mark.parametrize("protocol", ["messages", "responses"])
async def test_an_id_that_comes_again_in_a_later_message(protocol, tmp_path):
    with ScriptedModel(
        protocol, [x for word in "abc" for x in (with_id(protocol, word), DONE)]
    ) as model:
        agent = model.agent(tools=[echo], store=tmp_path / "runs.db")
        assert all([(await agent.run("Go.", conversation="c")).ok for _ in range(3)])
    assert model.requests[-1].results == ["a", "b", "c"]
    earlier = model.requests[-3].history
    assert model.requests[-1].history[: len(earlier)] == earlier


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_blank_text_and_an_illegal_name_do_not_go_back(protocol):
    with ScriptedModel(protocol, [say("\n\n") + call("look up!" * 20), DONE]) as model:
        outcome = await model.agent(tools=[echo]).run("Go.")
    assert outcome.ok and "look_up_look" in str(model.requests[1].history)


def png(width, padding=0):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, 10)
    return Media.from_bytes(header + bytes(16 + padding), "image/png")


@pytest.mark.parametrize(
    ("protocol", "image", "limit"),
    [
        ("messages", lambda: png(8001), "8,000 pixels on a side"),
        ("messages", lambda: png(10, 8 * 2**20), "7.5 MiB"),
        ("responses", lambda: png(10, 21 * 2**20), "20 MiB"),
        ("chat", lambda: png(10, 21 * 2**20), "20 MiB"),
    ],
)
async def test_an_image_over_the_limit(protocol, image, limit):
    def shoot():
        return [image(), png(8000)]

    with ScriptedModel(protocol, [call(shoot), DONE]) as model:
        agent = model.agent(tools=[shoot])
        assert (await agent.run("Go.")).ok
        with pytest.raises(UsageError, match=limit):
            await agent.run(["Look.", image()])
    sent = json.dumps(model.requests[1].history)
    assert f"limit of {limit}" in sent and png(8000).base64 in sent and len(sent) < 2000


@pytest.mark.parametrize("written_for", PROTOCOLS)
async def test_a_history_of_another_protocol_is_refused(written_for):
    with ScriptedModel(written_for, [call(echo), DONE]) as model:
        history = (await model.agent(tools=[echo]).run("Go.")).history
        assert (await model.agent().run("More.", history=history)).ok
    for protocol in {*PROTOCOLS} - {written_for}:
        with (
            ScriptedModel(protocol) as other,
            pytest.raises(UsageError, match=f"on '{written_for}'"),
        ):
            await other.agent().run("More.", history=history)


USER = {"role": "user", "content": "Hi."}


@pytest.mark.parametrize(
    ("protocol", "body", "cause"),
    [
        ("messages", {"messages": [USER | {"content": " "}]}, "blank"),
        ("messages", {"tools": [{"name": "a b", "input_schema": fields()}]}, "no legal name"),
        ("messages", {"tools": [{"name": "a", "input_schema": fields(**{"$": {}})}]}, "named"),
        ("messages", {"tools": [{"name": "a", "input_schema": fields() | {"anyOf": []}}]}, "root"),
        (
            "responses",
            {"tools": [{"type": "function", "name": "a", "parameters": SCHEMAS["no items"][0]}]},
            "no items",
        ),
        ("ollama", {"tools": [{"function": {"parameters": fields(a=True)}}]}, "no object"),
    ],
)
def test_the_scripted_model_rejects_what_the_vendor_does(protocol, body, cause):
    with ScriptedModel(protocol) as model, httpx2.Client(trust_env=False) as client:
        url = model.base_url.removesuffix("/v1") + model.wire.path
        usual = {model.wire.history_field: [USER], "max_tokens": 9}
        assert client.post(url, json=usual).status_code == 200
        assert client.post(url, json=usual | body).status_code == 400
        assert cause in model.rejections[0]


@each_recording()
def test_the_scripted_model_accepts_what_the_vendor_did(path):
    recording = json.loads(path.read_bytes())
    wire, held = WIRES[recording["protocol"]], {}
    for exchange in (
        recording["exchanges"] if recording["vendor"] in ("openai", "anthropic") else ()
    ):
        body = exchange["request"]
        if exchange["status"] == 200 and body and wire.history_field in body:
            history = held.get(body.get("previous_response_id"), []) + body[wire.history_field]
            assert wire.check(body | {wire.history_field: history}) is None
            if exchange["content_type"].startswith("application/json"):
                response = json.loads(exchange["body"])
                held[response["id"]] = history + response.get("output", [])
