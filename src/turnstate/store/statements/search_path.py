"""Work out which schema of a PostgreSQL database holds a store.

It is the first one on the `search_path`, unless the URL names one. Where two could be meant, we
refuse: a wrong guess would show one tenant another's runs, or forget which writes were made.
"""

import re
from typing import NamedTuple

from turnstate.errors import StoreError
from turnstate.store.database import Execute

_OWN_SCHEMA = "$user"
_IN_OPTIONS = re.compile(r"search[_-]path=((?:\\.|\S)*)", re.IGNORECASE)
_NAME_IN_PATH = re.compile(r'"((?:[^"]|"")*)"|([^\s,]+)')
# Earlier releases took any store on the path, so one without this may be in use from further off.
_COMMENT = "A turnstate store, for those whose search_path begins with this schema."
_SESSION = "SELECT setting, reset_val, current_user FROM pg_settings WHERE name = 'search_path'"
_STORES = """
    SELECT nspname, pg_get_userbyid(relowner) = current_user,
        obj_description(pg_class.oid, 'pg_class') IS NOT DISTINCT FROM ?,
        has_table_privilege(pg_class.oid, 'SELECT')
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = 'turnstate_format' AND relpersistence != 't'
    AND has_schema_privilege(pg_namespace.oid, 'USAGE')
"""
_USABLE = "SELECT nspname FROM pg_namespace WHERE has_schema_privilege(oid, 'USAGE')"
_REMEDY = "Say which schema is meant, with ?schema=NAME in the URL. Nothing was changed."


class _Found(NamedTuple):
    is_owned: bool
    has_comment: bool
    is_readable: bool


def choose_schema(execute: Execute, named: str | None, options: str, store: str) -> str:
    """Return the store's schema. `options` are those that the connection was opened with."""
    usable = {name for (name,) in execute(_USABLE)}
    chosen = named or _on_search_path(execute, usable, options, store)
    if chosen not in usable:
        raise StoreError(
            f"{store} has no schema {chosen!r} that this role may use. Create it, or name another "
            "with ?schema=NAME in the URL."
        )
    return chosen


def note_creation(execute: Execute) -> None:
    execute(f"COMMENT ON TABLE turnstate_format IS '{_COMMENT}'")


def _on_search_path(execute: Execute, usable: set[str], options: str, store: str) -> str:
    ((setting, default, user),) = execute(_SESSION)
    asked = [re.sub(r"\\(.)", r"\1", text) for text in _IN_OPTIONS.findall(options)]
    path = _names(setting)
    # A pooler may drop our options, or hand us a session in which another client has set its own.
    if path != _names(expected := asked[-1] if asked else default):
        raise StoreError(
            f"{store} was expected to have the search_path {expected!r}, and this session has "
            f"{setting!r}. {_REMEDY}"
        )
    first, *later = [
        user if name == _OWN_SCHEMA else name
        for name in path
        if name != _OWN_SCHEMA or user in usable
    ] or [""]
    stores = {name: _Found(*facts) for name, *facts in execute(_STORES, _COMMENT)}
    if first in stores:
        return first
    for name in (name for name in later if name in stores):
        found = stores[name]
        if found.is_owned and path[0] == _OWN_SCHEMA and first == user:
            return name  # The role made it before it had a schema of its own.
        is_meant_apart = found.has_comment and (bool(asked) or not found.is_owned)
        if found.is_readable and not is_meant_apart:
            raise StoreError(
                f"{store} has no store in {first!r}, where its search_path begins, but one in "
                f"{name!r}. {_REMEDY}"
            )
    return first


def _names(path: str) -> list[str]:
    return [
        quoted.replace('""', '"') or plain.lower() for quoted, plain in _NAME_IN_PATH.findall(path)
    ]
