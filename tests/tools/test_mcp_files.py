"""The MCP files of other programs, as those save them."""

import json
import os

import pytest

from tests.support.mcp_scripted import Scripted
from tests.support.shop import play
from turnstate import UsageError, mcp_servers
from turnstate.testing import call, say

REGION = {"id": "shop-region", "type": "promptString", "default": "north"}
PICK = REGION | {"type": "pickString", "options": ["north", {"label": "S", "value": "south"}]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TEAM", "blue")
    monkeypatch.setenv("COPILOT_MCP_CITY", "Oslo")
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    (folder := tmp_path / "shop").mkdir()
    return folder


@pytest.fixture
def load(project):
    def load(entry, place=".vscode/mcp.json", top=None, **options):
        (path := project / place).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(entry, dict):
            entry = json.dumps({"servers": {"own": {"command": "x"} | entry}} | (top or {}))
        path.write_text(entry)
        return mcp_servers(path, **options)

    return load


def start_of(servers):
    return servers[0]._link._transport


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${workspaceFolder}${/}a${pathSeparator}b", "{project}/a/b"),
        ("${workspaceFolderBasename} ${workspaceFolder:shop}", "shop {project}"),
        ("${userHome}", "{project.parent}/home"),
        ("${CLAUDE_PROJECT_DIR} ${CLAUDE_PROJECT_DIR:-.}", "{project} {project}"),
        ("${env:TEAM} ${TEAM} ${TEAM:-red} ${ABSENT:-red} ${ABSENT:-}", "blue blue blue red "),
        ("${ABSENT:-${userHome}/x}", "{project.parent}/home/x"),
        ("$COPILOT_MCP_CITY ${COPILOT_MCP_CITY} $OWN $TEAM $ABSENT", "Oslo Oslo 1 blue $ABSENT"),
        ("${{ vars.COPILOT_MCP_CITY }} ${{secrets.COPILOT_MCP_CITY}}", "Oslo Oslo"),
        ("COPILOT_MCP_CITY", "Oslo"),
        ("pa$TEAM ${OWN}", "pa$TEAM 1"),
    ],
)
def test_variables(load, project, written, meant):
    servers = load({"args": [written], "env": {"OWN": 1}})
    assert start_of(servers).args == [meant.format(project=project)]


def test_copilots_local_server_refers_to_its_own_variables(load):
    entry = {"type": "local", "args": ["--team=$TEAM"], "env": {"TEAM": "red"}, "tools": ["*"]}
    assert start_of(load(entry | {"filterMapping": "none"})).args == ["--team=red"]


@pytest.mark.parametrize(
    ("place", "workspace", "starts_there"),
    [
        *((place, "shop", True) for place in (".vscode/mcp.json", ".cursor/mcp.json", ".mcp.json")),
        ("mcp.json", "shop", False),
        ("../home/.cursor/mcp.json", "here", False),
        ("../home/.config/Code/User/mcp.json", "here", False),
    ],
)
def test_the_workspace(load, tmp_path, monkeypatch, place, workspace, starts_there):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    path = os.path.normpath(tmp_path / "shop" / place)
    start = start_of(load({"args": ["${workspaceFolder}"]}, path))
    assert start.args == [str(tmp_path / workspace)]
    assert (start.cwd and os.fspath(start.cwd)) == (start.args[0] if starts_there else None)
    assert os.fspath(start_of(load({}, path, workspace=tmp_path)).cwd) == str(tmp_path)


def test_a_server_outlives_a_project_that_it_did_not_name(load, project):
    start = start_of(load({}))
    project.rename(project.with_name("moved"))
    assert os.fspath(start.cwd) == os.curdir


def test_a_tilde_is_the_home_folder(load, tmp_path):
    start = start_of(load({"command": "~/run", "cwd": "~"}))
    assert (start.command, start.cwd) == (f"{tmp_path}/home/run", tmp_path / "home")


def test_a_command_that_would_make_headers_is_pointed_out(load, caplog):
    load({"headersHelper": "make-headers"})
    assert "mcp_headers_helper_not_run" in caplog.text


def test_the_servers_in_a_file_of_settings(load, project):
    def names(document):
        return [x.name for x in load(json.dumps(document), workspace=project)]

    a, b = {"a": {"command": "x"}}, {"b": {"command": "x"}}
    own = {"mcpServers": b | {"c": {}}, "disabledMcpServers": ["c"]}
    assert names({"mcp": {"servers": a}}) == names({"settings": {"mcp": {"servers": a}}}) == ["a"]
    assert names(a | b) == names({"mcpServers": a, "projects": {str(project): own}}) == ["a", "b"]


