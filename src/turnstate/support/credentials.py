"""Find the credentials in settings and requests, and keep them out of text."""

import base64
import json
import logging
import operator
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise, takewhile
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

HIDDEN = "[the key]"

_NAMES_A_SECRET = re.compile(
    r"(?i)auth(?!or($|s|_))|key($|[^a-z])|token($|[^a-z])|secret|passw|passphrase|(^|_)pass$"
    r"|(^|_)pat$|_pwd$|credential|cookie|signature|(^|_)sig$"
)
# Errors quote these for good reasons. Any other header of a request may carry a credential.
_ORDINARY = re.compile(
    r"(?i)accept.*|content-.*|host|connection|user-agent|x-stainless-.*|.*-beta|.*version|beta"
)
_URL = re.compile(r"\w+://\S+")
_SHORTEST = 4
# A secret of this length is no ordinary word, and even its beginning gives it away.
_LONG = 8
# As in AUTH=true or TOKEN_TTL=3600. Taking these out of a result would falsify it.
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[\d.]+")
_TOKEN_IN_PATH = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.~=:%-]{16,}")
# These write a request's URL, or an error that quotes it.
_LIBRARY_LOGGERS = (
    "httpx2", "client", "mcp.client.client",
    "httpcore2.http11", "httpcore2.http2", "httpcore2.proxy",
    "mcp.client.stdio", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher",
    "mcp.client.sse", "mcp.client.oauth", "mcp.client.auth.oauth2",
)  # fmt: skip


# Older ones have long expired, and each one that is kept costs a pass over every result.
_TOKENS_KEPT = 32


@dataclass(frozen=True)
class Secrets:
    certain: frozenset[str] = field(default=frozenset(), repr=False)
    possible: frozenset[str] = field(default=frozenset(), repr=False)
    """Values that may as well be a tenant's name, which a result has the right to hold."""

    def __or__(self, other: "Secrets") -> "Secrets":
        return Secrets(self.certain | other.certain, self.possible | other.possible)

    def hide(self, text: str) -> str:
        """Hide credentials in an error or a log line, even encoded or cut short."""
        for secret in (spellings := _spellings(self.certain | self.possible)):
            if len(secret) < _LONG:
                text = _without_word(text, secret)
            else:
                text = _without_beginnings(text, secret[:_LONG], spellings)
        return text

    def hide_in_data(self, data: Any) -> Any:
        """Hide credentials in a result, but only whole and certain ones."""
        if isinstance(data, dict):
            return {self.hide_in_data(key): self.hide_in_data(data[key]) for key in data}
        if isinstance(data, list):
            return list(map(self.hide_in_data, data))
        for secret in _spellings(self.certain) if isinstance(data, str) else ():
            if len(secret) >= _LONG:
                data = data.replace(secret, HIDDEN)
            elif not _PLAIN_WORD.fullmatch(secret):
                data = _without_word(data, secret)
        return data

    @contextmanager
    def hidden_in_logs(self) -> Iterator[None]:
        """Hide credentials in the HTTP and MCP libraries' logs, in a task and its children."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


def _spellings(secrets: Iterable[str]) -> list[str]:
    spellings = set[str]()
    for secret in secrets:
        in_json = json.dumps(secret)[1:-1]
        spellings |= {secret, quote(secret), quote(secret, "")}
        spellings |= {in_json, in_json.replace("/", r"\/")}
    return sorted(spellings, key=lambda spelling: (-len(spelling), spelling))


def _without_word(text: str, secret: str) -> str:
    return re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)


def _without_beginnings(text: str, beginning: str, secrets: list[str]) -> str:
    """Hide the longest match among all the secrets, since tokens of one issuer begin alike."""
    kept, position = [], 0
    while (start := text.find(beginning, position)) >= 0:
        kept += [text[position:start], HIDDEN]
        position = start + max(_length_matched(secret, text, start) for secret in secrets)
    return "".join([*kept, text[position:]])


def _length_matched(secret: str, text: str, start: int) -> int:
    pairs = zip(secret, text[start : start + len(secret)], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def certain(*values: str) -> Secrets:
    return Secrets(frozenset(value for value in values if len(value) >= _SHORTEST))


def _in_value(name: str, value: str) -> Secrets:
    if urls := _URL.findall(value):
        return _all(map(in_url, urls))
    if not _NAMES_A_SECRET.search(name):
        return Secrets()
    if "cookie" in name.lower():
        return certain(*(pair.partition("=")[2].strip() for pair in value.split(";")))
    scheme, _, token = value.strip().partition(" ")
    if not (token and "auth" in name.lower()) and scheme.lower() not in ("bearer", "basic"):
        return certain(value.strip())
    found = [token]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            found += _in_login(*base64.b64decode(token).decode().partition(":")[::2])
    return certain(*found)


def _in_login(user: str, password: str) -> list[str]:
    """Return the secrets of a login, where a token can stand in the place of the user's name."""
    return [password or user, base64.b64encode(f"{user}:{password}".encode()).decode()]


