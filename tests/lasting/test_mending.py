"""A conversation goes on after a server has rejected a part of its history."""

import json
import random
import struct

import pytest

from tests.support.by_hand import Hand, trouble, wire
from turnstate import Agent, Limits, Media, Model, Runs, summarise, tool
from turnstate.journal.view_changes import Mended
from turnstate.protocols.faults import Fault, read_fault
from turnstate.run.events import Stop
from turnstate.testing import (
    ScriptedModel,
    call,
    http_error,
    raw,
    refuse,
    say,
    server_call,
    think,
)
from turnstate.testing.objections import SERVERS

DONE = say("Done.")


def png(side=4, *, size=0, called="image/png"):
    head = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", side, side)
    return Media.from_bytes(head + bytes(16 + size), called)


def model_at(server, name="other"):
    return Model(f"{server.protocol}:{name}", base_url=server.base_url)


def sent(server):
    return json.dumps(server.requests[-1].history)


def images_in(server):
    return sent(server).count("iVBOR")


@tool(effect="read")
def look(side: int = 4, size: int = 0) -> Media:
    return png(side, size=size)


@pytest.mark.parametrize(
    ("like", "mark"),
    [("gemini", "skip_thought_signature_validator"), ("deepseek-thinking", "reasoning_content")],
)
async def test_a_fallback_takes_over_in_a_tool_loop(model, shop, like, mark):
    model.play([think("Pay.") + call(shop.pay, cents=5), http_error(503)])
    with ScriptedModel("chat", [call(shop.balance), DONE], objects_like=like) as second:
        agent = model.agent(tools=[shop.pay, shop.balance], fallback=[model_at(second)])
        outcome = await agent.run("Pay.")
    assert (outcome.state, shop.paid, len(second.objections)) == ("completed", [5], 1)
    assert sent(second).count(mark) == 2
    assert "The history was mended" in outcome.explanation


@pytest.mark.parametrize(
    ("protocol", "words"),
    [
        ("chat", "Function call is missing a thought_signature"),
        ("messages", "messages.1.content.0.type: Expected `thinking`, but found `tool_use`"),
    ],
)
async def test_a_server_that_takes_no_stand_in_gets_a_new_turn(chat, shop, protocol, words):
    def picky(request):
        return DONE if request.history[-1]["content"] == "Continue." else http_error(400, words)

    chat.play([call(shop.pay, cents=5), http_error(503)])
    with ScriptedModel(protocol, picky) as second:
        outcome = await chat.agent(tools=[shop.pay], fallback=[model_at(second)]).run("Pay.")
    assert (outcome.state, shop.paid, second.rejections) == ("completed", [5], [])


async def test_a_server_that_wants_more_than_empty_reasoning_gets_a_space(chat, shop):
    def picky(request):
        turns = [x for x in request.history if x.get("tool_calls")]
        if not all(x.get("reasoning_content") for x in turns):
            return http_error(400, "The `reasoning_content` must be passed back to the API.")
        return DONE if turns else call(shop.balance)

    chat.play(picky)
    assert (await chat.agent(tools=[shop.balance]).run("Look.")).ok
    assert chat.requests[-1].history[1]["reasoning_content"] == " "


@pytest.mark.parametrize("protocol", ["responses", "messages"])
async def test_reasoning_of_another_account_is_left_out_once(protocol, store, shop):
    script = [think("Old.") + call(shop.balance), think("Older.") + DONE]
    with (
        ScriptedModel(protocol, script) as first,
        ScriptedModel(protocol, [DONE], objects_like="other-account") as second,
    ):
        agent = first.agent(tools=[shop.balance], store=store)
        before = await agent.run("Look.", conversation="c")
        moved = agent.with_(model=model_at(second, "scripted"))
        for _ in range(3):
            assert (await moved.run("Again.", conversation="c")).ok
    assert len(second.objections) == 1 and not second.rejections
    assert "Old" not in sent(second) and len(second.requests[-1].results) == 1
    assert "Old" in str((await agent.runs.get(before.run_id)).history)


