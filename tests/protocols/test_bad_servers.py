"""Whatever a server sends, the caller gets an outcome."""

import copy
import json

import pytest

from tests.support.shop import PAY, play, quick, rendered
from turnstate import Limits
from turnstate.outcome.captured import explain_body
from turnstate.protocols import PROTOCOLS
from turnstate.testing import call, raw, say, server_call, think
from turnstate.testing.wire import sse


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("<!DOCTYPE html><title>Sign in</title>", "HTML"),
        ("Bad Gateway", "neither JSON nor an event stream"),
        ('{"hello": "world"}', "not a response of this protocol"),
        ("[1, 2]", "neither JSON"),
        (b"\xff\xfe\x00\x01\n", "neither JSON"),
        ('{"error": {"message": "Out of cheese."}}', "Out of cheese."),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
async def test_a_body_that_is_not_the_protocol(model, body, cause):
    outcome = await play(model, [raw(body, content_type="application/json")])
    assert outcome.state == "failed"
    assert cause in outcome.explanation


async def test_an_html_error_page_is_not_quoted(model):
    outcome = await play(
        model, [raw("<html>" + "x" * 5_000_000, status=502)], limits=quick(retries=0)
    )
    assert (outcome.state, len(outcome.explanation) < 200) == ("failed", True)


@pytest.mark.parametrize("frame", [b"{broken", b"[1]", b'{"a": "\xff"}'])
async def test_a_malformed_frame_spoils_the_whole_response(model, shop, frame):
    response = rendered(model.protocol, PAY)
    frame = frame + b"\n" if model.protocol == "ollama" else b"data: " + frame + b"\n\n"
    body = b"".join([*response.content, frame, *response.ending])
    outcome = await play(model, [raw(body)], tools=shop.tools)
    assert (outcome.state, shop.paid) == ("unknown_disconnect", [])


async def test_an_unknown_event_is_skipped(model):
    response = rendered(model.protocol, say("Hi"))
    news = b'{"news": 1}\n' if model.protocol == "ollama" else sse({"type": "brand_new"})
    assert (await play(model, [raw(b"".join([*response.content, news, *response.ending]))])).ok


@pytest.mark.parametrize("limit", ["event_bytes", "response_bytes"])
@pytest.mark.parametrize("chunk", [100, 100_000])
async def test_size_limits(model, limit, chunk):
    step = say("x" * 20_000).in_chunks(chunk)
    outcome = await play(model, [step], limits=quick(**{limit: 5000}))
    assert (outcome.state, len(model.requests)) == ("failed", 1)
    assert f"Limits.{limit}" in outcome.explanation


def test_an_endless_line_is_refused_at_the_default_limit():
    def endless():
        yield b"data: "
        while True:
            yield b"x" * 2**20

    found = explain_body(PROTOCOLS["chat"], endless())
    assert found.state == "failed"
    assert f"{Limits().event_bytes:,}" in found.reply.error.message


async def test_an_event_of_many_megabytes_is_fine(responses):
    assert (
        len((await play(responses, [say("x" * 12_000_000).in_chunks(2**20)])).output) == 12_000_000
    )


@pytest.mark.parametrize("depth", [150, 500])
async def test_deeply_nested_arguments(model, shop, depth):
    step = call("pay", '{"cents":' + "[" * depth + "]" * depth + "}")
    outcome = await play(model, [step], tools=shop.tools)
    assert (outcome.state, shop.paid) == ("failed", [])
    assert "nested" in outcome.explanation


async def test_half_a_character_never_reaches_a_tool_or_breaks_the_next_request(model, shop):
    script = [say("\ud83d") + call("balance", account="\ud83d"), say("\ud83d\ude00")]
    outcome = await play(model, script, tools=shop.tools)
    assert (outcome.output, shop.looked) == ("😀", [])
    assert json.dumps(outcome.to_dict(), ensure_ascii=False).encode()


def paths_in(value, path=()):
    yield path
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield from paths_in(child, (*path, key))


def with_wrong_types(frame):
    for *parents, key in filter(None, paths_in(frame)):
        for wrong in (None, 7, "x", [7], {"x": 7}, True, float("inf")):
            changed = holder = copy.deepcopy(frame)
            for parent in parents:
                holder = holder[parent]
            holder[key] = wrong
            yield changed


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_wrong_type_in_any_field_gives_a_sound_reply(protocol):
    response = rendered(protocol, think("Hm") + say("Hi") + server_call() + PAY)
    frames = [json.loads(f[f.index(b"{") :]) for f in response.frames if b"{" in f]
    layout = "{}\n" if protocol == "ollama" else "data: {}\n\n"
    bodies = [json.dumps(changed) for changed in with_wrong_types(response.whole)] + [
        "".join(layout.format(json.dumps(f)) for f in [*frames[:n], changed, *frames[n + 1 :]])
        for n, frame in enumerate(frames)
        for changed in with_wrong_types(frame)
    ]
    for body in bodies:
        reply = explain_body(PROTOCOLS[protocol], [body.encode()]).reply
        texts = [reply.text, reply.stop_reason or "", reply.response_id or "", reply.refusal or ""]
        assert all(isinstance(text, str) for text in texts), body
        assert all(call.id and isinstance(call.name, str) for call in reply.calls), body
        json.dumps([reply.items, reply.history], allow_nan=False)
