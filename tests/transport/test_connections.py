"""Keys, base URLs and clients."""

import json
import subprocess
import sys

import anthropic
import httpx2
import openai
import pytest

from tests.support.shop import play, quick
from turnstate import Agent, UsageError
from turnstate.testing import ScriptedModel, http_error, say
from turnstate.transport.ollama import url_from_host

ENVIRONMENT = {
    **dict.fromkeys(["OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID"], "leak"),
    **dict.fromkeys(["OPENAI_PROJECT_ID", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "leak"),
    **dict.fromkeys(
        ["OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"],
        "X-Team: leak\nAuthorization: leak\nuser-AGENT: leak",
    ),
}
URL_VARIABLES = {
    "responses": "OPENAI_BASE_URL",
    "chat": "OPENAI_BASE_URL",
    "messages": "ANTHROPIC_BASE_URL",
    "ollama": "OLLAMA_HOST",
}


@pytest.mark.parametrize("key", [None, "my-key"])
async def test_an_explicit_base_url_gets_nothing_from_the_environment(model, monkeypatch, key):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    assert (await play(model, [say("Hi")], api_key=key)).ok
    headers = model.requests[0].headers
    assert "leak" not in str(headers)
    assert headers.get("authorization") == (key and f"Bearer {key}")


async def test_an_explicit_base_url_gets_the_headers_that_the_sdk_requires(messages):
    await play(messages, [say("Hi")], api_key="k")
    made = httpx2.Headers(anthropic.AsyncAnthropic(api_key="k").default_headers)
    needed = {name: value for name, value in made.items() if not name.startswith("x-stainless")}
    assert needed.items() <= messages.requests[0].headers.items()


@pytest.mark.parametrize("has_key", [True, False])
async def test_the_vendors_variables_work_together(model, monkeypatch, has_key):
    monkeypatch.setenv(URL_VARIABLES[model.protocol], model.base_url)
    for name in ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"] * has_key:
        monkeypatch.setenv(name, "from-env")
    model.play([say("Hi")])
    assert (await Agent(model.name).run("Hi")).ok
    expected = "Bearer from-env" if has_key and model.protocol != "ollama" else None
    assert model.requests[0].headers.get("authorization") == expected


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
async def test_a_missing_key(vendor, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    outcome = await Agent(f"{vendor}:m").run("Hi")
    assert (outcome.state, len(outcome.turns)) == ("failed", 1)
    assert f"Set {vendor.upper()}_API_KEY" in outcome.explanation


async def test_a_key_that_the_server_quotes_is_not_kept(model):
    outcome = await play(model, [http_error(401, "Bad key sk-123456789")], api_key="sk-123456789")
    assert "sk-123456789" not in json.dumps(outcome.to_dict()) + repr(outcome.journal)


async def test_a_local_model_is_not_reached_through_a_proxy(model, monkeypatch):
    with ScriptedModel("chat") as proxy:
        monkeypatch.setenv("http_proxy", proxy.base_url)
        monkeypatch.setenv("no_proxy", "")
        assert (await play(model, [say("Hi")])).ok
    assert proxy.other_requests == []


async def test_the_users_own_client_does_not_retry_and_is_left_as_it_was(model):
    headers = {"x-team": "blue"}
    if model.protocol == "ollama":
        client = httpx2.AsyncClient(base_url=model.base_url, headers=headers)
    else:
        make = anthropic.AsyncAnthropic if model.protocol == "messages" else openai.AsyncOpenAI
        client = make(base_url=model.base_url, api_key="k", default_headers=headers, max_retries=5)
    model.play([http_error(500)])
    async with client:
        await Agent(model.name, client=client, limits=quick(retries=0)).run("Hi")
    assert [request.headers["x-team"] for request in model.requests] == ["blue"]
    assert getattr(client, "max_retries", 5) == 5


def test_a_sync_client_is_refused():
    with pytest.raises(UsageError, match="async client"):
        Agent("chat:m", client=openai.OpenAI(api_key="k"))


async def test_later_requests_carry_the_headers_that_the_sdk_made(model):
    model.play([say("Hi")])
    agent = model.agent(api_key="k", headers={"x-team": "blue"})
    for prompt in ("One.", "Two."):
        await agent.run(prompt)
    assert model.requests[0].headers == model.requests[1].headers
    assert model.requests[1].headers["x-team"] == "blue"


async def test_params_pass_through_and_merge(ollama, shop):
    params = {"options": {"temperature": 0}, "think": False}
    await play(ollama, [say("Hi")], params=params, instructions="Be brief.")
    body = ollama.requests[0].body
    assert (body["options"], body["think"]) == ({"temperature": 0, "num_predict": 8192}, False)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}


async def test_a_param_set_to_none_removes_the_field(chat):
    await play(chat, [say("Hi")], params={"stream_options": None, "max_tokens": None})
    assert chat.requests[0].body.keys() == {"model", "messages", "stream"}


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        (' "gpu.example" ', "http://gpu.example:11434"),
        ("gpu.example:1/ollama", "http://gpu.example:1/ollama"),
        ("https://gpu.example", "https://gpu.example"),
        ("::1", "http://[::1]:11434"),
        ("[::]:80", "http://[::1]:80"),
    ],
)
def test_the_forms_of_ollama_host(host, url):
    assert url_from_host(host) == url


def test_no_sdk_is_imported_before_it_is_needed():
    code = (
        "import sys, turnstate, turnstate.cli; turnstate.Agent('openai:m');"
        "print(sorted({'openai', 'anthropic', 'httpx2', 'aiohttp'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
