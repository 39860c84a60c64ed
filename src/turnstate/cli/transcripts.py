"""A conversation's messages as lines for a terminal."""

import textwrap
from collections.abc import Iterable, Iterator

from turnstate.cli.streams import one_line
from turnstate.outcome.wording import as_json_text
from turnstate.protocols.history.messages import Message
from turnstate.support.escaping import harmless

_MARGIN = 11
_QUOTE = 200


def transcript_lines(messages: Iterable[Message]) -> Iterator[str]:
    """Each line of a text is indented, so that none can pass for another speaker's."""
    for message in messages:
        text = "\n".join(filter(None, [message.text, *map(str, message.media)]))
        if message.role == "tool":
            call = message.calls[0]
            text = one_line(f"{call.name}({as_json_text(call.arguments)})", _QUOTE)
            text += f" -> {one_line(message.text, _QUOTE)}"
        if text:
            speaker = (
                "(rejected)" if message.is_internal and message.role != "system" else message.role
            )
            indented = textwrap.indent(harmless(text), " " * _MARGIN)
            yield speaker.ljust(_MARGIN) + indented.removeprefix(" " * _MARGIN)
