"""Which servers and tools an MCP file takes away, in the words of the programs that write one."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.tools.base import legal_name

# Keys are compared in lower case, without `_` and `-`.
_ON_WHEN = {"enabled": True, "enable": True, "active": True, "isactive": True, "isenabled": True}
_ON_WHEN |= {"disabled": False, "disable": False, "isdisabled": False}
_ON_WHEN |= {"allow": True, "allowed": True, "deny": False, "blocked": False, "hidden": False}
_KEEPS = "allow|allowed|allowlist|include|included|enable|enabled|whitelist|available|only"
_DROPS = "deny|denied|denylist|exclude|excluded|disable|disabled|disallowed|block|blocked"
_DROPS += "|blocklist|blacklist|ignore|ignored|hidden"
_TOOLS = "(?:tools?|toolnames|toolfilters?|toolconfiguration)"
_SERVERS = "(?:mcp|mcpjson)?(?:servers|servernames)?"
_MUCH_ALIKE = 0.85
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
# These are about asking first, about time or about how results are shown. No tool goes.
_TAKES_NOTHING_AWAY = re.compile(
    "alwaysallow|autoapprove|timeout|description|filtermapping|defertools|toolcache|sandboxenabled"
)
_MAY_TAKE_AWAY = re.compile(f"tool|filter|permission|{_KEEPS}|{_DROPS}")
_ASKS_FIRST = re.compile("(?:requires?|needs?)?(?:approvals?|confirm|confirmation)|ask")


@dataclass
class Selection:
    """A name passes if every list that keeps has it, and none that drops."""

    keeps: list[list[str]] = field(default_factory=list)
    drops: list[str] = field(default_factory=list)
    shared_keeps: list[list[str]] = field(default_factory=list)
    """Lists that keep, and that may name the tools of other servers too."""
    shared_drops: list[str] = field(default_factory=list)
    """Names to drop that may be those of another server, or of the file's own program."""

    def __call__(self, name: str) -> bool:
        is_kept = all(_is_among(name, names) for names in self.keeps + self.shared_keeps)
        return is_kept and not _is_among(name, self.drops + self.shared_drops, str.casefold)

    def unmatched(self, listed: Collection[str]) -> list[str]:
        """Return the names to drop that match nothing `listed`, and so may be misspelt."""
        return [x for x in self.drops if x != "*" and not _drops_any(x, listed)]

    def misspelt(self, listed: Collection[str]) -> list[str]:
        """Return the shared names to drop that match nothing `listed`, but nearly do."""
        unmatched = (x for x in self.shared_drops if not _drops_any(x, listed))
        return [x for x in unmatched if get_close_matches(x.casefold(), listed, 1, _MUCH_ALIKE)]

    @property
    def plain_names(self) -> list[str]:
        """Those that are to be kept, so that a misspelt one can be pointed out."""
        return [name for names in self.keeps for name in names if not re.search(r"[*?(\[]", name)]

    def read(self, key: str, value: Any, things: str) -> bool:
        """Take in a key if it lists `things`, as `allowedTools` and `tools_exclude` do."""

        def says(verbs: str) -> bool:
            return bool(re.fullmatch(f"(?:{verbs}){things}|{things}(?:{verbs})", _word(key)))

        if says(_DROPS):
            self.drops += _names(key, value)
        elif says(_KEEPS):
            self.keeps.append(_names(key, value))
        else:
            return False
        return True


def _is_among(name: str, patterns: list[str], fold: Callable[[str], str] = str) -> bool:
    # Some programs write a tool with its arguments, as in `search(query)`.
    return any(
        fnmatchcase(fold(spelling), fold(pattern.partition("(")[0].strip()))
        for pattern in patterns
        for spelling in (name, legal_name(name))
    )


def _drops_any(pattern: str, listed: Collection[str]) -> bool:
    return any(_is_among(name, [pattern], str.casefold) for name in listed)


def _word(key: str) -> str:
    return re.sub("[_-]", "", key.lower())