async def test_server_work_that_needs_its_reasoning_is_told_as_text(responses):
    def picky(request):
        kinds = [x.get("type") for x in request.history]
        if "reasoning" in kinds:
            return http_error(400, "It could not be verified.", code="invalid_encrypted_content")
        if "web_search_call" in kinds:
            return http_error(400, "Item 'ws' was provided without its required 'reasoning' item")
        return DONE

    responses.play([think("Search.") + server_call() + DONE])
    agent = responses.agent()
    await agent.run("Search.", conversation="c")
    responses.play(picky)
    assert (await agent.run("So?", conversation="c")).ok
    assert "web_search_call" in sent(responses)


async def test_roles_alternate_after_a_message_with_no_answer():
    with ScriptedModel("chat", [http_error(401), DONE], objects_like="alternating") as server:
        agent = server.agent()
        outcomes = [await agent.run(x, conversation="c") for x in ("One.", "Two.", "Three.")]
    assert [x.state for x in outcomes] == ["failed", "completed", "completed"]
    assert len(server.objections) == 1
    assert [x["content"] for x in server.requests[-1].history if x["role"] == "user"] == [
        "One.",
        "Two.",
        "Three.",
    ]


def refusing(request):
    return refuse() if "FLAGGED" in json.dumps(request.history) else DONE


@pytest.mark.parametrize("protocol", ["responses", "messages", "chat"])
async def test_a_refused_message_is_left_out_but_stays_in_the_transcript(protocol, store):
    with ScriptedModel(protocol, refusing) as server:
        agent = server.agent(store=store)
        texts = ["Hello.", "FLAGGED one", "FLAGGED two", "When do you open?", "Thanks."]
        outcomes = [await agent.run(text, conversation="c") for text in texts]
    assert [x.ok for x in outcomes] == [True, False, False, True, True]
    assert len(server.requests) == len(texts)
    assert "Hello." in sent(server) and "When do you open?" in sent(server)
    assert [x.text for x in outcomes[-1].transcript if x.role == "user"] == texts


async def test_a_refused_message_goes_whole_to_a_model_that_is_asked_in_its_place(messages, chat):
    messages.play(refusing)
    chat.play([DONE])
    agent = messages.agent()
    refused = await agent.run("FLAGGED")
    assert (await agent.with_(model=model_at(chat)).run(after=refused)).ok
    assert "FLAGGED" in sent(chat)


async def test_a_refused_result_is_left_out_and_its_write_is_still_told(messages):
    def publish() -> str:
        return "FLAGGED"

    messages.play(lambda x: call(publish) if len(x.history) == 1 else refusing(x))
    agent = messages.agent(tools=[publish])
    assert (await agent.run("Publish.", conversation="c")).state == "refused"
    assert (await agent.run("Well?", conversation="c")).ok
    assert messages.requests[-1].results[0].startswith("[The call succeeded.")


async def test_a_refused_message_in_a_history_is_left_out(messages):
    messages.play(refusing)
    history = (await messages.agent().run("FLAGGED")).history
    agent = messages.agent()
    assert not await agent.run("Hello.", history=history, conversation="c")
    assert await agent.run("Hello?", conversation="c")


async def test_a_summary_does_not_bring_a_refused_message_back(messages, chat):
    messages.play(refusing)
    chat.play([say("<think>MUSING</think>They talked.")])
    agent = messages.agent(compact=summarise(model_at(chat)))
    for text in ("FLAGGED", "one " * 300, "two " * 300):
        await agent.run(text, conversation="c")
    messages.play([http_error(400, "prompt is too long"), DONE])
    assert (await agent.run("So?", conversation="c")).ok
    assert "FLAGGED" not in sent(chat)
    assert "They talked." in sent(messages) and "MUSING" not in sent(messages)


async def test_an_image_in_the_message_at_hand_is_never_left_out(model):
    with ScriptedModel(model.protocol, [DONE], objects_like="text-only") as blind:
        agent = blind.agent()
        failed = await agent.run(["What is this?", png()], conversation="c")
        assert failed.state == "failed" and "not a multimodal model" in failed.explanation
        assert (await agent.run(after=failed)).state == "failed"
        assert (await agent.run("Never mind.", conversation="c")).ok
        assert "Left out: an image" in sent(blind)
        assert not await agent.run(["And this?", png()], conversation="c")
    model.play([DONE])
    assert await agent.with_(model=model_at(model)).run("Can you see?", conversation="c")
    assert images_in(model) == 2


