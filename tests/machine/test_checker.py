"""Each property, against a machine that breaks it."""

import json
import re

import jsonschema
import pytest
import yaml

from examples.verified_refund import TASK
from tests.support.command_line import invoke
from turnstate import MachineError, load_machine
from turnstate.machine import business, load, outline


@pytest.fixture
def write(tmp_path):
    def write(text):
        (path := tmp_path / "mine.yaml").write_text(text)
        return path

    return write


def failure(path):
    with pytest.raises(MachineError) as error:
        load_machine(path)
    first, *steps = str(error.value).splitlines()
    assert first.startswith(f"{path}:")
    assert all(re.match(r"  .+\.yaml:\d+: \w+ --.+--> \w+$", step) for step in steps)
    return first, " ".join(step.split()[-1] for step in steps)


@pytest.mark.parametrize(
    ("parent", "row", "complaint", "path"),
    [
        ("chat", "failed, send, ready", "is final", "failed ready"),
        (
            "chat",
            "generating, wire.x, completed",
            "only through `answered`",
            "generating completed",
        ),
        ("chat", "generating, stream_lost, answered", "No lost, cut", "answered"),
        ("chat", "generating, wire.*, answered", "No lost, cut", "answered"),
        ("chat", "generating, wire.length, pending_tool", "No lost, cut", "pending_tool"),
        ("chat", "generating, cancel, pending_tool", "No lost, cut", "pending_tool"),
        ("ollama", "generating, wire.length, answered", "No lost, cut", "answered"),
        ("messages", "generating, wire.refusal, answered", "No lost, cut", "answered"),
        (
            "messages",
            "generating, wire.max_tokens, paused_server_turn",
            "No lost",
            "paused_server_turn",
        ),
        ("messages", "generating, wire.pause_turn, pending_tool", "A paused turn", "pending_tool"),
        ("responses", "retrieving, wire.incomplete.odd, answered", "No lost, cut", "answered"),
        ("responses", "retrieving, not_retrieved, pending_tool", "No lost, cut", "pending_tool"),
        ("chat", "backing_off, waited, answered", "No lost, cut", "backing_off answered"),
        (
            "chat",
            "generating, wire.x, backing_off, retries_left",
            "regeneration is guarded",
            "backing_off ready generating",
        ),
        (
            "chat",
            "generating, wire.x, backing_off, safe_to_regenerate",
            "for ever",
            "backing_off ready generating",
        ),
        # A limit that is tested but never drawn on bounds nothing.
        (
            "chat",
            "generating, wire.x, ready, [safe_to_regenerate, retries_left]",
            "for ever",
            "ready generating",
        ),
        ("chat", "ready, send, generating, tokens_left", "Limits.turns", "generating"),
        ("chat", "pending_tool, calls_settled, failed", "sealed", "generating pending_tool failed"),
        ("call", "unknown, recover, queued", "without evidence", "unknown queued running"),
        (
            "call",
            "running, interrupted, backing_off, tries_left",
            "evidence",
            "backing_off running",
        ),
        ("call", "queued, start, running, task_allows", "every call before it", "running"),
        ("call", "awaiting_approval, stop, queued", "waits for approval", "queued handed_over"),
    ],
)
def test_a_broken_property_is_shown_by_its_shortest_path(write, parent, row, complaint, path):
    source, trigger, dest, *guard = row.split(", ", 3)
    text = f"name: mine\nextends: {parent}\ntransitions:\n"
    edge = f"source: {source}, trigger: {trigger}"
    text += f"  - {{{edge}, dest: {dest}, conditions: {guard[0] if guard else []}}}\n"
    text += f"  - {{{edge}, dest: failed}}\n" * (bool(guard) and trigger == "wire.x")
    first, steps = failure(write(text))
    assert complaint in first
    assert ".yaml:4: " in first
    assert sorted(steps.split()) == sorted(path.split()) or steps.endswith(path)


