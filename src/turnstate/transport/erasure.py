"""Delete what servers hold of a conversation."""

from collections.abc import Sequence
from urllib.parse import quote

from turnstate.errors import NotErased, UsageError
from turnstate.journal.records import OpenedOnServer
from turnstate.protocols.responses import cancelled_at, stored_at
from turnstate.protocols.server_state import WAYS
from turnstate.transport.connection import Connection

_NOT_FOUND = 404
# A gateway may offer the object without its items.
_NO_LISTING = (_NOT_FOUND, 405, 501)
_LEAVE = "pass leave_on_server=True (--leave-on-server)"


async def erase_on_servers(
    conversation: str,
    objects: Sequence[OpenedOnServer],
    connections: Sequence[Connection],
    gone: set[OpenedOnServer],
) -> None:
    """Delete the objects, and add each to `gone`. Raises if any is left.

    A server also says "not found" to another project's key. So we believe it only from the
    credentials that made the object, or once ours have deleted something else that those made.
    """
    missing, out_of_reach, reached = [], [], set[tuple[str, str]]()
    for held in objects:
        usable = [each for each in connections if held.server in ("", each.public_url)]
        makers = [each for each in usable if each.account == held.account]
        if not usable:
            out_of_reach.append(held)
        elif await _erase_through_any(makers[:1] or usable, held) or makers:
            gone.add(held)
            reached.add((held.server, held.account))
        else:
            missing.append(held)
    gone.update(x for x in missing if x.account and (x.server, x.account) in reached)
    if out_of_reach:
        server = out_of_reach[0].server or "a server"
        raise UsageError(
            f"Conversation {conversation!r} is also held on {server}. Delete it through an agent "
            f"that uses that server (--agent), or {_LEAVE}. The store still has it."
        )
    if doubted := [held for held in missing if held not in gone]:
        held = doubted[0]
        raise NotErased(
            f"{held.server or 'The server'} did not find {held.id!r}, which another key may have "
            f"made. Use a key of that project or, if you know that it is gone, {_LEAVE}. The "
            f"store still has conversation {conversation!r}."
        )


async def _erase_through_any(connections: Sequence[Connection], held: OpenedOnServer) -> bool:
    """Return whether one of them found the object."""
    for connection in connections:
        try:
            if await _erase(connection, held):
                return True
        except Exception as error:
            cause = str(error) if isinstance(error, NotErased) else type(error).__name__
            raise NotErased(
                f"{connection.public_url} did not delete {held.id!r}: {cause}. The store still "
                "has the conversation, so try again."
            ) from None
    return False


async def _erase(connection: Connection, held: OpenedOnServer) -> bool:
    if held.kind == "conversation":
        path = f"{WAYS['conversation'].opened_at}/{quote(held.id, safe='')}"
        await _erase_items(connection, path)  # They would outlive it.
        return await _delete(connection, path)
    if held.kind == "job":
        # A crash may have left it at work. One that has ended may answer with an error.
        await connection.fetch("POST", cancelled_at(held.id))
    return await _delete(connection, stored_at(held.id))


async def _erase_items(connection: Connection, path: str) -> None:
    deleted: set[str] = set()
    while items := await _listed(connection, f"{path}/items") - deleted:
        for item in items:
            await _delete(connection, f"{path}/items/{quote(item, safe='')}")
        deleted |= items


async def _listed(connection: Connection, path: str) -> set[str]:
    response = await connection.fetch("GET", path)
    if response.status_code in _NO_LISTING:
        return set()
    if not response.is_success:
        raise NotErased(f"HTTP {response.status_code}")
    return {item["id"] for item in response.json()["data"]}


async def _delete(connection: Connection, path: str) -> bool:
    response = await connection.fetch("DELETE", path)
    if not (response.is_success or response.status_code == _NOT_FOUND):
        raise NotErased(f"HTTP {response.status_code}")
    return response.is_success
