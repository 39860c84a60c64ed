"""`decide` on its own: an event goes in, and records and effects come out."""

import pytest
import transitions

from tests.support.by_hand import Hand, declared, trouble, wire
from turnstate import Limits, Outcome
from turnstate.journal import records as r
from turnstate.protocols.model_spec import Route
from turnstate.run import events as e
from turnstate.run.folding import fold

DEADLINE = e.Stop("deadline")
LOST = trouble("stream_lost", "resp_1", should_retry=True)
NO_RETRIES = Limits(retries=0)


def test_the_records_are_the_whole_change():
    hand = Hand(tools=[declared("pay")])
    before = list(hand.run.journal)
    hand.ask_for("pay")
    assert hand.asked == ["RunTool"]
    assert Outcome(fold(before + hand.records)).to_dict() == Outcome(hand.run).to_dict()


def test_the_same_events_give_the_same_journal():
    one, other = (Hand(tools=[declared("pay")]).tell(LOST, e.Waited(None)) for _ in range(2))
    assert one.ask_for("pay").run.journal == other.ask_for("pay").run.journal


def test_an_illegal_trigger_raises():
    with pytest.raises(transitions.MachineError, match="'waited' is illegal in 'generating'"):
        Hand().tell(e.Waited(None))
    with pytest.raises(transitions.MachineError, match="'waited' is illegal in 'running'"):
        Hand(tools=[declared("pay")]).ask_for("pay").tell(e.Waited("n-1"))


@pytest.mark.parametrize(
    ("event", "trigger"),
    [(e.Waited(None), "waited"), (wire("stop"), "wire.stop"), (r.Checked([]), "checks_passed")],
)
def test_a_trigger_that_a_stop_has_overtaken_is_recorded(event, trigger):
    hand = Hand().tell(e.Stop("cancel"), event)
    assert (hand.records, hand.effects) == ([r.Ignored("cancelled", trigger)], [])


@pytest.mark.parametrize(
    ("protocol", "reply", "state"),
    [
        ("chat", wire("stop", "pay"), "pending_tool"),
        ("chat", wire("function_call"), "unrecognized"),
        ("chat", wire("abort", "pay"), "incomplete"),
        ("chat", wire("repetition"), "incomplete"),
        ("chat", wire("error"), "failed"),
        ("chat", trouble("http_error", status=400, code="content_filter"), "refused"),
        ("chat", trouble("stream_error", code="content_filter"), "refused"),
        ("messages", wire("end_turn", "pay"), "pending_tool"),
        ("messages", wire("compaction"), "generating"),
        ("messages", wire("pause_turn", unknown_items=["odd"]), "unrecognized"),
        ("messages", wire("server_timeout"), "incomplete"),
        ("messages", wire("schema_enforcement_failed"), "failed"),
        ("ollama", wire("load"), "unrecognized"),
        ("ollama", wire("unload"), "unrecognized"),
        ("ollama", trouble("stream_error", code="exceed_context_size_error"), "generating"),
    ],
)
def test_what_an_ending_leads_to(protocol, reply, state):
    hand = Hand(protocol, tools=[declared("pay")], limits=NO_RETRIES).tell(reply)
    assert hand.run.state == state
    assert ("RunTool" in hand.asked) == (state == "pending_tool")


def failed(word, code):
    return wire(word, error=trouble("http_error", code=code).error)


@pytest.mark.parametrize("before", [[], [LOST]], ids=["generating", "retrieving"])
@pytest.mark.parametrize(
    ("reply", "state"),
    [
        *(
            (wire(f"incomplete{reason}", "pay"), "incomplete")
            for reason in ("", ".max_messages", ".steered", ".reasoning_deadline_exceeded")
        ),
        (wire("incomplete.content_filter"), "refused"),
        *(
            (failed(word, code), state)
            for word in ("failed", "failed.x")
            for code, state in [
                ("context_length_exceeded", "incomplete"),
                ("content_filter", "refused"),
                ("server_error", "backing_off"),
                ("invalid_prompt", "failed"),
            ]
        ),
        (wire("odd", "pay"), "unrecognized"),
        (trouble("unreadable"), "failed"),
        (wire("queued", transport="unfinished", response_id="resp_1"), "retrieving"),
    ],
)
def test_a_response_means_the_same_when_it_is_read_by_its_id(before, reply, state):
    hand = Hand("responses", tools=[declared("pay")]).tell(*before, reply)
    assert (hand.run.state, hand.states) == (state, [])


