import json
import re
from itertools import pairwise

from tests.support.recordings import each_recording, load
from tests.support.shop import quick
from turnstate.outcome.captured import explain_body
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.receiver import Receiver
from turnstate.testing import ScriptedModel, raw

# What the API needs to see again, wherever in an item it stands.
MUST_RETURN = {
    *("call_id", "tool_use_id", "name", "signature", "thought_signature", "encrypted_content"),
    *("phase", "data", "thinking", "reasoning_content", "fingerprint", "namespace", "id"),
}


def read(protocol, body):
    return explain_body(PROTOCOLS[protocol], [body.encode()])


@each_recording()
def test_each_exchange_yields_what_is_expected(path):
    protocol, exchanges = load(path)
    for exchange in exchanges:
        expect, found = exchange["expect"], read(protocol, exchange["body"])
        assert (found.reply.stop_reason, found.reply.text) == (
            expect["stop_reason"],
            expect["text"],
        )
        if "ambiguous" in expect and found.state == "unknown_disconnect":
            continue
        assert found.state == expect["state"].replace("http_error", "failed")
        assert len(found.calls) == len(expect["client_calls"])
        for call, wanted in zip(found.calls, expect["client_calls"], strict=True):
            assert (call.name, call.arguments) == (wanted["name"], wanted["arguments"])
            assert call.id == wanted["id"] or (call.id and not wanted["id"])
            assert call.type == wanted.get("type", "function")


@each_recording()
async def test_each_exchange_through_the_sdk_and_the_machine(path):
    """The second state of a live run is the one that the response establishes."""
    protocol, exchanges = load(path)
    with ScriptedModel(protocol) as model:
        for exchange in exchanges:
            body, status = exchange["body"], exchange["status"]
            model.play([raw(body, content_type=exchange["content_type"], status=status)])
            limits = quick(turns=1, retries=0, repairs=0, output_tokens=10**6)
            params = {"store": True} if protocol == "responses" else {}
            outcome = await model.agent(limits=limits, params=params).run("Go.")
            found = read(protocol, body)
            reached = next(x.dest for x in outcome.path[1:] if x.dest != "mending")
            assert reached == found.state.replace("in_progress", "retrieving")
            assert outcome.turns[0].content.text == found.reply.text


@each_recording()
def test_a_stream_cut_at_any_event_never_yields_an_answer_or_a_call(path):
    protocol, exchanges = load(path)
    terminal = {
        "responses": r'"type": ?"response\.(completed|incomplete|failed)"',
        "messages": r'"type": ?"message_stop"',
        "chat": r'"finish_reason": ?"\w',
    }[protocol]
    for body in (x["body"] for x in exchanges if "event-stream" in x["content_type"]):
        signal = re.search(terminal, body)
        events = re.split(r"(?<=\n\n)", body[: signal.start()] if signal else body)
        # One reader is asked after each event; reading every prefix afresh would be quadratic.
        receiver = Receiver(
            PROTOCOLS[protocol].reader("x"), event_bytes=2**26, response_bytes=2**28
        )
        for event in events:
            receiver.feed(event.encode())
            assert receiver.reply().trigger in ("stream_lost", "stream_error")
        assert read(protocol, "".join(events)).state in ("unknown_disconnect", "failed")


def tokens(value):
    """Each value that must return, in order."""
    if isinstance(value, list):
        return [token for entry in value for token in tokens(entry)]
    if not isinstance(value, dict):
        return []
    # One item has another ciphertext in each event that carries it, and each of them is accepted.
    value = value | {"encrypted_content": value.get("encrypted_content") and "ciphertext"}
    own = [value[key] for key in sorted(MUST_RETURN & value.keys()) if isinstance(value[key], str)]
    inner = [value[key] for key in sorted(value) if key not in ("input", "arguments")]
    return [*dict.fromkeys(filter(None, own)), *tokens(inner)]


def history_in(request):
    history = (request or {}).get("messages") or (request or {}).get("input")
    return history if isinstance(history, list) else []


def written_by_the_model(history):
    clients = ("user", "tool", "system", "developer")
    return [
        x
        for x in history
        if x.get("role") not in clients and not x.get("type", "").endswith("_output")
    ]


@each_recording()
def test_what_goes_back_keeps_all_that_the_accepted_request_kept(path):
    protocol, exchanges = load(path)
    for first, second in pairwise(exchanges):
        found = read(protocol, first["body"])
        is_kept = found.state in ("answered", "pending_tool", "paused_server_turn")
        if not (is_kept and first["request"] and second["request"] and second["status"] == 200):
            continue
        earlier = set(tokens(history_in(first["request"]))) - {"ciphertext"}
        accepted = tokens(written_by_the_model(history_in(second["request"])))
        ours = tokens(found.reply.history)
        # The recording's own client made up the ids that the server left out.
        made_up = {
            token
            for token in accepted
            if re.fullmatch(r"[\w:-]+", token) and token not in first["body"]
        }
        wanted = [token for token in accepted if token not in earlier | made_up]
        remaining = iter(ours)
        assert [token for token in wanted if token not in remaining] == []
        if "ciphertext" in accepted and '"encrypted_content"' in first["body"]:
            sealed = re.findall(r'"encrypted_content": "([^"]+)"', json.dumps(found.reply.history))
            assert sealed
            assert all(text in first["body"] for text in sealed)
        if (container := second["request"].get("container")) and found.reply.container:
            assert found.reply.container in str(container)
