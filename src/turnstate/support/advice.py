"""What to do next, in the terms of the interface that the reader is in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

Interface = Literal["python", "shell", "page"]
"""A `page` is the report or the console."""

E = TypeVar("E", bound=Exception)


@dataclass(frozen=True)
class Advice:
    """The same advice for each interface. It is empty where commands or buttons stand beside it."""

    python: str
    shell: str = ""
    page: str = ""


Sentence = str | Advice


def worded(sentences: Iterable[Sentence], interface: Interface | None) -> str:
    """Join what is known and the advice for one interface. With None, there is no advice."""
    words = (x if isinstance(x, str) else interface and getattr(x, interface) for x in sentences)
    return " ".join(filter(None, words))


def advised(error: E, *more: Sentence) -> E:
    """Add advice to an error that says what is known. Its own message is then Python's."""
    vars(error)["_sentences"] = sentences = [*sentences_of(error), *more]
    error.args = (worded(sentences, "python"), *error.args[1:])
    return error


def sentences_of(error: Exception) -> list[Sentence]:
    return list(vars(error).get("_sentences", [str(error)]))


def message_of(error: Exception, interface: Interface) -> str:
    return worded(sentences_of(error), interface)
