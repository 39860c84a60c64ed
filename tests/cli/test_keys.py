"""What the command line remembers of a server does not go to another."""

import pytest
from temporalio.client import Client

from tests.support.command_line import invoke
from turnstate.testing import ScriptedModel, say

KEYS = {"FIRST": "first-key", "SECOND": "second-key"}
VARIABLES = {"chat": "OPENAI_BASE_URL", "messages": "ANTHROPIC_BASE_URL", "ollama": "OLLAMA_HOST"}


def keys_seen(model):
    return [request.headers.get("authorization") for request in model.requests]


def begin(chat, **variables):
    options = ["Hi", "--api-key-env", "FIRST", "--conversation", "c", "--model", chat.name]
    options += [] if variables else ["--base-url", chat.base_url]
    chat.play([say("Hi")])
    assert invoke("run", *options, env=KEYS | variables).exit_code == 0


def go_on(*options, command="run", **variables):
    return invoke(command, "--conversation", "c", *options, input="More\n", env=KEYS | variables)


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize("has_base_url", [True, False])
@pytest.mark.parametrize("protocol", ["messages", "ollama"])
@pytest.mark.parametrize("key", [None, "SECOND"])
def test_another_vendors_model(chat, command, has_base_url, protocol, key):
    begin(chat, **{} if has_base_url else {"OPENAI_BASE_URL": chat.base_url})
    with ScriptedModel(protocol, [say("Hi")]) as other:
        options = ["--model", other.name, *(["--api-key-env", key] if key else [])]
        for given in (options, []):
            go_on(*given, command=command, **{VARIABLES[protocol]: other.base_url})
    assert keys_seen(other) == [key and "Bearer second-key"] * 2
    assert keys_seen(chat) == ["Bearer first-key"]


def test_another_model_of_the_same_server_keeps_the_key(chat):
    begin(chat)
    assert go_on("--model", "chat:larger").exit_code == 0
    assert keys_seen(chat) == ["Bearer first-key"] * 2


def test_another_model_with_another_key_must_name_its_server(chat):
    begin(chat)
    result = go_on("--model", "openai:gpt", "--api-key-env", "SECOND")
    assert (result.exit_code, "--base-url" in result.stderr, len(chat.requests)) == (2, True, 1)


def test_the_environment_names_another_server(chat):
    begin(chat, OPENAI_BASE_URL=chat.base_url)
    go_on(OPENAI_BASE_URL=chat.base_url)
    with ScriptedModel("chat", [say("Hi")]) as other:
        go_on(OPENAI_BASE_URL=other.base_url)
    assert (keys_seen(chat), keys_seen(other)) == (["Bearer first-key"] * 2, [None])


@pytest.mark.parametrize(
    ("own", "is_sent"), [("127.0.0.1:1", True), (None, True), ("127.0.0.1:2", False)]
)
def test_temporals_key_goes_only_to_its_own_address(tmp_path, monkeypatch, own, is_sent):
    async def connect(**settings):
        seen.update(settings)
        raise RuntimeError

    seen = {}
    monkeypatch.setattr(Client, "connect", connect)
    (file := tmp_path / "desk.py").write_text("import turnstate\nagent = turnstate.Agent('chat:m')")
    variables = {"TEMPORAL_ADDRESS": own, "TEMPORAL_API_KEY": "k", "TEMPORAL_GRPC_META_X": "y"}
    invoke("worker", "--agent", f"{file}:agent", "--address", "127.0.0.1:1", env=variables)
    assert seen["target_host"] == "127.0.0.1:1"
    assert ("api_key" in seen, "rpc_metadata" in seen) == (is_sent, is_sent)