def test_a_retrieved_response_that_hit_our_cap_is_made_again_with_more():
    hand = Hand("responses")
    hand.plan = hand.plan.on_route(Route(is_imitation=True))
    hand.tell(LOST, wire("incomplete.max_output_tokens"))
    assert (hand.run.state, hand.run.attempt.request.cap) == ("generating", 16384)


@pytest.mark.parametrize(("before", "state"), [([], "cancelled"), ([LOST], "unknown_disconnect")])
def test_a_response_that_the_server_gave_up(before, state):
    assert Hand("responses", limits=NO_RETRIES).tell(*before, wire("cancelled")).run.state == state


def test_a_stored_response_that_is_not_found_is_made_again():
    hand = Hand("responses").tell(LOST, trouble("not_retrieved", status=404))
    assert hand.run.state == "backing_off"


def test_a_run_can_be_cancelled_while_it_reads_a_response_again():
    hand = Hand("responses").tell(LOST)
    assert hand.run.state == "retrieving"
    assert hand.tell(e.Stop("cancel")).run.state == "cancelled"


def test_a_retrieval_that_fails_for_a_moment_is_tried_again():
    hand = Hand("responses").tell(LOST, trouble("not_retrieved", status=503))
    assert (hand.run.state, hand.asked) == ("retrieving", ["Retrieve"])


@pytest.mark.parametrize("word", ["queued", "in_progress"])
@pytest.mark.parametrize(("retries", "state"), [(1, "backing_off"), (0, "unknown_disconnect")])
@pytest.mark.parametrize("response_id", [None, "resp_1"])
def test_a_response_that_never_ends_is_no_answer(word, retries, state, response_id):
    hand = Hand("responses", limits=Limits(retries=retries))
    while hand.run.state in ("generating", "retrieving"):
        hand.tell(wire(word, transport="unfinished", response_id=response_id))
    assert hand.run.state == state


def test_a_server_that_is_gone_after_a_lost_response_leaves_it_unknown():
    hand = Hand().tell(LOST, e.Waited(None), trouble("not_sent"))
    assert hand.run.state == "unknown_disconnect"


@pytest.mark.parametrize("before", [LOST, wire("stop", answer="Hi.")])
def test_the_deadline_ends_a_wait_or_a_check(before):
    assert Hand().tell(before, DEADLINE).run.state == "exhausted"


def own_machine(tmp_path, protocol, row):
    text = f"name: mine\nextends: {protocol}\nguards: [broken]\ntransitions:\n  - {{{row}}}\n"
    (path := tmp_path / "mine.yaml").write_text(text)
    return {"machine": path, "guards": {"broken": lambda _: 1 / 0}, "tools": [declared("pay")]}


@pytest.mark.parametrize(
    ("protocol", "source", "trigger", "events"),
    [
        ("chat", "ready", "send", []),
        ("chat", "backing_off", "waited", [LOST, e.Waited(None)]),
        ("chat", "pending_tool", "dispatch", [wire("tool_calls", "pay")]),
        ("chat", "answered", "checks_passed", [wire("stop"), r.Checked([])]),
        ("responses", "retrieving", "wire.completed", [LOST, wire("completed")]),
    ],
)
def test_a_guard_that_raises_fails_the_run(tmp_path, protocol, source, trigger, events):
    row = f"source: {source}, trigger: {trigger}, conditions: broken, dest: refused"
    hand = Hand(protocol, **own_machine(tmp_path, protocol, row)).tell(*events)
    last = hand.run.path[-1]
    assert (last.source, last.dest, hand.states) == (source, "failed", [])
    assert last.why == "The guard broken raised ZeroDivisionError."


def test_a_word_that_a_user_takes_for_calls_needs_some(tmp_path):
    row = "source: generating, trigger: wire.act, dest: pending_tool"
    hand = Hand(**own_machine(tmp_path, "chat", row)).tell(wire("act"))
    assert hand.run.state == "unrecognized"
