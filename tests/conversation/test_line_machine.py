"""What `line.yaml` decides in each situation, and that a fault in any of its rows would show."""

from dataclasses import replace

import pytest

from tests.support.by_hand import Hand, declared
from turnstate import ConversationBlocked, MachineError, load_machine
from turnstate.journal import call_events as c
from turnstate.journal.call_events import HookVerdict
from turnstate.machine.check import check_machine
from turnstate.machine.firing import Machine
from turnstate.machine.load import shipped_machines
from turnstate.run.line import LINE_VOCABULARY, Activity, LineFacts, LineMessage, Verdict


def calling(*events, effect="write", name=None, **options):
    hand = Hand(tools=[declared("pay", effect, **options)], name=name)
    hand.run.start = replace(hand.run.start, is_chat=True)
    return hand.ask_for("pay").tell(*events).run


FRONTS = {
    "at work": calling(),
    "interrupted": calling(),
    "abandoned": calling(),
    "approval": calling(approval=True),
    "old approval": calling(approval=True),
    "read": calling(c.WasDeferred("n-1"), effect="read"),
    "write": calling(c.WasDeferred("n-1")),
    "doubt": calling(c.Interrupted("n-1", "Lost.")),
    "other's work": calling(name="other"),
    "other's approval": calling(name="other", approval=True),
}
QUESTION, OTHERS_QUESTION = calling(confirm=True), calling(name="other", confirm=True)
# Each of these has nothing behind it.
LONE_FRONTS = {
    "question": QUESTION,
    "going on": QUESTION,
    "other's question": OTHERS_QUESTION,
    "lone approval": FRONTS["approval"],
}
# Behind each of these stands an earlier answer: with an owner, without one, or long without one.
FRONTS |= {
    **dict.fromkeys(["answered", "answer lost", "answer abandoned"], QUESTION),
    **dict.fromkeys(["other's answered", "other's abandoned"], OTHERS_QUESTION),
}
# The message's state, its if_busy, what else holds of it, the front, and what comes of a look.
DECISIONS = """
sent       wait     -         none              at_front
sent       wait     blocked   approval          in_line
in_line    wait     blocked   none              at_front
in_line    wait     blocked   approval          blocked
in_line    wait     blocked   at work           blocked
sent       wait     -         at work           in_line
sent       wait     -         approval          withdrawn refuse
sent       wait     -         doubt             withdrawn refuse
sent       reject   -         at work           withdrawn refuse
sent       reject   -         interrupted       withdrawn refuse
sent       reject   -         abandoned         in_line
sent       reject   -         old approval      withdrawn refuse
sent       steer    early     at work           in_line post
sent       steer    early     doubt             in_line post
sent       steer    early     other's work      in_line
sent       steer    early     other's approval  withdrawn refuse
sent       replace  -         at work           replacing stop
sent       replace  -         other's work      replacing stop
sent       replace  -         approval          replacing stop
sent       replace  -         read              replacing stop
sent       replace  -         write             withdrawn refuse
sent       replace  -         doubt             withdrawn refuse
sent       replace  -         other's approval  withdrawn refuse
in_line    wait     -         none              at_front
in_line    wait     -         at work           in_line wait
in_line    wait     -         interrupted       in_line adopt
in_line    wait     obstacle  interrupted       withdrawn refuse
in_line    wait     -         approval          withdrawn refuse
in_line    wait     detached  doubt             in_line wait
in_line    wait     gone      approval          left refuse
in_line    wait     detached  interrupted       in_line adopt
in_line    wait     gone      at work           in_line wait
in_line    steer    early     at work           in_line post wait
in_line    steer    early     interrupted       in_line post adopt
in_line    steer    early     approval          left post
in_line    steer    early     other's work      in_line wait
in_line    steer    early     other's approval  withdrawn refuse
replacing  replace  -         none              at_front
replacing  replace  -         at work           replacing stop wait
replacing  replace  -         interrupted       replacing stop adopt
replacing  replace  -         approval          replacing stop supersede
replacing  replace  obstacle  approval          left
replacing  replace  -         write             left
replacing  replace  -         doubt             left
replacing  replace  -         other's approval  left
replacing  replace  detached  interrupted       replacing stop adopt
replacing  replace  gone      at work           replacing stop wait
replacing  replace  detached  doubt             replacing wait
replacing  replace  gone      doubt             left refuse
"""
# An `early` message was accepted before the question was put, and a `stranger` has other labels.
# A `second` one follows an answer that was cancelled.
# `yes` and `no` are what the message has been judged to say.
ANSWERS = """
sent       wait     -             question           in_line note
sent       reject   -             question           in_line note
sent       replace  -             question           in_line note
sent       steer    -             question           in_line note
sent       wait     -             going on           in_line note
sent       wait     -             other's question   withdrawn refuse
sent       replace  -             other's question   withdrawn refuse
sent       wait     -             answered           in_line note
sent       steer    -             answered           in_line note
sent       reject   -             answered           withdrawn refuse
sent       replace  -             answered           replacing stop
sent       reject   -             answer lost        withdrawn refuse
sent       reject   -             answer abandoned   in_line note
sent       replace  -             answer abandoned   replacing stop
sent       wait     -             other's answered   withdrawn refuse
sent       reject   -             other's abandoned  withdrawn refuse
sent       wait     -             lone approval      withdrawn refuse
in_line    wait     -             question           in_line judge
in_line    steer    -             question           in_line judge
in_line    steer    -             at work            in_line wait
in_line    steer    -             interrupted        in_line adopt
in_line    steer    -             approval           withdrawn refuse
in_line    wait     yes           question           in_line post confirm
in_line    wait     no            question           declining supersede
sent       wait     second        question           in_line
sent       reject   second        answered           withdrawn refuse
sent       wait     second        other's question   withdrawn refuse
sent       wait     blocked       question           in_line
in_line    wait     blocked       question           declining supersede
in_line    wait     blocked       answered           in_line wait
in_line    wait     blocked       other's question   blocked
declining  wait     blocked       question           declining supersede
declining  wait     blocked       interrupted        blocked
in_line    wait     early         question           declining supersede
in_line    wait     early yes     question           declining supersede
in_line    wait     stranger      question           declining supersede
in_line    wait     stranger yes  question           declining supersede
in_line    wait     obstacle yes  question           withdrawn refuse
in_line    wait     -             going on           in_line wait
in_line    wait     yes           going on           in_line wait
in_line    wait     yes           other's question   withdrawn refuse
in_line    wait     yes           answered           in_line wait
in_line    wait     no            answered           in_line wait
in_line    wait     yes           answer lost        in_line adopt_next
replacing  replace  -             answered           replacing stop supersede
declining  wait     no            none               at_front
declining  wait     no            question           declining supersede
declining  wait     no            at work            declining wait
declining  wait     no            interrupted        declining adopt
declining  wait     no            doubt              left
declining  wait     obstacle no   question           left
"""
OTHER_TRIGGERS = """
in_line    steer    -         at work           taken_in   heard
in_line    wait     -         none              withdrawn  fail
in_line    wait     detached  none              left       fail
replacing  replace  -         none              withdrawn  fail
replacing  replace  gone      none              left       fail
declining  wait     -         none              withdrawn  fail
declining  wait     detached  none              left       fail
"""