async def test_a_damaged_image_goes_and_the_sound_ones_stay():
    with ScriptedModel("messages", [DONE], objects_like="anthropic") as server:
        agent = server.agent()
        damaged = Media.from_bytes(b"<html>Not found</html>", "image/png")
        prompts = [["One.", png()], ["Two.", damaged], "Three."]
        assert [(await agent.run(x, conversation="c")).ok for x in prompts] == [True, False, True]
    assert images_in(server) == 1


async def test_an_image_goes_out_under_the_type_of_its_bytes(model):
    model.play([DONE])
    assert await model.agent().run(["Look.", png(called="image/jpeg")])
    assert "image/jpeg" not in sent(model) and images_in(model) == 1


async def test_too_many_images_lose_the_older_half():
    script = [*(call(look, side=2400 + n) for n in range(22)), DONE]
    with ScriptedModel("messages", script, objects_like="anthropic") as server:
        assert await server.agent(tools=[look]).run("Look.")
    assert (images_in(server), len(server.objections)) == (11, 1)


async def test_too_many_bytes_lose_images_before_any_text(model):
    script = [*(call(look, size=300_000 + n) for n in range(3)), DONE]
    with ScriptedModel(model.protocol, script, objects_like="proxy") as server:
        outcome = await server.agent(tools=[look]).run("Look.")
    assert outcome.ok and images_in(server) == 1
    assert "compacting" not in [x.dest for x in outcome.path]


@pytest.mark.parametrize("compact", [{}, {"compact": None}])
@pytest.mark.parametrize("error", [http_error(413), http_error(400, "prompt is too long")])
async def test_a_message_that_did_not_fit_is_cut_for_the_next(chat, compact, error):
    chat.play(lambda x: error if len(json.dumps(x.history)) > 10_000 else DONE)
    agent = chat.agent(**compact)
    texts = ["a" * 3000, "b" * 20_000, "Sorry."]
    states = [(await agent.run(text, conversation="c")).state for text in texts]
    assert states == ["completed", "incomplete", "completed"]
    assert texts[0] in sent(chat) and "18,000 more characters" in sent(chat)


async def test_a_mend_that_did_not_help_is_not_kept(chat, store):
    chat.play([DONE, http_error(400, "No image today."), http_error(400), DONE])
    agent = chat.agent(store=store)
    prompts = [["Look.", png()], "And?", "And now?"]
    assert [(await agent.run(x, conversation="c")).ok for x in prompts] == [True, False, True]
    assert [json.dumps(x.history).count("iVBOR") for x in chat.requests] == [1, 1, 0, 1]


async def test_a_mend_holds_for_one_conversation_and_in_another_process(tmp_path):
    with ScriptedModel("chat", [DONE], objects_like="text-only") as server:
        path = tmp_path / "runs.db"
        for prompt in (["Look.", png()], "And?"):
            outcome = await server.agent(store=path).run(prompt, conversation="c")
        assert (await Runs(path).get(outcome.run_id)).history == outcome.history
        assert await server.agent(store=path).run("More.", conversation="c")
        assert len(server.objections) == 2
        assert not await server.agent(store=path).run(["Look.", png()], conversation="d")


async def test_a_template_that_raises_is_mended_and_then_leaves_room_for_a_fallback(chat, messages):
    chat.play([http_error(500, "image input is not supported")])
    messages.play([DONE])
    agent = chat.agent(fallback=[model_at(messages)])
    assert await agent.run(["Look.", png()])
    assert images_in(messages) == 1


async def test_a_response_that_failed_for_an_image_is_mended(responses):
    failed = {"type": "response.failed", "response": {"status": "failed", "output": []}}
    failed["response"]["error"] = {"code": "invalid_image", "message": "It is damaged."}
    responses.play([call(look), raw(f"data: {json.dumps(failed)}\n\n"), DONE])
    assert await responses.agent(tools=[look]).run("Look.")
    assert images_in(responses) == 0


