"""A run's requests to its model: generate, read again by id, cancel."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from turnstate.journal.records import OpenedOnServer, ServerObjectKind
from turnstate.protocols.base import Reader
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.responses import ResponsesReader, cancelled_at, stored_at
from turnstate.protocols.values import JSON, Object, elements_as_json, without
from turnstate.run.effects import Retrieve
from turnstate.run.loop_guards import MAX_RETRY_AFTER
from turnstate.run.plan import Plan
from turnstate.support.logs import logged, warn
from turnstate.transport.connection import CannotSend, Connection
from turnstate.transport.exchange import Exchange, not_sent
from turnstate.transport.gate import Gate
from turnstate.transport.prices import Price

_CANCEL_SECONDS = 5


Encoded = tuple[list[JSON], Sequence[bytes]]
"""Items of a history, and their JSON in pieces that commas join."""

# Instructions, where a protocol sends them as messages.
_MOST_LEADING_ITEMS = 2


class ModelClient:
    def __init__(
        self, plan: Plan, connection: Connection | CannotSend, price: Price | None, gate: Gate
    ) -> None:
        self._gate = gate
        self._own_pause: float | None = None
        self._longest_wait: float = MAX_RETRY_AFTER
        self._price = price
        self._encoder = BodyEncoder(plan.protocol.history_field)
        self._plan = plan
        self._connection = connection
        self._exchange: Exchange | None = None
        self._is_retrieval = False
        self._position = 0
        self.on_chunk: Callable[[Reader], None] | None = None

    async def generate(
        self,
        body: Object,
        id_prefix: str,
        *,
        is_whole: bool,
        longest_wait: float,
        past: Callable[[], Encoded],
        on_closed_call: Callable[[WireCall], None] | None,
        on_response_id: Callable[[str], None] | None,
        on_opened: Callable[[OpenedOnServer], Awaitable[None]],
    ) -> Reply:
        """Ask the model for a reply. `is_whole` says that the body holds all of the history."""
        connection, plan = self._connection, self._plan
        if isinstance(connection, CannotSend):
            return not_sent(str(connection), connection.remedy)
        reader = plan.protocol.reader(id_prefix)
        reader.on_closed_call, reader.on_response_id = on_closed_call, on_response_id
        self._is_retrieval, self._longest_wait = False, longest_wait
        way = plan.requests.way
        if way and way.opened_at and is_whole and (held := await _open(connection, way.opened_at)):
            await on_opened(self.on_server(held, "conversation"))
            body = way.shorten(body, held, 0)
        sent = self._encoder.encode(body, past) if connection.takes_bytes else body
        reply = await self._request(reader, "POST", plan.protocol.path, sent)
        reply.conversation = body.get(way.field) if way and way.opened_at else None
        if connection.prompt_fit and reply.transport == "complete" and reply.usage:
            reply.prompt_fit = await connection.prompt_fit(
                plan.protocol.name, body, reply.usage, plan.limits.stall_seconds
            )
        return reply

    def on_server(self, object_id: str, kind: ServerObjectKind) -> OpenedOnServer:
        """Describe an object that one of the client's requests has made."""
        connection = self._connection
        assert isinstance(connection, Connection)
        return OpenedOnServer(object_id, connection.public_url, kind, connection.account)

    async def retrieve(self, effect: Retrieve) -> Reply:
        protocol, earlier = self._plan.protocol, effect.resume_from
        path = stored_at(effect.response_id)
        self._is_retrieval = True
        if earlier:
            reader = ResponsesReader(effect.id_prefix, earlier)
            rest = stored_at(effect.response_id, earlier.cursor)
            reply = await self._request(reader, "GET", rest)
        # A stream that can no longer be resumed may still be there as a whole response.
        if not earlier or reply.transport == "http_error":
            reply = await self._request(protocol.reader(effect.id_prefix), "GET", path)
        return _as_retrieval(reply)

    async def cancel_job(self, response_id: str) -> None:
        if isinstance(self._connection, Connection):
            limits = replace(self._plan.limits, stall_seconds=_CANCEL_SECONDS)
            reader = self._plan.protocol.reader("")
            exchange = Exchange(self._connection, reader, self._plan, limits)
            request = exchange.run("POST", cancelled_at(response_id))
            await asyncio.wait([task := asyncio.create_task(request)], timeout=_CANCEL_SECONDS)
            if task.cancel() or task.result().transport in ("lost", "http_error", "not_sent"):
                warn("background_job_not_cancelled")

    def expect_exchange(self, position: int) -> None:
        self._exchange, self._position = None, position

    def reader_at(self, position: int) -> Reader | None:
        """Return the response under way, if a viewer has read the journal up to its request."""
        exchange = self._exchange
        if exchange and exchange.is_open and position >= self._position:
            return exchange.reader
        return None

    def snapshot(self) -> Reply:
        """Return what is known of the response under way."""
        if self._exchange is None:
            return Reply(transport="abandoned")
        reply = self._exchange.snapshot()
        return _as_retrieval(reply) if self._is_retrieval else reply

    async def _request(
        self, reader: Reader, method: str, path: str, body: Object | bytes | None = None
    ) -> Reply:
        if isinstance(self._connection, CannotSend):
            return not_sent(str(self._connection), self._connection.remedy)
        plan, limits = self._plan, self._plan.limits
        async with self._gate.passage(self._own_pause, self._longest_wait) as pause:
            if pause:
                why = "the server has asked for a pause"
                limited = Fault(why, retry_after=pause, should_retry=True)
                return Reply("not_sent", "not_sent", error=limited)
            self._exchange = Exchange(self._connection, reader, plan, limits, self.on_chunk)
            reply = await self._exchange.run(method, path, body)
            if (error := reply.error) and error.status == 429 and error.is_transient:
                wait = limits.backoff_seconds if error.retry_after is None else error.retry_after
                # No run sits out a longer one. Each is told so by the server, and ends.
                if wait <= MAX_RETRY_AFTER:
                    self._own_pause = self._gate.pause(wait)
        if self._price and reply.usage:
            reply.usage = replace(reply.usage, cost=self._price(reply.usage))
        return reply