def test_a_trigger_without_a_row(write):
    text = load.shipped_machines()["call"].read_text()
    text = text.replace("trigger: [deny, expired, supersede]", "trigger: [expired, supersede]")
    first, steps = failure(write(text))
    assert ("'deny' can occur" in first, steps) == (True, "awaiting_approval")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("accepting: true", "tools: []", "no state is accepting"),
        ("dest: refunded}\n\n", "dest: verified}\n\n", "no ending is reachable"),
        ("trigger: issue_refund", "trigger: issue_refnd", "Did you mean 'issue_refund'?"),
        ("result.verified", "is_verified", "goes under 'guards'"),
        ("dest: verified}", "dest: refunded}", "Only a verified customer is refunded."),
        ("accepting: true", "acepting: true", "Did you mean 'accepting'?"),
    ],
)
def test_a_broken_task_machine(write, old, new, complaint):
    assert complaint in failure(write(TASK.read_text().replace(old, new)))[0]


def test_the_command(write):
    assert invoke("check").stdout.count(": ok (") == len(load.shipped_machines())
    bad = write(
        "name: a\nextends: chat\ntransitions:\n- {source: ready, trigger: send, dest: completed}"
    )
    result = invoke("check", str(bad), str(TASK))
    assert (result.exit_code, result.stdout.count(": ok (")) == (1, 1)
    assert result.stderr.splitlines()[1] == f"  {bad}:4: ready --send--> completed"


def test_the_schema_agrees_with_the_loader():
    schema = json.loads(invoke("schema").stdout)
    assert schema["properties"].keys() == {*load.FILE_KEYS}
    for name in ("state", "row", "veto", "promise"):
        keys = getattr(load, f"{name.upper()}_KEYS")
        assert schema["definitions"][name]["properties"].keys() == {*keys}
    assert schema["definitions"]["source"]["properties"].keys() == {*business.SOURCE_KEYS}
    assert schema["definitions"]["rule"]["properties"].keys() == {*business.RULE_KEYS}
    assert schema["definitions"]["group"]["properties"].keys() == {*outline.GROUP_KEYS}
    assert schema["definitions"]["caption"]["properties"].keys() == {*outline.CAPTION_KEYS}
    for path in [*load.shipped_machines().values(), *TASK.parent.rglob("*.yaml")]:
        jsonschema.validate(yaml.safe_load(path.read_bytes()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"name": "a", "transitions": [{"source": "x"}]}, schema)


def test_the_order_of_writes_is_proved_from_the_row_that_keeps_it(write):
    assert any("every call before it has ended" in x for x in load_machine("call").proved)
    text = load.shipped_machines()["call"].read_text()
    loosened = text.replace(
        "conditions: write_must_wait,", "conditions: write_must_wait, unless: is_idempotent,"
    )
    assert "every call before it has ended" in failure(write(loosened))[0]


@pytest.mark.parametrize(
    ("name", "row", "loosened", "promise"),
    [
        ("call", "conditions: awaits_hooks,", "conditions: [awaits_hooks, is_due],", "the hooks"),
        ("call", "conditions: key_is_contested,", "conditions: is_due,", "its business key"),
        ("call", "conditions: key_is_busy,", "conditions: is_due,", "its business key"),
        ("loop", "conditions: has_unknown_server_write,", "conditions: was_cancelled,", "server's"),
        ("loop", "[summary_is_whole, summary_is_shorter]", "summary_is_shorter", "summary is used"),
        ("loop", "[has_handoff, handoffs_left]", "[has_handoff, turns_left]", "Limits.handoffs"),
        ("loop", "[error_is_transient, may_fall_back]", "error_is_transient", "takes over"),
        ("loop", "compacted, dest: ready, after", "compacted, dest: answered, after", "response"),
        ("loop", "switched, dest: ready", "switched, dest: pending_tool", "response"),
        ("loop", "switched, dest: ready", "switched, dest: completed", "through `answered`"),
        (
            "loop",
            "trigger: blocked, dest: blocked",
            "trigger: blocked, dest: completed",
            "accepted",
        ),
        (
            "loop",
            "[context_overflowed, safe_to_regenerate, may_compact]",
            "[context_overflowed, may_compact]",
            "Every regeneration",
        ),
    ],
)
def test_no_detour_gets_round_the_evidence(write, name, row, loosened, promise):
    text = load.shipped_machines()[name].read_text()
    assert text.count(row) == 1
    assert promise in failure(write(text.replace(row, loosened)))[0]
