"""A private name of another package that has gone is an error, and never passed over."""

import logging
import tomllib
from importlib.metadata import version

import aiohttp
import httpx2
import openai
import pytest
from aiohttp.client_proto import ResponseHandler

from tests.support.paths import ROOT
from tests.support.shop import play
from turnstate import Model, UsageError
from turnstate.support.credentials import certain, hide_in_logs_of
from turnstate.testing import say


@pytest.mark.parametrize("package", ["aiohttp", "httpx2"])
def test_no_release_after_the_tested_one_is_allowed(package):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    major, minor = map(int, version(package).split(".")[:2])
    assert next(x for x in needs if x.startswith(package)).endswith(f",<{major}.{minor + 1}")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (aiohttp.TCPConnector, "_factory"),
        (ResponseHandler, "_payload"),
        (ResponseHandler, "_reading_paused"),
    ],
)
async def test_a_part_of_aiohttp_is_gone(model, monkeypatch, kind, name):
    def without_it(self, *args, **settings):
        make(self, *args, **settings)
        delattr(self, name)

    make = kind.__init__
    monkeypatch.setattr(kind, "__init__", without_it)
    outcome = await play(model, [say("Hi")])
    assert (outcome.state, model.requests) == ("failed", [])
    assert f"aiohttp {version('aiohttp')}, which lacks" in outcome.explanation
    assert name in outcome.explanation


@pytest.mark.parametrize("name", ["_transport", "_mounts", "_pool", "_connections", "_requests"])
def test_a_part_of_httpx2_is_gone(name):
    client = httpx2.AsyncClient()
    for owner in (client, client._transport, client._transport._pool):
        vars(owner).pop(name, None)
    with pytest.raises(UsageError, match=f"httpx2 {version('httpx2')}, which lacks .*{name}"):
        Model("ollama:m", client=client)


def test_an_sdk_may_rename_its_http_client_but_not_hide_it():
    client = openai.AsyncOpenAI(api_key="k")
    client._renamed = vars(client).pop("_client")
    pool = client._renamed._transport._pool
    Model("chat:m", client=client)
    assert client._renamed._transport._pool is not pool
    del client._renamed
    with pytest.raises(UsageError, match=f"openai {version('openai')}, which lacks"):
        Model("chat:m", client=client)


def test_an_sdks_logger_is_found_under_any_name(caplog):
    hide_in_logs_of(type("Client", (), {"__module__": "sdk._renamed"})())
    with certain("my-secret").hidden_in_logs():
        logging.getLogger("sdk._renamed").warning("Sending %s", "my-secret")
    assert caplog.messages == ["Sending [the key]"]
