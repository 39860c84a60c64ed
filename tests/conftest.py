import os
from contextlib import ExitStack

import pytest

from devtools.local_postgres import local_postgres
from tests.support.doc_pages import obliging
from tests.support.orders import clerk, orders, task_file  # noqa: F401
from tests.support.paths import ROOT
from tests.support.shop import Shop
from tests.support.till import till  # noqa: F401
from turnstate.store.locate import open_store
from turnstate.testing import ScriptedModel


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for name in list(os.environ):
        if name.startswith(
            ("OPENAI_", "ANTHROPIC_", "OLLAMA_", "TURNSTATE_MODEL", "TURNSTATE_STORE")
        ):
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


@pytest.fixture(scope="session")
def postgres_server():
    with local_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.live)])
def durable(request, tmp_path):
    """A `store=` that outlives the process."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres_server").new_database()


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.live)])
def store(request, tmp_path):
    if request.param == "postgres":
        return open_store(request.getfixturevalue("postgres_server").new_database())
    return open_store(tmp_path / "runs.db" if request.param == "sqlite" else None)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def models(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "screenshot.png").write_bytes((ROOT / "docs/diagrams/report.png").read_bytes())
    with ExitStack() as stack:

        def serve(variable, protocol):
            model = stack.enter_context(ScriptedModel(protocol, obliging))
            monkeypatch.setenv(variable, model.base_url)

        yield serve