def test_an_input_comes_from_the_caller_or_the_environment_or_its_default(load, monkeypatch):
    def region(**options):
        servers = load({"args": ["${input:shop-region}"]}, top={"inputs": [REGION]}, **options)
        return start_of(servers).args[0]

    assert region() == "north"
    monkeypatch.setenv("MCP_INPUT_SHOP_REGION", "east")
    assert (region(), region(inputs={"shop-region": "west"})) == ("east", "west")


async def test_what_a_server_is_started_with_and_what_stays_hidden(
    chat, load, project, monkeypatch
):
    (project / "sub").mkdir()
    lines = [
        "# Mine",
        'export GREETING="hi there"',
        "A=file",
        "GONE=1",
        r"DIR=C:\new",
        "KEY=s3cr3t-1",
    ]
    (project / ".env").write_text("\r\n".join(lines), encoding="utf-8-sig")
    env = {"A": "entry", "GONE": None, "B": "${input:b}", "C": "${{ secrets.COPILOT_MCP_CITY }}9"}
    entry = Scripted(project).entry | {"envFile": ".env", "cwd": "sub", "env": env}
    monkeypatch.setenv("COPILOT_MCP_CITY", "s3cr3t-2")
    top = {"inputs": [{"id": "b", "password": True}]}
    async with load(entry, top=top, inputs={"b": "s3cr3t-3"})[0] as server:
        outcome = await play(chat, [call("look"), say("Done.")], tools=[server])
    start = outcome.receipts[0].result
    assert start["cwd"] == str(project / "sub")
    assert [start["env"].get(x) for x in ("GREETING", "A", "GONE", "DIR", "KEY", "B", "C")] == [
        *("hi there", "entry", None, r"C:\new"),
        *("[the key]", "[the key]", "[the key]9"),
    ]


@pytest.mark.parametrize(
    ("entry", "options", "cause"),
    [
        ({"args": ["${input:api-key}"]}, {}, "Export MCP_INPUT_API_KEY, or pass inputs="),
        ({}, {"inputs": {"shop_region": "x"}}, "Did you mean 'shop-region'"),
        ({}, {"inputs": {"shop-region": None}}, "must be a string"),
        ({"args": ["${input:shop-region}"]}, {"inputs": {"shop-region": "x"}}, "north, south"),
        ({}, {"auth": {"onw": None}}, "Did you mean 'own'"),
        ({"args": ["${config:editor.font}"]}, {}, "only an editor knows"),
        ({"args": ["${file}"]}, {}, "only an editor knows"),
        ({"env": {"A": "$COPILOT_MCP_ABSENT"}}, {}, "COPILOT_MCP_ABSENT is not set"),
        ({"envFile": "absent.env"}, {}, "Cannot read .*absent.env"),
        ({}, {"workspace": "absent"}, "absent is not a folder"),
        ({"sandboxEnabled": True}, {}, "without a sandbox"),
    ],
)
def test_what_cannot_be_loaded_names_the_cause(load, entry, options, cause):
    with pytest.raises(UsageError, match=cause):
        load(entry, top={"inputs": [PICK]}, **options)


@pytest.mark.parametrize("line", ["two words", 'A="open', r'A="C:\new\table"'])
def test_a_bad_line_of_an_env_file(load, project, line):
    (project / ".env").write_text(f"B=1\n\n{line}\n")
    with pytest.raises(UsageError, match=r"\.env: line 3"):
        load({"envFile": "${workspaceFolder}/.env"})


def with_argument(written):
    """The paths in the comment and in the other setting are of no concern."""
    servers = f'{{"own":\n{{"command": "x", "args": ["{written}"]}}}}'
    return f'// C:\\old "\n{{"note": "C:\\note", "servers": {servers}}}'


@pytest.mark.parametrize(
    "path",
    [
        *(r"C:\Data\pat", r"C:\new\table", r"--dir=c:\temp files", r"C:\\Users\\me\notes"),
        *(r"\\nas\tools", r".\run me.exe", r"${workspaceFolder}\test x", r"%APPDATA%\npm x"),
        *(r"data\new", r"my app\bin", r"C:\\Program Files\node"),
    ],
)
def test_a_path_with_single_backslashes_is_refused(load, path):
    with pytest.raises(UsageError, match=r"line 3 .* write / or two backslashes"):
        load(with_argument(path))


def test_the_remedy_is_told_when_such_a_path_breaks_the_json(load):
    with pytest.raises(UsageError, match="two backslashes"):
        load(with_argument(r"C:\users\me"))


@pytest.mark.parametrize(
    "written",
    [
        *(r"C:\\new\\table", r"\\\\nas\\tools", r"C:\/new", r"caf\u00e9", r"a\u000ab", r"\n"),
        *(r"-----BEGIN KEY-----\nMIIE\n-----END KEY-----\n", r"Be brief.\nSay \"hi\"."),
    ],
)
def test_escapes_that_are_meant(load, written):
    assert start_of(load(with_argument(written))).args == [json.loads(f'"{written}"')]