async def _open(connection: Connection, path: str) -> str | None:
    """Make an object for the conversation. Without one, the request still has all of it."""
    with logged("conversation_not_opened", Exception):
        return str((await connection.ask("POST", path, {}))["id"])
    return None


def _as_retrieval(reply: Reply) -> Reply:
    if reply.transport == "complete":
        return replace(reply, transport="retrieved")
    is_too_large = reply.transport == "unreadable" and reply.response_id
    if reply.transport == "unfinished" or is_too_large:
        return reply
    return replace(reply, trigger="not_retrieved")


class BodyEncoder:
    """One for each run. A history only grows, so each of its items is encoded once."""

    def __init__(self, history_field: str) -> None:
        self._field = history_field
        self._items: list[JSON] = []
        self._encoded: list[bytes] = []
        self._rest: tuple[Object | None, bytes] = None, b""
        """The other fields, which hold the tools and seldom change, and their JSON."""

    def encode(self, body: Object, past: Callable[[], Encoded]) -> bytes:
        """Return the body as JSON. `past` gives what earlier runs have encoded already."""
        field = self._field
        history, known = body[field], len(self._items)
        # Lists compare their items by identity first, so this is quick.
        if not known or history[:known] != self._items:
            known, self._encoded = _start_of(history, *past())
        self._encoded.append(elements_as_json(history[known:]))
        self._items = history
        if (rest := without(body, field)) != self._rest[0]:
            self._rest = rest, elements_as_json([rest])
        items = b",".join(filter(None, self._encoded))
        return b'%s,"%s":[%s]}' % (self._rest[1][:-1], field.encode(), items)


def _start_of(
    history: list[JSON], past: list[JSON], pieces: Sequence[bytes]
) -> tuple[int, list[bytes]]:
    for place, item in enumerate(history[: _MOST_LEADING_ITEMS + 1] if past else ()):
        if item is past[0] and history[place : place + len(past)] == past:
            return place + len(past), [elements_as_json(history[:place]), *pieces]
    return 0, []
