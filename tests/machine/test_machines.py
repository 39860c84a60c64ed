"""The shipped tables against the SDKs' own types, and users' files against the loader."""

import codecs
from dataclasses import asdict
from typing import get_args

import pytest
from anthropic.types import StopReason
from anthropic.types.beta import BetaContentBlock, BetaStopReason
from openai.types.chat.chat_completion_chunk import Choice
from openai.types.responses import ResponseOutputItem, ResponseStatus
from openai.types.responses.response import IncompleteDetails

from tests.support.shop import PAY, play, quick
from turnstate import Agent, MachineError, State, diagram
from turnstate.machine import load
from turnstate.machine.document import parse
from turnstate.protocols import PROTOCOLS, messages, responses
from turnstate.run.line import SET_ASIDE
from turnstate.run.machines import load_machine
from turnstate.testing import end_with, refuse, say, truncate

HEAD = "name: mine\nextends: chat\n"
EOS = HEAD + "transitions:\n  - {source: generating, trigger: wire.eos, dest: answered}\n"


def literals(annotation):
    """The strings of a Literal, however it is wrapped."""
    if isinstance(annotation, str):
        return {annotation}
    return {word for part in get_args(annotation) for word in literals(part)}


def types_of(union):
    members = get_args(get_args(union)[0])
    return {word for member in members for word in literals(member.model_fields["type"].annotation)}


@pytest.mark.parametrize(
    ("name", "prefix", "annotation"),
    [
        ("messages", "wire.", StopReason),
        ("messages", "wire.", BetaStopReason),
        ("chat", "wire.", Choice.model_fields["finish_reason"].annotation),
        ("responses", "wire.", ResponseStatus),
        ("responses", "wire.incomplete.", IncompleteDetails.model_fields["reason"].annotation),
    ],
)
def test_every_word_of_the_sdks_has_a_row(name, prefix, annotation):
    words = {prefix + word for word in literals(annotation)}
    assert len(words) >= 5
    rows = load_machine(name).spec.rows
    assert words <= {row.trigger for row in rows if row.source == "generating"}


def test_every_item_type_of_the_sdks_has_an_executor():
    items = {kind for kind in types_of(ResponseOutputItem) if not kind.endswith("_output")}
    items.add("x_search_call")  # xAI's.
    assert items == responses.PASSIVE_ITEMS | responses.SERVER_ITEMS | responses.CALL_ITEMS.keys()
    blocks = {kind for kind in types_of(BetaContentBlock) if not kind.endswith("_tool_result")}
    assert blocks == messages.PASSIVE_BLOCKS | messages.SERVER_CALLS | {"tool_use", "compaction"}


def test_the_state_enum_is_the_machines_states():
    of_runs = {name for p in PROTOCOLS for name in load_machine(p).spec.states}
    assert set(State) == of_runs | {*SET_ASIDE}
    assert {*SET_ASIDE} <= load_machine("line").spec.states.keys()


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def row(fields):
    return f"{HEAD}transitions:\n  - {{{fields}}}\n"