def _names(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [name for name, is_meant in value.items() if _truth(name, is_meant)]
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise UsageError(f"{key} must be a list of names.")
    return value


def _truth(key: str, value: Any) -> bool:
    if (truth := _TRUTH.get(str(value).lower())) is None:
        raise UsageError(f"{key} must be true or false.")
    return truth


def _given(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in fields.items() if value is not None]


def is_switched_on(entry: Mapping[str, Any]) -> bool:
    switches = [(key, value) for key, value in _given(entry) if _word(key) in _ON_WHEN]
    return all(_truth(key, value) == _ON_WHEN[_word(key)] for key, value in switches)


def servers_kept(document: Mapping[str, Any], servers: Collection[str]) -> Callable[[str], bool]:
    selection, section = Selection(), document.get("mcp")
    for key, value in _given({**document, **(section if isinstance(section, dict) else {})}):
        if isinstance(value, list | dict):
            selection.read(key, value, _SERVERS)
    # Such a list may name the servers of other files too.
    for name in Selection(shared_drops=selection.drops).misspelt(servers):
        raise UsageError(f"there is no server {name!r} to switch off. {suggest(name, servers)}")
    return selection


def tools_kept(document: Mapping[str, Any], server: str, entry: Mapping[str, Any]) -> Selection:
    """Return the tools that an entry keeps. An unknown key that may take some away is refused."""
    selection = _kept_by_whole_file(document, server)
    for key, value in _given(entry):
        word = _word(key)
        _refuse_if_it_asks_first(key, value)
        if re.fullmatch(_TOOLS, word):
            _read_tools(selection, key, value)
        elif not (word in _ON_WHEN or selection.read(key, value, _TOOLS)):
            _refuse_if_it_may_take_away(key)
    return selection


def _kept_by_whole_file(document: Mapping[str, Any], server: str) -> Selection:
    """Read the top of a file, which speaks of every server's tools and of its program's own."""
    said = Selection()
    for key, value in _given(document):
        if _word(key) == "permissions" and isinstance(value, dict):
            said.drops += _names(key, value.get("deny", []))
            asked = [name for name in _names(key, value.get("ask", [])) if name.startswith("mcp__")]
            _refuse_if_it_asks_first("ask", _of_server(server, asked))
        elif re.fullmatch(_TOOLS, _word(key)) and isinstance(value, dict):
            for name, setting in _given(value):
                if setting is False:
                    said.drops.append(name)
                elif isinstance(setting, list):
                    said.read(name, setting, f"{_TOOLS}?")
        else:
            said.read(key, value, _TOOLS)
    keeps = [_of_server(server, names) for names in said.keeps if names]
    prefixes = f"mcp__{server}__", f"mcp__{legal_name(server)}__"
    addressed = [name for name in said.drops if name.startswith(prefixes)]
    others = [name for name in said.drops if name not in addressed]
    return Selection([], _of_server(server, addressed), keeps, _of_server(server, others))


def _of_server(server: str, names: list[str]) -> list[str]:
    """Return the names that concern a server, without any `mcp__SERVER__` in front."""
    ours = []
    for name in names:
        owner, _, tool = name.removeprefix("mcp__").partition("__")
        if not name.startswith("mcp__"):
            ours.append(name)
        elif fnmatchcase(server, owner) or fnmatchcase(legal_name(server), owner):
            ours.append(tool or "*")
    return ours


def _refuse_if_it_may_take_away(key: str) -> None:
    if _MAY_TAKE_AWAY.search(_word(key)) and not _TAKES_NOTHING_AWAY.search(_word(key)):
        raise UsageError(
            f"{key} may take tools away, and is not understood here. Write includeTools or "
            "excludeTools in its place."
        )


def _refuse_if_it_asks_first(key: str, value: Any) -> None:
    if _ASKS_FIRST.fullmatch(_word(key)) and value and value != "never":
        raise UsageError(
            f'{key} is not understood here. Write "turnstate": {{"approval": [...]}} in its place.'
        )


def _read_tools(selection: Selection, key: str, value: Any) -> None:
    """Read a list of tools to keep, or lists to keep and to drop, or a switch for each tool."""
    if not isinstance(value, dict):
        selection.keeps.append(_names(key, value))
        return
    for name, setting in _given(value):
        if isinstance(setting, list):
            if not selection.read(name, setting, f"{_TOOLS}?"):
                raise UsageError(f"{key}.{name} is not understood. Write include or exclude.")
        elif _word(name) in _ON_WHEN and not isinstance(setting, dict):
            selection.drops += [] if is_switched_on({name: setting}) else ["*"]
        elif isinstance(setting, dict):
            for option in setting.keys() - {x for x in setting if _word(x) in _ON_WHEN}:
                _refuse_if_it_may_take_away(option)
                _refuse_if_it_asks_first(option, setting[option])
            selection.drops += [] if is_switched_on(setting) else [name]
        elif not _truth(name, setting):
            selection.drops.append(name)
