"""Send several statements to PostgreSQL in one round trip.

psycopg's own pipeline sends each statement as it comes, and the Sync later. Until a Sync, the
server does not count a session as idle, so a process that paused in between would keep its locks.
"""

from collections.abc import Iterator, Sequence
from selectors import EVENT_READ, EVENT_WRITE, BaseSelector, DefaultSelector
from typing import Any, NamedTuple

import psycopg
from psycopg import adapt
from psycopg.abc import Buffer, Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult


class Statement(NamedTuple):
    sql: bytes
    """With `$1` for its first value. Values are bound by the server, and so stay out of its log."""
    values: Sequence[object] = ()


class _Encoded(NamedTuple):
    sql: bytes
    values: Sequence[Buffer | None]
    types: Sequence[int] | None
    formats: Sequence[Format] | None


def fly(connection: psycopg.Connection[Any], statements: Sequence[Statement]) -> list[list[Any]]:
    """Return each statement's rows, or raise the first error. The server skips what follows it."""
    adapter = adapt.Transformer(connection)
    encoded = [_encode(adapter, statement) for statement in statements]
    results: list[PGresult] = []
    try:
        for result in _exchange(connection.pgconn, encoded):
            results.append(result)
    except BaseException:
        connection.close()  # Answers may still be on their way.
        _raise_first_error(results)  # The server may have said why it hung up.
        raise
    _raise_first_error(results)
    return [_rows(adapter, result) for result in results]


def _encode(adapter: Transformer, statement: Statement) -> _Encoded:
    values = adapter.dump_sequence(statement.values, [adapt.PyFormat.AUTO] * len(statement.values))
    return _Encoded(statement.sql, values, adapter.types, adapter.formats)


def _exchange(libpq: PGconn, statements: Sequence[_Encoded]) -> Iterator[PGresult]:
    with DefaultSelector() as selector:
        selector.register(libpq.socket, EVENT_READ | EVENT_WRITE)
        libpq.enter_pipeline_mode()
        for statement in statements:
            libpq.send_query_params(*statement)
        libpq.pipeline_sync()
        while libpq.flush():
            _take_input(libpq, selector)
        selector.modify(libpq.socket, EVENT_READ)
        while (result := _next_result(libpq, selector)).status != ExecStatus.PIPELINE_SYNC:
            yield result
        libpq.exit_pipeline_mode()


def _next_result(libpq: PGconn, selector: BaseSelector) -> PGresult:
    while libpq.status == ConnStatus.OK:
        if libpq.is_busy():
            _take_input(libpq, selector)
        elif (result := libpq.get_result()) is not None:  # None stands between two statements.
            return result
    raise psycopg.OperationalError("the connection is lost")


def _take_input(libpq: PGconn, selector: BaseSelector) -> None:
    selector.select()
    libpq.consume_input()


def _raise_first_error(results: Sequence[PGresult]) -> None:
    for result in results:
        if result.status != ExecStatus.FATAL_ERROR:
            continue
        if result.error_field(DiagnosticField.SQLSTATE):
            raise psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError(result.get_error_message())  # It is libpq's own.


def _rows(adapter: Transformer, result: PGresult) -> list[Any]:
    if not result.ntuples:
        return []
    adapter.set_pgresult(result)
    return adapter.load_rows(0, result.ntuples, tuple)