@pytest.mark.parametrize(
    ("status", "words", "mend"),
    [
        (
            400,
            "thinking is enabled but reasoning_content is missing in a message",
            "empty_reasoning",
        ),
        (400, "'messages.2': property 'reasoning_content' is unsupported", "drop_reasoning"),
        (400, "messages.1.content.0.thinking.signature: Field required", "drop_reasoning"),
        (400, "each thinking block must contain thinking", "drop_reasoning"),
        (400, "Corrupted thought signature.", "drop_reasoning"),
        (404, "Item with id 'rs_1' not found. Items are not persisted.", "drop_reasoning"),
        (500, "Conversation roles must alternate user/assistant", "alternate_roles"),
        (400, "request contains 52 images, exceeding the maximum of 50", "drop_media"),
        (400, "Image count 5 exceeds limit 4 per request.", "drop_media"),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", "drop_media"),
        (400, "messages[4]: unknown variant `image_url`, expected `text`", "drop_images"),
        (404, "No endpoints found that support image input", "drop_images"),
        (400, "The PDF specified was not valid.", "drop_pdfs"),
        (429, "Too many images a minute.", None),
        (400, "Invalid schema for function 'view_image'", None),
    ],
)
def test_the_first_remedy_for_a_servers_words(status, words, mend):
    remedies = read_fault({"message": words}, status).remedies
    assert next((name for name, _ in remedies), None) == mend


async def test_a_spending_limit_lets_the_fallback_answer(messages, chat):
    messages.play([http_error(400, "You have reached your specified API usage limits.")])
    chat.play([DONE])
    assert await messages.agent(fallback=[model_at(chat)]).run("Hello.")


KINDS = [
    (protocol, like) for protocol, servers in SERVERS.items() for like in [*servers, "refuses"]
]
PROMPTS = [
    "Hello.",
    "FLAGGED",
    "long " * 250_000,
    ["Look.", png()],
    ["Look.", png(called="image/gif")],
    ["Look.", png(size=500_000)],
    ["Look.", *[png(2400)] * 11],
    ["Look.", Media.from_bytes(b"damaged", "image/png")],
]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("protocol", "like"), KINDS)
async def test_after_any_rejection_the_next_plain_message_is_answered(protocol, like, seed):
    """Some server or other has the conversation first, and then one that objects."""
    chance, writes = random.Random(f"{protocol} {like} {seed}"), []

    def note(number: int) -> str:
        writes.append(number)
        return chance.choice(["Noted.", "FLAGGED"])

    def erratic(request):
        if like == "refuses" and "FLAGGED" in json.dumps(request.history):
            return refuse()
        reasoning = think(f"Hm {chance.random()}.") if chance.random() < 0.5 else say("")
        steps = [DONE, DONE, call(look, size=chance.randrange(9)), call(note, number=len(writes))]
        return reasoning + chance.choice(steps) if chance.random() < 0.9 else http_error(401)

    first_protocol = chance.choice([protocol, *SERVERS])
    with (
        ScriptedModel(first_protocol, erratic) as first,
        ScriptedModel(
            protocol, erratic, objects_like=None if like == "refuses" else like
        ) as second,
    ):
        agent = Agent(model_at(first), tools=[look, note], limits=Limits(backoff_seconds=0))
        for _ in range(chance.randrange(3) if like != "refuses" else 0):
            await agent.run(chance.choice(["Hello.", ["Look.", png()]]), conversation="c")
        agent = agent.with_(model=model_at(second))
        for _ in range(chance.randrange(1, 5)):
            await agent.run(chance.choice(PROMPTS), conversation="c")
        second.play(refusing if like == "refuses" else [DONE])
        outcome = await agent.run("When do you open?", conversation="c")
    assert outcome.ok, outcome.explanation
    assert "When do you open?" in sent(second) and not second.rejections
    assert writes == list(range(len(writes)))


DAMAGED = {"code": "invalid_image"}


@pytest.mark.parametrize("word", ["failed", "failed.x"])
@pytest.mark.parametrize("is_retrieved", [False, True])
def test_a_failed_response_can_be_an_objection(word, is_retrieved):
    hand = Hand("responses").tell(*[trouble("stream_lost", "resp_1")] * is_retrieved)
    assert hand.tell(wire(word, error=Fault("No.", **DAMAGED))).asked == ["Mend"]


def test_nothing_is_mended_after_a_servers_tool_may_have_acted():
    error = trouble("stream_error", **DAMAGED)
    assert Hand(tools=[{"type": "mcp"}]).tell(error).run.state == "failed"
    assert Hand().tell(error).run.state == "mending"


def test_mending_goes_on_after_a_crash_and_ends_in_any_case():
    hand, error = Hand(), trouble("http_error", status=400, **DAMAGED)
    for _ in range(16):
        assert hand.tell(error).resume().asked == ["Mend"]
        hand.tell(Mended("drop_images", None))
    assert hand.tell(error).run.state == "failed"


