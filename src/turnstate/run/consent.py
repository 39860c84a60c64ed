"""The user's yes: the quote for a call, the question that is put, and what counts as agreeing."""

import json
import re
import unicodedata
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from turnstate.journal.ledger import Entry
from turnstate.journal.task_records import Ruled
from turnstate.protocols.values import Object
from turnstate.support.escaping import harmless
from turnstate.task.facts import exact_arguments

FOR_MODEL = (
    "Calling this does not run it yet: the user is first shown the exact details and asked to "
    "confirm. So call it at once, and do not ask for confirmation yourself."
)

_THAT_IS = "(?:thats|that is|its|it is|this is|everything is|the details are)"
_AGREEING = (
    "y|yes|yeah|yea|ya|yep|yup|aye|k|ok|okay|sure|sure thing|alright|all right|absolutely|"
    "definitely|certainly|of course|correct|confirm|confirmed|agree|agreed|approve|approved|"
    "accept|proceed|go ahead|go for it|do it|do that|do so|please do|"
    "lets (?:go ahead|proceed|do it|do that)|i (?:confirm|agree|approve|accept|do)|"
    "im sure|i am sure|"
    "(?:you can|you may|id like to|i would like to|i want to) (?:proceed|go ahead|confirm)|"
    "(?:that |it |this |all |everything )?(?:sounds|looks) (?:good|great|fine|right|correct)|"
    f"{_THAT_IS} (?:right|(?:all )?(?:correct|perfect))|(?:that )?works for me|that works|👍|✅"
)
# By itself, "that's OK, thanks" often turns an offer down.
_NEUTRAL = (
    "hi|hello|please|pls|thanks|thank you|thx|so much|very much|and|then|great|perfect|"
    f"for me|to me|with (?:it|that|this)|{_THAT_IS} (?:all )?(?:fine|ok|okay)|:\\)|[🙏🙂😊😀]"
)
# Agreeing words can also make a request, or half a message.
_NO_ANSWER = re.compile("please correct|^please confirm|\\band(?: then)?$")
_SILENT = re.compile("['\u2019\ufe0f\U0001f3fb-\U0001f3ff]")
_LONGEST_YES = 100

_MARKUP = re.compile(
    r"[*`~]|(?<![^\W_])_|_(?![^\W_])|<(?=[A-Za-z/!?])|\](?=[(\[:])|&(?=#?\w+;)|\\(?=[!-/:-@\[-`{-~])"
    r"|^[#>+=|-]"
)
_BLOCK_OPENER = re.compile(r"<(?=[A-Za-z/!?])|`(?=``)|~(?=~~)")


def is_plain_yes(question: str, message: str) -> bool:
    """Return whether a whole message only agrees, in English. "Yes, but" and "yes?" do not."""
    text = _SILENT.sub("", unicodedata.normalize("NFKC", message.strip()))
    if len(text) > _LONGEST_YES or ".." in text:
        return False
    words = re.sub("[.,!;-]", " ", text.casefold()).replace("👍", " 👍 ").split()
    if _NO_ANSWER.search(" ".join(words)):
        return False
    neutral = "|".join([_NEUTRAL, *_naming_the_deed(question)])
    pattern = f"(?:(?:{neutral}) )*(?:{_AGREEING}) (?:(?:{_AGREEING}|{neutral}) )*"
    return re.fullmatch(pattern, "".join(f"{word} " for word in words)) is not None


def _naming_the_deed(question: str) -> list[str]:
    """Return "refund it" and "with the refund" for a question about one quote that begins so."""
    quotes = question.split("\n\n")[-2:-1]
    verb = re.match("[a-z]{3,20}(?= )", "".join(quotes).casefold())
    if verb is None:
        return []
    return [f"{verb[0]} (?:it|that|this)", f"with the {verb[0]}(?:l?ation|ing|ment)?"]


class Consent(NamedTuple):
    """How an agent asks for the user's yes, and how it knows one."""

    closing: str = "Shall I go ahead? Reply yes to confirm."
    """The words with which the question ends."""
    is_yes: Callable[[str, str], bool | Awaitable[bool]] = is_plain_yes
    """Takes the question and the user's message. Only `True` counts as a yes."""


class Quote(NamedTuple):
    text: str
    arguments: Collection[str] | None
    """Those that it is made of, apart from what the files' expressions read. None for all."""


def quote_for(call: Entry, ruled: Ruled, description: str = "", own: Quote | None = None) -> Quote:
    """Join the tool's `own` quote and the files'. Without any, describe the call as it is."""
    if parts := [*([own.text] if own else []), *filter(None, ruled.quotes)]:
        return Quote(one_line(" ".join(dict.fromkeys(parts))), own.arguments if own else ())
    plain = _plain_quote(call.name, description, exact_arguments(call.content))
    return Quote(one_line(plain), None)


def _plain_quote(name: str, description: str, arguments: Object) -> str:
    """Describe a call by its tool and by all its arguments, each as JSON."""
    listed = ", ".join(
        f"{key if key.isidentifier() else json.dumps(key)}: "
        f"{json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in arguments.items()
    )
    what = description.strip().partition("\n\n")[0].rstrip(".") or name
    return f"{what} ({listed})." if listed else f"{what}."


def one_line(text: str) -> str:
    """Return text that can neither begin a line of its own nor hide or reorder other text."""
    spaced = harmless(" ".join(text.split()))
    return "".join(ascii(x)[1:-1] if _is_invisible(x) else x for x in spaced)


def _is_invisible(character: str) -> bool:
    # Some scripts and emoji need the two joiners.
    return unicodedata.category(character) == "Cf" and character not in "\u200c\u200d"


def without_markup(line: str) -> str:
    """Escape whatever a page that renders Markdown would not show as it is written."""
    return _MARKUP.sub(r"\\\g<0>", line)


def question_about(quotes: Sequence[str], consent: Consent) -> str:
    lines = [without_markup(quote) for quote in quotes]
    listed = "\n".join(f"- {line}" for line in lines) if len(lines) > 1 else "".join(lines)
    return f"{listed}\n\n{consent.closing}"


def before_own_words(text: str) -> str:
    """Return a model's text so that it cannot swallow or redraw what turnstate adds after it."""
    return _BLOCK_OPENER.sub(r"\\\g<0>", harmless(text))
