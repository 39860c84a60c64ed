import codecs
import json

import pytest

from tests.support.command_line import invoke
from tests.support.shop import PAY, rendered
from turnstate.protocols import PROTOCOLS
from turnstate.testing import end_with, say, truncate


def explain(tmp_path, protocol, *bodies, options=("--json",)):
    paths = [tmp_path / f"{number}.txt" for number in range(len(bodies))]
    for path, body in zip(paths, bodies, strict=True):
        path.write_bytes(body)
    return invoke("explain", "--protocol", protocol, *options, *map(str, paths))


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_line_for_each_file_with_only_the_calls_that_are_due(tmp_path, protocol):
    whole = rendered(protocol, say("Paying.") + PAY)
    bodies = [whole.frames, whole.content, rendered(protocol, truncate(PAY)).frames]
    bodies += [rendered(protocol, end_with("odd")).frames, []]
    result = explain(tmp_path, protocol, *map(b"".join, bodies))
    due, *others = lines(result)
    assert (result.exit_code, due["state"], due["text"]) == (0, "pending_tool", "Paying.")
    assert [(c["name"], c["arguments"]) for c in due["calls"]] == [("pay", {"cents": 1000})]
    assert [(line["state"], line["calls"]) for line in others] == [
        (state, [])
        for state in ("unknown_disconnect", "incomplete", "unrecognized", "unknown_disconnect")
    ]
    assert others[2]["stop_reason"] == "odd"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, protocol):
    response = rendered(protocol, say("Grüße\u2028"))
    stream, pretty = b"".join(response.frames), json.dumps(response.whole, indent=2).encode()
    bodies = [
        saved
        for body in (stream, pretty)
        for saved in (
            body,
            body.replace(b"\n", b"\r\n"),
            codecs.BOM_UTF8 + body,
            b"\n" + body.rstrip(),
            body + b"\n \n",
        )
    ]
    found = {(line["state"], line["text"]) for line in lines(explain(tmp_path, protocol, *bodies))}
    assert found == {("answered", "Grüße\u2028")}


def test_the_prose_says_what_is_known_and_what_comes_next(tmp_path):
    body = b"".join(rendered("messages", truncate(say("\x1b[2J") + PAY)).frames)
    text = explain(tmp_path, "anthropic", body, options=()).stdout
    for part in (": incomplete", "max_tokens", 'not due pay({"cents": 1000})', "next", r"\x1b[2J"):
        assert part in text


def test_an_unreadable_file_does_not_hide_the_others(tmp_path):
    result = explain(tmp_path, "chat", b"", options=("--json", str(tmp_path / "absent")))
    assert (result.exit_code, len(lines(result))) == (1, 1)
    assert "absent: No such file" in result.stderr
