"""Put a quote or a notice to the rules about text, as far as it repeats what a model wrote.

Such words are the policy author's, and may break a rule that is meant for the model. So a rule
counts only if it is broken by the model's part too, or not at all without that part.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.task_records import BrokenRule
from turnstate.protocols.values import JSON
from turnstate.run.consent import Quote, one_line
from turnstate.task.definitions import BoundExpression
from turnstate.task.facts import Dialogue
from turnstate.task.policy import Governor, PolicyView, entry_for_text

_LEFT_OUT = "…"
_NUMBER = re.compile(r"[-+]?[0-9.,]+")
_FOR_MODEL = "The user would be shown words from your arguments that are not allowed."


def texts_in(value: JSON) -> Iterator[str]:
    """Yield each text in JSON data, keys included, as a quote would show it."""
    if isinstance(value, str):
        yield one_line(value)
    elif isinstance(value, dict):
        yield from texts_in([*value, *value.values()])
    elif isinstance(value, list):
        for part in value:
            yield from texts_in(part)


@dataclass(frozen=True)
class Echoes:
    """Judges the words that turnstate would show the user about one call."""

    governors: Sequence[Governor]
    ledger: Ledger
    call: Entry
    dialogue: Dialogue
    declared: Collection[str] = ()
    """The texts in the tools' schemas, such as names and choices. They are not the model's."""

    def broken_by_quote(self, quote: Quote) -> list[BrokenRule]:
        """Return the rules that the model's part of a quote breaks."""
        if not self._has_rules:
            return []
        names, is_write = self.call.names, self.call.is_write
        rules = (x.policy.rules_for("quote", names, is_write=is_write) for x in self.governors)
        expressions = [rule.require for each in rules for _, _, rule in each]
        broken = self._broken(quote.text, self._sources(expressions, quote.arguments))
        return [replace(x, says=f"{_FOR_MODEL} {x.says}") for x in broken]

    def screened_notice(self, notice: str, expression: BoundExpression) -> str:
        """Return the notice, without the model's part if that breaks a rule."""
        if not self._has_rules:
            return notice
        notice, sources = one_line(notice), self._sources([expression], ())
        if not self._broken(notice, sources):
            return notice
        notice = _without(self._found_in(notice, sources), notice, _LEFT_OUT)
        # What the expression has cut or changed cannot be found, so then nothing is told.
        return "" if self._broken(notice, sources) else notice

    @property
    def _has_rules(self) -> bool:
        return any("text" in governor.policy.subjects for governor in self.governors)

    def _broken(self, words: str, sources: Sequence[str]) -> list[BrokenRule]:
        if not (broken := self._broken_by(words)):
            return []
        found = self._found_in(words, sources)
        parts = "\n".join(sources), "\n".join(_passages(found, words))
        by_model = {key for part in parts for key in self._broken_by(part)}
        # An argument can also complete the author's sentence. To name an amount is a quote's job.
        frame = _without([x for x in found if not _NUMBER.fullmatch(x)], words, "")
        by_model |= broken.keys() - self._broken_by(frame).keys()
        # A rule that an empty text breaks asks for something, which no argument has to supply.
        by_model -= self._broken_by("").keys()
        return [rule for key, rule in broken.items() if key in by_model]

    def _broken_by(self, text: str) -> dict[object, BrokenRule]:
        call, dialogue = self.call, replace(self.dialogue, text=text, calls=list)
        no_call = entry_for_text(call.at, call.tasks, call.content.given, call.now)
        views = [PolicyView(governor, self.ledger, call.tasks) for governor in self.governors]
        return {
            (place, broken.task, broken.rule): broken
            for place, view in enumerate(views)
            for broken in view.broken_by("text", no_call, dialogue)
        }

    def _sources(
        self, expressions: Sequence[BoundExpression], taken: Collection[str] | None
    ) -> list[str]:
        """Return the model's texts in the arguments that the words are made of."""
        arguments = self.call.content.arguments
        read = {name for expression in expressions for name in expression.arguments_read}
        if taken is None or None in read:
            values: list[JSON] = [arguments]
        else:
            values = [value for name, value in arguments.items() if name in read or name in taken]
        if any("calls" in expression.variables for expression in expressions):
            values.append(self.dialogue.calls())
        return [text for text in texts_in(values) if text not in self.declared]

    def _found_in(self, words: str, sources: Sequence[str]) -> list[str]:
        """Return the model's texts that stand in the words, the longest first.

        A fact or a database can bring back any earlier call's arguments. A single word of those
        may as well be the author's own.
        """
        earlier = texts_in([entry.content.arguments for entry in self.ledger.entries()])
        earlier = (x for x in earlier if not x.isalpha() and x not in self.declared)
        return sorted({x for x in (*sources, *earlier) if x and x in words}, key=len, reverse=True)


def _passages(texts: Sequence[str], words: str) -> list[str]:
    """Return the texts as they stand in the words. Those side by side make one passage."""
    one = "|".join(map(re.escape, texts))
    return re.findall(rf"(?:{one})(?:\W*?(?:{one}))*", words) if texts else []


def _without(texts: Sequence[str], words: str, mark: str) -> str:
    """Put the mark for each passage of those texts, unless it is inside a longer word."""
    passages = sorted({*_passages(texts, words)}, key=len, reverse=True)
    one = "|".join(map(re.escape, passages))
    return re.sub(rf"(?<!\w)(?:{one})(?!\w)", mark, words) if passages else words