def _all(found: Iterable[Secrets]) -> Secrets:
    return reduce(operator.or_, found, Secrets())


def _in_pairs(pairs: Iterable[tuple[str, str]]) -> Secrets:
    unusual = [(name, value) for name, value in pairs if not _ORDINARY.fullmatch(name)]
    possible = frozenset(value for _, value in unusual if len(value) >= _LONG)
    return _all(_in_value(*pair) for pair in unusual) | Secrets(possible=possible)


def in_url(url: object) -> Secrets:
    try:
        parts = urlsplit(str(url))
    except ValueError:
        return certain(str(url))
    login = map(unquote, (parts.username or "", parts.password or ""))
    in_path = frozenset(map(unquote, filter(_TOKEN_IN_PATH.fullmatch, parts.path.split("/"))))
    # An SDK ends its base URL with a slash, even after a query.
    query = parse_qsl(parts.query.rstrip("/").replace("+", "%2B"), keep_blank_values=True)
    return (
        certain(*(_in_login(*login) if "@" in parts.netloc else ()))
        | _in_pairs((name, value) if value else ("", name) for name, value in query)
        | Secrets(possible=in_path)
    )


def in_request(url: object, headers: Iterable[tuple[str, str]]) -> Secrets:
    return in_url(url) | _in_pairs(headers)


def in_fields(data: object, name: str = "", *, depth: int = 8) -> Secrets:
    """Find secrets in JSON data or an environment: under a telling name, or inside a URL."""
    if isinstance(data, str):
        return _in_value(name, data)
    if isinstance(data, Mapping) and name == "headers":
        return _in_pairs((str(key), str(value)) for key, value in data.items())
    if isinstance(data, Mapping) and depth:
        return _all(in_fields(data[key], str(key), depth=depth - 1) for key in data)
    if isinstance(data, list) and depth:
        return _all(in_fields(item, name, depth=depth - 1) for item in data)
    return Secrets()


def in_command(words: Sequence[str]) -> Secrets:
    """Find secrets in `--token X`, `--token=X`, `TOKEN=X` and `Authorization: X`."""
    words = [*words, *(part for word in words if " " in word for part in word.split())]
    pairs = [
        *((flag if flag[:1] == "-" else "", word) for flag, word in pairwise(["", *words])),
        *(found.groups() for word in words if (found := re.fullmatch(r"([\w-]+)[=:] ?(.+)", word))),
    ]
    return _all(_in_value(name if "=" not in name else "", value) for name, value in pairs)


_in_use: ContextVar[Secrets | None] = ContextVar("turnstate_secrets", default=None)


def _hide_in_record(record: logging.LogRecord) -> bool:
    if secrets := _in_use.get():
        record.msg, record.args = secrets.hide(record.getMessage()), ()
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
            record.exc_text, record.exc_info = secrets.hide(trace), None
    return True


def hide_in_logs_of(client: object) -> None:
    """Extend `hidden_in_logs` to an SDK, whose loggers have the names of its private modules."""
    for kind in type(client).__mro__:
        logging.getLogger(kind.__module__).addFilter(_hide_in_record)


for _name in _LIBRARY_LOGGERS:
    logging.getLogger(_name).addFilter(_hide_in_record)


class SecretsAndTokens(Secrets):
    """Hides the secrets that it was given, and the tokens that it has been told of since."""

    def __init__(self, given: Secrets) -> None:
        super().__init__(given.certain, given.possible)
        self._given = self._all = given
        self._sent = deque[str](maxlen=_TOKENS_KEPT)

    def note(self, authorization: str | None) -> None:
        """Take in the `Authorization` header of a request."""
        if authorization and authorization not in self._sent:
            self._sent.append(authorization)
            self._all = self._given | in_fields(list(self._sent), "authorization")

    def hide(self, text: str) -> str:
        return self._all.hide(text)

    def hide_in_data(self, data: Any) -> Any:
        return self._all.hide_in_data(data)
