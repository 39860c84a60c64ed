import os

import pytest

from tests.shop import Shop
from turnstate.testing import ScriptedModel


@pytest.fixture(autouse=True)
def _no_vendor_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_", "TURNSTATE_MODEL")):
            monkeypatch.delenv(name)


@pytest.fixture
def model(scripted_model):
    return scripted_model


def _only(protocol):
    @pytest.fixture(name=protocol)
    def fixture():
        with ScriptedModel(protocol) as model:
            yield model
        assert not model.rejections

    return fixture


_responses, _messages, _chat, _ollama = map(_only, ["responses", "messages", "chat", "ollama"])


@pytest.fixture
def shop():
    return Shop()
