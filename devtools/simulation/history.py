"""Hold each request against what was said before its latest message."""

from collections.abc import Iterator

from devtools.simulation.truth import MESSAGE_TEXT, Message, Truth

_SUMMARY = "left out to save room"


def complaints_about_history(truth: Truth) -> Iterator[str]:
    messages = {x.text: x for x in truth.messages}
    refusing = {x.conversation for x in truth.messages if x.text in truth.refused_histories}
    summarised = ""
    for number, request in enumerate(truth.requests, 1):
        if request.is_for_summary:
            summarised += request.history
            continue
        if not (held := MESSAGE_TEXT.findall(request.history)):
            continue  # An inner agent is told only its errand.
        latest = messages[held[-1]]
        if truth.may_have_deleted(latest.conversation, 0):
            continue
        if latest.conversation in refusing:
            continue  # What was refused is left out on purpose.
        has_summary = _SUMMARY in request.history
        for said in _said_before(truth, latest, messages):
            if said not in request.history and not (has_summary and said in summarised):
                yield f"history: request {number} holds {latest.text}, and lacks {said}"


def _said_before(truth: Truth, latest: Message, messages: dict[str, Message]) -> Iterator[str]:
    """Yield the messages that come before this one, and the replies that they had by then."""
    line = MESSAGE_TEXT.findall(" ".join(truth.transcripts.get(latest.conversation, ())))
    if latest.follows:
        earlier = [x for x in truth.messages if x.run_id == latest.follows and x.was_answered]
    elif latest.text in line:
        earlier = [messages[text] for text in line[: line.index(latest.text)]]
    else:
        return  # It has been edited, or was sent to a branch.
    # No model is shown a yes that answers turnstate's question.
    yield from (x.text for x in earlier if not x.is_yes)
    run_ids = {x.run_id for x in earlier}
    for told in (x for x in truth.told if x.outcome.run_id in run_ids and x.at < latest.sent):
        if told.outcome.reply in truth.whole_answers:
            yield told.outcome.reply
