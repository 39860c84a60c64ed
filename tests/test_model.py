"""An agent is a policy plus a `Model`."""

import pytest

from tests.support.shop import PAY
from turnstate import Agent, Model, UsageError
from turnstate.testing import say


async def test_a_model_goes_where_its_name_goes(model, shop):
    model.play([PAY, say("Paid.")])
    own = Model(
        model.name,
        base_url=model.base_url,
        api_key="my-key",
        params={"temperature": 0.5},
        headers={"X-Team": "shop"},
    )
    outcome = await Agent(own, tools=shop.tools).run("Pay.")
    assert (outcome.output, outcome.model) == ("Paid.", model.name)
    for request in model.requests:
        assert (request.body["temperature"], request.headers["x-team"]) == (0.5, "shop")
        assert "my-key" in str(request.headers)


async def test_agents_that_share_a_model_keep_their_own_tools(responses, shop):
    responses.play([say("Hi")])
    params = {"tools": [{"type": "file_search"}]}
    shared = Model(responses.name, base_url=responses.base_url, params=params)
    for tools in ([{"type": "web_search"}], [shop.pay]):
        await Agent(shared, tools=tools).run("Hi")
    sent = [[tool["type"] for tool in request.body["tools"]] for request in responses.requests]
    assert sent == [["web_search", "file_search"], ["function", "file_search"]]


def test_it_shows_its_name_and_no_key():
    model = Model("openai:gpt-5", api_key="my-key")
    assert (model.protocol, model.name) == ("responses", "gpt-5")
    assert repr(model) == "Model('responses:gpt-5')"


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen3", {}, "PROTOCOL:NAME"),
        ("chat:m", {"base_url": "localhost"}, "whole URL"),
        ("chat:m", {"params": {"messages": []}}, "manages that field"),
        ("chat:m", {"server_state": "thread"}, "no server_state"),
    ],
)
def test_a_mistake_is_refused_when_it_is_made(name, settings, cause):
    with pytest.raises(UsageError, match=cause):
        Model(name, **settings)


def test_a_setting_of_the_model_has_one_place():
    with pytest.raises(UsageError, match=r"pass api_key= to Model"):
        Agent(Model("chat:m"), api_key="another")
