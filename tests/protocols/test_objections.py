"""Servers that turn down something that turnstate added."""

import json

import pytest
from pydantic import BaseModel

from turnstate import Agent, Limits, Model, tool
from turnstate.protocols.faults import read_fault
from turnstate.protocols.model_spec import Route
from turnstate.testing import ScriptedModel, call, http_error, raw, say, think, truncate
from turnstate.transport.sdk import SdkConnection

DONE, OSLO = say("Done."), say('{"name": "Oslo"}')
QUICK = Limits(backoff_seconds=0)


class City(BaseModel):
    name: str


@tool(effect="read")
def find(query: str, limit: int = 5) -> str:
    return "found"


def agents(server, **settings):
    """Two that share a model."""
    model = Model(server.name, base_url=server.base_url, params=settings.pop("params", None))
    return [Agent(model, **{"limits": QUICK, **settings}) for _ in range(2)]


@pytest.fixture
def route(monkeypatch):
    """Take the loopback server for a vendor's."""
    built = SdkConnection.__init__

    def take_for(route):
        def build(self, *arguments):
            built(self, *arguments)
            self.route = route

        monkeypatch.setattr(SdkConnection, "__init__", build)

    return take_for


@pytest.mark.parametrize(
    ("protocol", "like", "script", "settings", "objections"),
    [
        ("messages", "bedrock", [OSLO], {"tools": [find], "output": City}, 1),
        ("messages", "bedrock", [OSLO], {"output": City}, 1),
        ("chat", "vllm", [DONE], {}, 1),
        ("chat", "groq", [DONE], {}, 1),
        ("chat", "groq", [say("Oslo"), OSLO] * 2, {"tools": [find], "output": City}, 2),
        ("chat", "deepseek", [OSLO], {"output": City}, 1),
        ("chat", "mistral", [call(find, query="a"), say(""), DONE], {"tools": [find]}, 1),
        ("chat", "azure", [DONE], {"tools": [find]}, 1),
    ],
)
async def test_an_objection_is_met_and_paid_for_once(protocol, like, script, settings, objections):
    with ScriptedModel(protocol, script, objects_like=like) as server:
        for agent in agents(server, **settings):
            outcome = await agent.run("Go.")
            assert outcome.ok, outcome.explanation
            assert len(server.objections) == objections
        assert ("Give your final answer as JSON" in str(server.requests[-1].body)) == (
            "output" in settings
        )


async def test_all_of_bedrocks_objections_at_once(route):
    route(Route(cache_mark="request"))
    script = [call(find, query=3), OSLO]
    with ScriptedModel("messages", script, objects_like="bedrock") as server:
        outcome = await server.agent(tools=[find], output=City).run("Go.")
    assert (outcome.output, len(server.objections)) == (City(name="Oslo"), 3)
    assert outcome.calls[0].state == "invalid"
    assert '"name"' in server.requests[-1].body["system"]


async def test_a_cloud_route_marks_the_last_block_for_the_cache(route):
    route(Route(cache_mark="block"))
    with ScriptedModel("messages", [call(find, query="a"), DONE]) as server:
        outcome = await server.agent(tools=[find]).run("Go.")
    for request in server.requests:
        assert json.dumps(request.body).count("cache_control") == 1
        assert "cache_control" in request.history[-1]["content"][-1]
    assert "cache_control" not in json.dumps(outcome.history)


@pytest.mark.parametrize(
    ("protocol", "like", "settings", "state"),
    [
        ("chat", "vllm", {"limits": Limits(output_tokens=8192)}, "incomplete"),
        ("chat", "groq", {"params": {"max_tokens": 8192}}, "incomplete"),
        ("chat", "mistral", {"params": {"stream_options": {"include_usage": True}}}, "failed"),
        ("chat", "deepseek", {"params": {"response_format": {"type": "json_schema"}}}, "failed"),
        ("messages", "bedrock", {"tools": [tool(vendor={"strict": True})(lambda: 1)]}, "failed"),
    ],
)
async def test_what_the_user_set_is_not_dropped(protocol, like, settings, state):
    for each in settings.get("tools", ()):
        each.__name__ = "own"
    with ScriptedModel(protocol, [DONE], objects_like=like) as server:
        outcome = await agents(server, **settings)[0].run("Go.")
    assert (outcome.state, len(server.objections)) == (state, 1)


async def test_a_concession_that_did_not_help_is_not_remembered(chat):
    chat.play(
        [http_error(400, "stream_options is odd, and so is the rest."), http_error(400), DONE]
    )
    first, second = agents(chat)
    assert [(await x.run("Go.")).state for x in (first, second)] == ["failed", "completed"]
    assert ["stream_options" in x.body for x in chat.requests] == [True, False, True]


async def test_one_servers_objection_is_not_remembered_of_another(chat):
    with ScriptedModel("chat", [DONE], objects_like="vllm") as small:
        earlier = await small.agent().run("Go.")
    chat.play([DONE])
    first, second = agents(chat)
    assert (await first.run("More.", after=earlier)).ok and (await second.run("Go.")).ok
    assert chat.requests[-1].body["max_tokens"] == 8192