@pytest.mark.parametrize(
    ("text", "line", "remedy"),
    [
        ("", 1, "the file is empty"),
        ("name: [", 1, "not valid YAML"),
        ("name:\xa0a\nextends: chat", 2, "no-break spaces"),
        ("name: a\nextends: CHAT", 2, "Did you mean 'chat'?"),
        ("- a", 1, "must be a mapping"),
        ("extends: chat", 1, "has no 'name'"),
        ("name: a\nextends: caht", 2, "Did you mean 'chat'?"),
        ("name: a\nextends: mine.yaml", 2, "circle"),
        (HEAD + "name: again", 3, "appears twice"),
        (HEAD + "transition: []", 3, "Did you mean 'transitions'?"),
        (HEAD + "doc: !!python/object/apply:os.system [true]", 3, "not allowed"),
        (HEAD + "states:\n  ready: {kind: final}", 4, "already declared"),
        (HEAD + "states:\n  lost: {kind: fnial}", 4, "Did you mean 'final'?"),
        (HEAD + "states:\n  lost: {kind: final}", 4, "can never be reached"),
        (HEAD + "states:\n  lost: {kind: working}", 4, "no ending is reachable"),
        (HEAD + "states:\n  lost: {kind: final, doc: One, two}", 4, "quote that text"),
        (row("source: generating, trigger: wire.x"), 4, "has no 'dest'"),
        (row("source: generating, trigger: wire.x, dest: "), 4, "'dest' is empty"),
        (row("source: generating, trigger: wire.x, dest: null"), 4, "must lead"),
        (row("source: generating, trigger: wire.x, dest: answred"), 4, "Did you mean 'answered'?"),
        (row("source: generating, trigger: eos, dest: answered"), 4, "write 'wire.eos'"),
        (row("source: generating, trigger: wire.x, dest: completed"), 4, "only through `answered`"),
        (row("source: generating, trigger: stream_lost, dest: answered"), 4, "No lost, cut"),
        (row("source: answered, trigger: cancel, dest: completed"), 4, "No answer is accepted"),
        (row("source: generating, trigger: wire.x, dest: failed, after: keep_turn"), 4, "follow"),
        (row("source: failed, trigger: send, dest: ready"), 4, "is final"),
        (
            row("source: generating, trigger: wire.x, dest: failed, after: shout"),
            4,
            "unknown action",
        ),
        (
            row("source: generating, trigger: wire.x, dest: failed, unless: calls"),
            4,
            "unknown guard",
        ),
        (
            row("source: generating, trigger: wire.x, dest: failed, unless: has_refusal"),
            4,
            "no guard",
        ),
        (EOS + "  - {source: generating, trigger: wire.eos, dest: failed}", 5, "never be taken"),
        ("name: caf\xe9".encode("latin-1"), 1, "UTF-8"),
    ],
)
def test_a_malformed_machine_is_refused_with_file_line_and_remedy(write, text, line, remedy):
    path = write(text)
    with pytest.raises(MachineError) as error:
        Agent("chat:m", machine=path)
    assert str(error.value).startswith(f"{path}:{line}: ")
    assert remedy in str(error.value)


def test_an_oversized_file_is_refused(write):
    with pytest.raises(MachineError, match="256 KiB"):
        load_machine(write(EOS + "#" * 300_000))


def test_a_machine_must_extend_the_models_protocol(write):
    with pytest.raises(MachineError, match="extends: messages"):
        Agent("anthropic:m", machine=write(EOS))


@pytest.mark.parametrize(
    "saved",
    [
        EOS.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + EOS.encode(),
        EOS.encode("utf-16"),
        f"---\n# Mine.\n{EOS}\n\n...".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, saved):
    assert diagram(write(saved)) == diagram(write(EOS))


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (say("Hi"), "completed"),
        (PAY, "unrecognized"),
        (refuse(), "refused"),
        (truncate(say("Hi"), admit=False), "incomplete"),
    ],
)
async def test_a_users_own_word_gets_the_same_checks(chat, shop, write, step, state):
    settings = {"tools": shop.tools, "machine": write(EOS), "limits": quick(output_tokens=50)}
    assert (await play(chat, [end_with("eos", step)], **settings)).state == state
    assert shop.paid == []


async def test_a_users_own_ending_even_one_called_no(chat, write):
    text = row("source: generating, trigger: wire.x, dest: no") + "states:\n  no: {kind: final}"
    outcome = await play(chat, [end_with("x")], machine=write(text))
    assert (outcome.state, outcome.state.value, outcome.ok) == ("no", "no", False)


@pytest.mark.parametrize("name", load.shipped_machines())
def test_a_shipped_machine_is_the_same_by_either_parser(name, monkeypatch):
    quickly = load.read_machine(name)
    monkeypatch.setattr(load, "parse_shipped", parse)
    assert asdict(load.read_machine(name)) == asdict(quickly)
