"""Every way in which an MCP file takes tools or servers away."""

import json

import pytest

from turnstate import UsageError, mcp_servers

TOOLS = ["read_file", "read_dir", "write_file"]
READS = TOOLS[:2]


@pytest.fixture
def load(tmp_path):
    def load(entry, **document):
        servers = {"files": {"command": "files"} | entry, "other": {"command": "other"}}
        (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers} | document))
        return mcp_servers(path)

    return load


@pytest.mark.parametrize(
    ("entry", "left"),
    [
        *(
            ({key: READS}, READS)
            for key in ("tools", "includeTools", "allowedTools", "enabled_tools", "toolAllowlist")
        ),
        *(
            ({key: ["write_file"]}, READS)
            for key in ("excludeTools", "disabledTools", "disabled_tools", "blockedTools")
        ),
        ({"tools": ["*"]}, TOOLS),
        ({"tools": []}, []),
        ({"tools": "read_*"}, READS),
        ({"includeTools": ["read_file(path)"]}, ["read_file"]),
        ({"tools": {"write_file": False, "read_dir": True}}, READS),
        ({"tools": {"write_file": {"enabled": False}}}, READS),
        ({"tools": {"write_file": {"allowed": False}}}, READS),
        ({"excludeTools": ["${UNSET_NAME:-write_file}"]}, READS),
        ({"turnstate": {"exclude": ["write_*"]}}, READS),
        ({"toolFilter": {"include": ["*_file"], "exclude": ["write_*"]}}, ["read_file"]),
        ({"tool_configuration": {"enabled": True, "allowed_tools": READS}}, READS),
        ({"includeTools": READS, "turnstate": {"tools": TOOLS[1:]}}, ["read_dir"]),
        ({"alwaysAllow": ["read_dir"], "autoApprove": [], "tool_timeout_sec": 5}, TOOLS),
    ],
)
def test_tools(load, entry, left):
    assert list(filter(load(entry)[0]._wanted, TOOLS)) == left


@pytest.mark.parametrize(
    ("entry", "document"),
    [
        *(({key: off}, {}) for key in ("enabled", "isActive") for off in (False, "false", 0)),
        *(({"disabled": on}, {}) for on in (True, "True", 1)),
        ({"enabled": True, "disabled": True}, {}),
        ({}, {"disabledMcpjsonServers": ["files"]}),
        ({}, {"enabledMcpjsonServers": ["other"]}),
        ({}, {"mcp": {"excluded": ["files"]}}),
        ({}, {"mcp": {"allowed": ["other"]}}),
        ({}, {"disabledServers": {"files": True, "other": False}}),
        ({}, {"excludeMCPServers": ["files"]}),
    ],
)
def test_servers(load, entry, document):
    assert [server.name for server in load(entry, **document)] == ["other"]


@pytest.mark.parametrize(
    "entry",
    [
        {"enabled": "maybe"},
        {"tools": [{"name": "x"}]},
        {"toolPolicy": "strict"},
        {"permissions": {"deny": ["write_file"]}},
        {"approval": True},
        {"requireApproval": "always"},
    ],
)
def test_what_may_take_away_and_is_not_understood_is_refused(load, entry):
    with pytest.raises(UsageError, match=f"files: {next(iter(entry))}"):
        load(entry)


@pytest.mark.parametrize(
    ("document", "others"),
    [
        ({"allowedTools": READS}, READS),
        ({"tools": {"exclude": ["write_file"]}}, READS),
        ({"permissions": {"deny": ["mcp__files__write_file"], "ask": ["Bash"]}}, TOOLS),
        ({"disallowedTools": ["mcp__files__write_*"], "allowedTools": []}, TOOLS),
    ],
)
def test_tools_at_the_top_of_the_file(load, document, others):
    assert [list(filter(x._wanted, TOOLS)) for x in load({}, **document)] == [READS, others]


def test_a_tool_is_dropped_by_the_name_that_the_model_sees_too(load):
    assert not load({"excludeTools": ["admin_wipe"]})[0]._wanted("admin.wipe")


def test_a_name_to_drop_may_be_in_another_case(load):
    assert not load({"excludeTools": [" Write_File "]})[0]._wanted("write_file")
