"""What the model is told about its calls and its answers.

The journal does not store these words. To change them is to change the history of stored runs, and
so takes a new kind of record for the new ones.
"""

from collections.abc import Sequence
from dataclasses import replace

from turnstate.protocols.base import ToolResult
from turnstate.protocols.values import json_text, text_or_json
from turnstate.run.call import Call

NOT_ACCEPTED = "Your answer was not accepted. "
WAS_INVALID = "Nothing was run. Correct the call and try again."
AFTER_SOME_EFFECT = "Error, possibly after it had some effect"
# Only Messages has an error flag, and its imitations ignore it, so the text has to say it.
_WITHOUT_RESULT = {
    "invalid": "Error: {error}\n" + WAS_INVALID,
    "failed": "Error: {error}",
    "denied": "Denied: a person did not allow this call, and it was not run. {error}",
    "errored": AFTER_SOME_EFFECT + ": {error}",
    "forbidden": "Not run: {error}",
    "blocked": "Not run: {error}",
    "duplicate": "Not run: an earlier call of the same response is identical, and stands for both. "
    "If it is really meant to happen twice, call it again.",
    "contested": "Not run: the same thing was already started elsewhere in this conversation, and "
    "whether it happened is not known yet.",
    "skipped": "Not run: the run was stopped first, and this call had no effect.",
}
_DECLINED = (
    "The user was asked to confirm this, and did not say a plain yes: {quote} If they want it "
    "after all, or want it changed, make the call again, and they will be asked again."
)
_DROPPED = "[Left out to save room. Call the tool again if you need this result.]"
_SUMMARY = (
    "[The beginning of this conversation is left out to save room. This summary of it was written "
    "by a model, and is not the user's words.]"
)
MOST_WRITES_NAMED, _WRITE_LENGTH = 30, 300


def result_for_model(call: Call, limit: int | None) -> ToolResult:
    told, before = _result(call, limit), []
    if call.changed_by:
        arguments = text_or_json(call.wire.arguments)
        before.append(f"A {call.changed_by[-1]} changed the arguments of this call to {arguments}.")
    if call.internal.confirmed and not call.declined:
        before.append(f"The user was asked, and said yes to: {json_text(call.internal.confirmed)}")
    after = [_DECLINED.format(quote=json_text(quote)) for _, quote in call.declined]
    after += call.internal.guidance
    return replace(told, text="\n".join([*before, told.text, *after])) if before or after else told


def compacted(told: ToolResult, characters: int) -> ToolResult:
    text = shortened(told.text, characters) if characters else _DROPPED
    return replace(told, text=text, data=None, media=())


def refused(call: Call, told: ToolResult) -> ToolResult:
    """Leave a result out, but keep what became of the call, so that no write is made again."""
    has_succeeded = call.state in ("succeeded", "repeated")
    fate = "The call succeeded" if has_succeeded else f"The call ended as {call.state!r}"
    text = f"[{fate}. The rest is left out, since the model refused to go on from it.]"
    return replace(told, text=text, data=None, media=())


def summary_for_model(summary: str, writes: Sequence[Call], count: int) -> str:
    """Word a summary for the model, with the latest of the `count` writes in its part.

    The writes come from the journal, since a summary that forgot one would invite a second.
    """
    lines = [
        shortened(f"{call.name}({call.wire.text}): {_result(call, None).text}", _WRITE_LENGTH)
        for call in writes[-MOST_WRITES_NAMED:]
    ]
    which = "The calls" if len(lines) == count else f"The latest of {count} calls"
    if lines:
        lines.insert(0, f"{which} in that part that may have changed something:")
    return "\n".join([_SUMMARY, summary, *lines])


def _result(call: Call, limit: int | None) -> ToolResult:
    if first := call.internal.repeats:
        arguments = json_text(first.arguments)
        told = (
            f"Not run again: this was done before, with the arguments {arguments}. "
            f"The result then: {text_or_json(first.result)}"
        )
        return ToolResult(call.wire, shortened(told, limit), False)
    was_approved = call.took("approve")
    if call.state == "handed_over":
        return ToolResult(call.wire, "Approved.", False)
    if call.state != "succeeded":
        error = "" if call.state == "skipped" else shortened(call.error or "", limit)
        state = "forbidden" if call.state == "contested" and error else call.state
        text = _WITHOUT_RESULT[state].format(error=error).strip()
        return ToolResult(call.wire, text, True, was_approved=was_approved)
    text = call.internal.note_for_model or text_or_json(call.internal.recorded_result)
    data = call.internal.recorded_result if limit is None or len(text) <= limit else None
    return ToolResult(call.wire, shortened(text, limit), False, data, call.media, was_approved)


def shortened(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    start, end = text[: limit - limit // 2], text[len(text) - limit // 2 :]
    gap = f"[Cut: {len(text) - limit:,} of {len(text):,} characters are left out here.]"
    return f"{start}\n{gap}\n{end}"


def repair_request(problems: Sequence[str]) -> str:
    return NOT_ACCEPTED + " ".join(problems)
