"""Delete an object that holds a conversation on a server."""

from urllib.parse import quote

from turnstate.errors import NotErased
from turnstate.protocols.server_state import WAYS
from turnstate.protocols.values import JSON
from turnstate.transport.connection import Connection

_GONE = (404,)
# A gateway may offer the object without its items.
_NO_LISTING = (*_GONE, 405, 501)


async def erase(connection: Connection, object_id: str) -> None:
    """Its items go first, since they would outlive it."""
    path, deleted = f"{WAYS['conversation'].opened_at}/{quote(object_id, safe='')}", set[str]()
    try:
        while items := _ids(await _ask(connection, "GET", f"{path}/items", _NO_LISTING)) - deleted:
            for item in items:
                await _ask(connection, "DELETE", f"{path}/items/{quote(item, safe='')}", _GONE)
            deleted |= items
        await _ask(connection, "DELETE", path, _GONE)
    except Exception as error:
        cause = str(error) if isinstance(error, NotErased) else type(error).__name__
        raise NotErased(
            f"{connection.public_url} did not delete {object_id!r}: {cause}. The store still has "
            "the conversation, so try again."
        ) from None


def _ids(listing: JSON) -> set[str]:
    return {item["id"] for item in listing["data"]} if listing else set()


async def _ask(connection: Connection, method: str, path: str, harmless: tuple[int, ...]) -> JSON:
    response = await connection.whole(method, path)
    if not (response.is_success or response.status_code in harmless):
        raise NotErased(f"HTTP {response.status_code}")
    return response.json() if response.is_success and method == "GET" else None
