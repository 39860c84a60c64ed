"""What is worked out once for an agent's first request must be right for its later ones."""

import json

import pytest

from tests.support.shop import PAY, play
from turnstate.testing import say
from turnstate.transport.aiohttp_client import AiohttpClient
from turnstate.transport.client import BodyEncoder


@pytest.mark.parametrize("later", [["a", "b", "c"], ["x", "b", "c"], ["b"], ["c", "d"], []])
def test_a_history_is_encoded_as_it_is_whatever_came_before(later):
    encoder = BodyEncoder("input")
    for history in (["a", "b"], later):
        body = {"model": "m", "input": history}
        assert json.loads(encoder.encode(body, lambda: ([], []))) == body


@pytest.mark.parametrize("name", ["cookie", "traceparent", "tracestate", "baggage"])
async def test_a_header_of_one_request_is_not_sent_again(chat, shop, monkeypatch, name):
    send = AiohttpClient.send

    def marking_the_first(client, request, **options):
        if not chat.requests:
            request.headers[name] = "first=only"
        return send(client, request, **options)

    monkeypatch.setattr(AiohttpClient, "send", marking_the_first)
    await play(chat, [PAY, say("Paid.")], tools=shop.tools)
    assert [request.headers.get(name) for request in chat.requests] == ["first=only", None]


async def test_a_cookie_of_the_users_own_goes_with_every_request(model, shop):
    await play(model, [PAY, say("Paid.")], tools=shop.tools, headers={"Cookie": "session=abc"})
    assert [request.headers.get("cookie") for request in model.requests] == ["session=abc"] * 2