@pytest.mark.parametrize(("trigger", "state"), [("cancel", "cancelled"), ("deadline", "exhausted")])
def test_a_stop_ends_it(trigger, state):
    hand = Hand().tell(trouble("http_error", status=400, **DAMAGED), Stop(trigger))
    assert (hand.tell(Mended("drop_images", None)).run.state, hand.run.edits.mends) == (state, [])


async def test_a_guard_of_your_own_that_fails(chat, tmp_path):
    def is_fine(outcome):
        raise OSError

    (machine := tmp_path / "own.yaml").write_text(
        "name: own\nextends: chat\nguards: [is_fine]\ntransitions:\n"
        "  - {source: mending, trigger: not_mended, conditions: is_fine, dest: failed}"
    )
    chat.play([http_error(400, **DAMAGED)])
    outcome = await chat.agent(machine=machine, guards=[is_fine]).run("Go.")
    assert outcome.path[-1].trigger == "guard_failed"


def with_window(characters):
    def script(request):
        fits = len(json.dumps(request.history)) < characters
        return DONE if fits else http_error(400, "prompt is too long")

    return script


async def test_a_history_keeps_its_instructions_and_what_was_answered(chat):
    rules, contract = "Rule. " * 600 + "NEVER REFUND", "Clause. " * 600 + "SIGNED"
    said = [("system", rules), ("user", contract), ("assistant", "Read.")]
    history = [{"role": role, "content": text} for role, text in said]
    chat.play(with_window(20_000))
    agent = chat.agent()
    assert not await agent.run("paste " * 9000, history=history, conversation="c")
    assert await agent.run("Hello.", conversation="c")
    assert chat.requests[-1].history[:3] == history


async def test_the_images_of_a_history_go_by_halves_and_not_from_the_message_at_hand(chat):
    def script(request):
        is_too_many = json.dumps(request.history).count("iVBOR") > most
        return http_error(400, "Too many images in request.") if is_too_many else DONE

    agent, outcome, most = chat.agent(), None, 9
    chat.play(script)
    for _ in range(4):
        outcome = await agent.run(["Look.", png()], after=outcome)
    most = 3
    assert await agent.run("So?", history=outcome.history) and images_in(chat) == 2
    most = 0
    assert (await agent.run(history=outcome.history[:-1])).state == "failed"


async def test_a_paste_is_cut_for_each_model_that_it_does_not_fit(chat, messages):
    is_down = False
    chat.play(lambda x: http_error(503) if is_down else with_window(30_000)(x))
    messages.play(with_window(30_000))
    agent, models = chat.agent(fallback=[model_at(messages)]), []
    assert not await agent.run("x " * 40_000, conversation="c")
    for is_down in (True, False):  # noqa: B007
        outcome = await agent.run("Hello.", conversation="c")
        models.append(outcome.ok and outcome.model)
    assert models == ["messages:other", "chat:scripted"]


@pytest.mark.parametrize(("effect", "refusals"), [("read", 1), ("write", 2)])
async def test_refused_words_in_a_calls_arguments_go_too(messages, effect, refusals):
    @tool(effect=effect)
    def note(text: str) -> str:
        return "Noted."

    messages.play(lambda x: call("note", text="FLAGGED") if len(x.history) == 1 else refusing(x))
    agent = messages.agent(tools=[note])
    states = [(await agent.run("Hello.", conversation="c")).state for _ in range(4)]
    assert states == ["refused"] * refusals + ["completed"] * (4 - refusals)
    assert messages.requests[-1].results[0].startswith("[The call succeeded.")


async def test_arguments_that_did_not_fit_are_cut(model):
    def save(name: str, text: str) -> str:
        return "Saved."

    saving = call(save, name="report", text="x" * 50_000)
    model.play(lambda x: saving if len(x.history) == 1 else with_window(30_000)(x))
    agent = model.agent(tools=[save])
    assert [(await agent.run("Go.", conversation="c")).ok for _ in range(2)] == [False, True]
    assert "report" in sent(model) and model.requests[-1].results == ["Saved."]


async def test_a_passing_fault_that_names_an_image_is_only_retried(chat):
    chat.play([DONE, http_error(500, "The vision worker crashed on an image. Retry."), DONE])
    agent = chat.agent()
    for prompt in (["Look.", png()], "What colour?"):
        assert await agent.run(prompt, conversation="c")
    assert images_in(chat) == 1
