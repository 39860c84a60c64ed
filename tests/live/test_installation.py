"""The package as a user gets it: outside the checkout, and without extras."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from turnstate.testing import say

pytestmark = pytest.mark.live


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation(source, chat, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, turnstate, python = (tmp_path / "venv/bin" / x for x in ("pip", "turnstate", "python"))
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
    run(
        pip,
        "install",
        *tmp_path.glob("*.whl") if source == "wheel" else [f"git+{ROOT.as_uri()}"],
        cwd=tmp_path,
    )

    chat.play([say("Hello.")])
    options = ["--model", chat.name, "--base-url", chat.base_url, "--run-id", "r"]
    assert run(turnstate, "run", "Hi", *options, cwd=tmp_path).startswith("Hello.\n")
    assert "paused_server_turn" in run(turnstate, "diagram", "messages", cwd=tmp_path)
    assert "turnstate machine" in run(turnstate, "schema", cwd=tmp_path)
    (tmp_path / "a.py").write_text("import turnstate\nagent = turnstate.Agent('chat:m')")
    (tmp_path / "mcp.json").write_text('{"mcpServers": {"own": {"command": "demo"}}}')
    for extra, command in {
        "pygraphviz": ["report", "r", "-o", "r.html"],
        "postgres": ["runs", "--store", "postgresql:///none"],
        "mcp": ["run", "Hi", *options, "--mcp", "mcp.json"],
        "temporalio": ["worker", "--agent", "a.py:agent"],
    }.items():
        assert f"pip install '.[{extra}]'" in run(turnstate, *command, cwd=tmp_path, status=2)
    data = "import turnstate, pathlib; print(*pathlib.Path(turnstate.__file__).parent.rglob('*'))"
    files = run(python, "-c", data, cwd=tmp_path)
    assert all(name in files for name in ("py.typed", "page.html", "report.css", "console.js"))