def cells(table):
    return [[x.strip() for x in row.split("  ") if x.strip()] for row in table.strip().splitlines()]


CASES = [[*row, "look"] for row in cells(DECISIONS) + cells(ANSWERS)] + cells(OTHER_TRIGGERS)


def message_that(state, if_busy, besides):
    start = replace(FRONTS["at work"].start, if_busy=if_busy, at=100, conversation="c")
    message = LineMessage(replace(start, answers=QUESTION.question.question), state)
    changes = {
        "blocked": {"verdicts": [HookVerdict("Hook", "on_prompt", "blocked")], "answers": None},
        "early": {"answers": None},
        "stranger": {"labels": {"user": "another"}},
    }
    for word in besides.split():
        if word in changes:
            message.start = replace(message.start, **changes[word])
        elif word == "obstacle":
            message.obstacle = ConversationBlocked("It cannot be resumed.", "front")
        elif word == "second":
            message.follows_ended = QUESTION.question.at + 1
        elif word in ("yes", "no"):
            message.is_yes = word == "yes"
        elif word != "-":
            message.sender = word
    return message


def decided(machine, state, if_busy, besides, front, trigger):
    message, ahead = message_that(state, if_busy, besides), []
    seen = 0 if front.endswith(("abandoned", "old approval")) else 99
    is_at_work = front.endswith("work")
    if run := (FRONTS | LONE_FRONTS).get(front):
        has_owner = is_at_work or front == "going on"
        ahead.append(Activity("front", 1, run.state, run.kind, 9, seen, has_owner, False))
    if front in FRONTS:
        has_owner = is_at_work or front.endswith("answered")
        ahead.append(Activity("behind", 2, "queued", "working", 2, seen, has_owner, False))
    verdict = Verdict(state, ahead)
    row = machine.fire(state, trigger, LineFacts(message, verdict, 10, lambda _: run))
    done = {"stop": verdict.stops, "post": verdict.receiver, "refuse": verdict.refusal}
    done["note"] = verdict.question
    words = [row.dest or state, *(name for name, x in done.items() if x), verdict.then]
    return " ".join(filter(None, words))


@pytest.mark.parametrize(("state", "if_busy", "besides", "front", "expected", "trigger"), CASES)
def test_what_a_message_does(state, if_busy, besides, front, expected, trigger):
    assert decided(load_machine("line"), state, if_busy, besides, front, trigger) == expected


def faults_in(row):
    yield None
    yield replace(row, dest="left" if row.dest == "at_front" else "at_front")
    for field in ("conditions", "unless", "after"):
        for word in (words := getattr(row, field)):
            yield replace(row, **{field: tuple(x for x in words if x != word)})


@pytest.mark.parametrize(
    "row", load_machine("line").spec.rows, ids=lambda x: f"{x.source} {x.label}"
)
def test_a_fault_in_any_row_is_caught(row):
    spec = load_machine("line").spec
    for fault in faults_in(row):
        rows = [fault if x is row else x for x in spec.rows]
        faulty = replace(spec, rows=tuple(filter(None, rows)))
        with pytest.raises((MachineError, AssertionError, IndexError)):
            machine = Machine(faulty, LINE_VOCABULARY, check_machine(faulty, LINE_VOCABULARY))
            for *situation, expected, trigger in CASES:
                assert decided(machine, *situation, trigger) == expected


@pytest.mark.parametrize(
    ("old", "new", "promise"),
    [
        (
            "conditions: is_held_up, dest: left}",
            "conditions: is_held_up, dest: withdrawn}",
            "chang",
        ),
        ("[front_is_in_doubt, front_awaits_write, front_is_anothers, has", "[has", "in doubt"),
        ("conditions: replaces, dest: replacing", "conditions: replaces, dest: at_front", "begins"),
        ("[steers, front_takes_it_in], dest: null", "steers, dest: null", "owes"),
    ],
)
def test_the_checker_refutes(tmp_path, old, new, promise):
    text = shipped_machines()["line"].read_text(encoding="utf-8")
    (path := tmp_path / "line.yaml").write_text(text.replace(old, new))
    with pytest.raises(MachineError, match=f"breaks the promise.*{promise}"):
        load_machine(path)