async def test_a_long_prompt_does_not_cramp_later_runs():
    with ScriptedModel("chat", [DONE], objects_like="vllm") as server:
        first, second = agents(server)
        assert (await first.run("word " * 6000)).ok and (await second.run("Hello.")).ok
        assert [request.body["max_tokens"] for request in server.requests] == [512, 4096]
        assert (await first.run("word " * 8000)).state == "incomplete"
        server.play([truncate(DONE)])
        assert (await second.run("Hello.")).state == "incomplete" and len(server.requests) == 1


@pytest.mark.parametrize(
    ("words", "cap"),
    [
        (
            "'max_tokens' is too large: 8192. This model's maximum context length is 8192 tokens "
            "and your request has 300 input tokens (8192 > 8192 - 300).",
            4096,
        ),
        (
            "maximum context length is 8,192 tokens. However, you requested about 15192 tokens "
            "(7000 of text input, 8192 in the output).",
            1192,
        ),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 30 `inputs` tokens", 2048),
        ("Error code: 400 - max_tokens is too large", 4096),
        ("input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000", 1000),
    ],
)
async def test_the_cap_that_follows_from_a_servers_words(chat, words, cap):
    chat.play([http_error(400, words), DONE])
    assert (await chat.agent().run("Go.")).ok
    assert chat.requests[-1].body["max_tokens"] == cap


@pytest.mark.parametrize("removed", [None, {"type": "json_object"}])
async def test_without_the_format_the_schema_is_in_the_instructions(chat, route, removed):
    route(Route())
    chat.play([OSLO])
    assert (await chat.agent(output=City, params={"response_format": removed}).run("Go.")).ok
    (request,) = chat.requests
    assert request.body.get("response_format") == removed and '"name"' in str(request.history[0])


async def test_thinking_that_is_bound_to_other_instructions_is_left_out(tmp_path):
    bound = http_error(400, "Invalid signature in thinking block. It is bound to a different one.")
    looks = [think(word) + call(find, query=word) for word in ("one", "two")]
    script = [looks[0], think("then") + DONE, bound, looks[1], DONE, DONE, bound, bound]
    with ScriptedModel("messages", script) as server:
        agent = server.agent(tools=[find], store=tmp_path / "runs.db")
        outcomes = [await agent.run("Go.", conversation="c") for _ in range(4)]
    assert [outcome.state for outcome in outcomes] == [*["completed"] * 3, "failed"]
    sent = [
        [x for x in ("one", "then", "two") if f"signed:{x}" in str(r.history)]
        for r in server.requests
    ]
    assert sent == [[], ["one"], ["one", "then"], [], ["two"], ["two"], ["two"], []]
    assert "signed:one" in str(outcomes[0].history)


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        ({"message": "Wait.", "details": [{"retryDelay": "34s"}]}, 34),
        ({"message": "Please try again in 1m2.5s."}, 62.5),
        ({"message": "Please try again in 250ms."}, 0.25),
        ({"message": "Please retry after 6 seconds."}, 6),
        ({"message": "Please try again in a while."}, None),
        ({"message": "No.", "metadata": {"raw": '{"error": {"message": "Retry in 3s"}}'}}, 3),
    ],
)
async def test_a_delay_in_the_body(chat, error, seconds):
    chat.play([raw(json.dumps([{"error": error}]), content_type="application/json", status=429)])
    outcome = await chat.agent(limits=Limits(retries=0)).run("Go.")
    assert outcome.turns[0].error.retry_after == seconds


@pytest.mark.parametrize(
    ("cause", "state"),
    [
        ('{"error": {"message": "prompt is too long: 9 tokens"}}', "incomplete"),
        ({"error": {"message": "No.", "code": "content_filter"}}, "refused"),
        ("At most one image.", "failed"),
    ],
)
async def test_the_cause_behind_a_gateway(chat, cause, state):
    body = {
        "error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": cause}}
    }
    chat.play([raw(json.dumps(body), content_type="application/json", status=400)])
    outcome = await chat.agent().run("Go.")
    assert outcome.state == state and "Provider returned error: " in outcome.explanation


@pytest.mark.parametrize(
    "words",
    [
        "Please reduce the length of the messages or completion.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "The model is loaded with context length of only 4096 tokens, which is not enough.",
        "Your request exceeded model token limit: 262144",
        "Range of input length should be [1, 129024]",
        "prompt token count of 130000 exceeds the limit of 128000",
    ],
)
def test_the_words_for_an_overflow(words):
    assert read_fault({"message": words}, 400).is_context_overflow


async def test_tools_that_need_the_other_protocol(chat):
    chat.play([http_error(400, "To use function tools, use /v1/responses or set no reasoning.")])
    assert "Name the model openai:scripted" in (await chat.agent().run("Go.")).explanation


@pytest.mark.parametrize(
    "pulse", ["data: : keepalive\n\n", "data: ping\n\n", 'data: "keep-alive"\n\n', "data: :\n"]
)
async def test_a_keep_alive_in_any_wrapping(chat, pulse):
    frame = json.dumps({"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}]})
    chat.play([raw(f"{pulse}data: {frame}\n\n{pulse}data: [DONE]\n\n")])
    assert (await chat.agent(limits=Limits(retries=0)).run("Go.")).output == "Hi."
