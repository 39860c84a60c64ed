"""What all tools share, whether a function, a JSON Schema or a server describes them."""

import functools
import hashlib
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from turnstate.errors import USER_FAILURES, UsageError
from turnstate.journal.call_events import CallSpec
from turnstate.journal.ledger import Content
from turnstate.protocols.base import ToolSchema
from turnstate.protocols.reply import WireCall
from turnstate.protocols.values import Object
from turnstate.run.answer.validation import Invalid
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.support.logs import warn
from turnstate.task.keys import BusinessKey
from turnstate.tools.declare import Context, ToolOptions, context_of, name_of
from turnstate.tools.sameness import (
    business_key,
    changed_by_validation,
    code_digest,
    fingerprint_of,
)
from turnstate.tools.signature import deps_type, result_schema_of, takes_context

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_LONGEST_NAME = 64


class Tool(ABC):
    delegates = False
    hands_to: str | None = None
    call_type = "function"
    made_of: object = None
    """The user's function, if there is one."""
    source: object = None
    """The server that it is from, if any."""
    aliases: tuple[str, ...] = ()
    """Its names besides the one that the model sees, which depends on the agent's other tools."""
    business_key: BusinessKey | None = None

    def __init__(self, schema: ToolSchema, options: ToolOptions) -> None:
        self.schema, self.options, self.name = schema, options, schema.name
        self.effect = options.effect
        self.ends_run = options.ends
        self.confirm: bool | Callable[..., Any] = options.confirm
        self.has_reconciler = options.reconcile is not None
        if not _LEGAL_NAME.fullmatch(self.name):
            raise UsageError(
                f"Providers reject the tool name {self.name!r}. Give it one of up to 64 letters, "
                "digits, '_' and '-', with tool(name=...)."
            )
        self._properties: dict[str, Any] = schema.parameters.get("properties", {})
        self.deps_types: list[Any] = []
        """What each `Context` parameter of the tool and its reconciler says that `deps` is."""
        self._wanted_by = functools.cache(self._names_wanted_by)
        for helper in (options.approval, options.reconcile, options.once, options.confirm):
            if callable(helper):
                self._wanted_by(helper)
        approval = options.approval
        self.quoted_arguments: Collection[str] | None = (
            self._wanted_by(options.confirm)[0] if callable(options.confirm) else ()
        )
        """Those that its `confirm` function takes. None for all."""
        self.asks_with_context = callable(approval) and bool(self._wanted_by(approval)[1])
        once = options.once
        self._key_names = [once] if isinstance(once, str) else [] if callable(once) else once or []
        for name in self._key_names:
            if name not in self._properties:
                raise UsageError(f"once={name!r} is no argument of the tool {self.name}.")
        if once:
            form = code_digest([once, self.validation]) if options.once_in == "store" else ""
            self.business_key = BusinessKey(self.name, self._key_in, form)

    @abstractmethod
    def validated(self, text: str) -> dict[str, Any]:
        """Parse and validate a call's arguments. Raises `Invalid`."""

    @abstractmethod
    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]: ...

    @property
    def meant(self) -> Object:
        """The schema of its arguments, before anything in it is put into words for a server."""
        return self.schema.parameters

    @property
    def validation(self) -> object:
        """All that decides what its arguments come to."""
        return self.schema.parameters

    def result_schema(self) -> Object | None:
        """Return the schema of the result, or None unless the tool says what it returns."""
        return result_schema_of(self.made_of) if self.made_of else None

    def typed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Give each number its declared type, since 2 and 2.0 differ to a rule."""
        return arguments

    def is_for(self, declared: object) -> bool:
        return declared is self or declared is self.made_of

    def vet(self, wire: WireCall, *, may_have_twin: bool = False) -> CallSpec:
        try:
            arguments = self.validated(wire.text)
            key = self._key(arguments) if self.options.once else None
        except Invalid as error:
            if error.__cause__:
                warn("argument_check_failed", error.__cause__, tool=self.name)
            return CallSpec(self.effect, f"Invalid arguments: {error}")
        defaults = {
            name: schema["default"]
            for name, schema in self._properties.items()
            if name not in wire.arguments and isinstance(schema, dict) and "default" in schema
        }
        validated, exact = changed_by_validation(defaults | wire.arguments, self.typed(arguments))
        needs_fingerprint = may_have_twin and self.effect != "read"
        return CallSpec(
            self.effect,
            needs_approval=not self.asks_with_context and self._needs_approval(arguments, None),
            key=key,
            defaults=defaults,
            delegates=self.delegates,
            fingerprint=fingerprint_of(arguments) if needs_fingerprint else None,
            validated=validated,
            exact=exact,
            ends_run=self.ends_run,
            polls=self.options.polls,
            hands_to=self.hands_to,
        )

    def needs_approval_now(self, call: Call, run: Run, plan: Plan, deps: object) -> bool:
        """Ask the approval rule with the context, which each earlier call may have changed."""
        try:
            arguments = self.validated(call.wire.text)
        except Invalid:
            return True
        return self._needs_approval(arguments, context_of(plan, run, call, deps))

    def helper(
        self, helper: Callable[..., Any], arguments: dict[str, Any], context: Context[Any] | None
    ) -> Callable[[], Any]:
        """Return a reconciler, or a function for an approval, a key or a quote, ready to call."""
        names, contexts = self._wanted_by(helper)
        chosen = arguments if names is None else {name: arguments.get(name) for name in names}
        return functools.partial(helper, **chosen, **dict.fromkeys(contexts, context))

    def _names_wanted_by(self, helper: Callable[..., Any]) -> tuple[list[str] | None, list[str]]:
        """Return the arguments that a helper takes (None for all), and its context's names."""
        arguments, contexts, takes_all = [], [], False
        for p in inspect.signature(helper).parameters.values():
            if p.kind is p.VAR_KEYWORD:
                takes_all = True
            elif p.name in self._properties:
                arguments.append(p.name)
            elif helper is not self.options.once and takes_context(helper, p):
                contexts.append(p.name)
                self.deps_types.append(deps_type(helper, p))
            elif p.default is p.empty and p.kind is not p.VAR_POSITIONAL:
                raise UsageError(
                    f"{name_of(helper)}({p.name}) is no argument of the tool {self.name}. It is "
                    f"called with these, by name: {', '.join(self._properties) or 'none'}."
                )
        return None if takes_all else arguments, contexts

    def _needs_approval(self, arguments: dict[str, Any], context: Context[Any] | None) -> bool:
        if not callable(approval := self.options.approval):
            return approval
        try:
            return bool(self.helper(approval, arguments, context)())
        except USER_FAILURES as error:
            # A rule that cannot decide leaves the decision to a person.
            warn("approval_rule_failed", error, tool=self.name)
            return True

    def _key_in(self, content: Content) -> str | None:
        """Work out a call's key as it is declared today, whatever the tool was when it ran."""
        with suppress(Invalid, ValueError, TypeError):
            written = json.loads(content.written)
            # A default may be another today, or may be made anew for each call.
            defaults = {x: y for x, y in content.arguments.items() if x not in written}
            if defaults and (callable(self.options.once) or defaults.keys() & self._key_names):
                return self._key(self.validated(json.dumps(defaults | written)))
            return self._key(self.validated(content.written))
        # The tool no longer takes those arguments.
        values = [content.arguments.get(name) for name in self._key_names]
        may_be_remade = not content.key or all(map(self._is_plain, self._key_names))
        if values and None not in values and may_be_remade:
            return business_key(values)
        then = json.loads(content.key or "null")
        is_alike = not values or len(values) == (len(then) if isinstance(then, list) else 1)
        return content.key if is_alike else None

    def _is_plain(self, name: str) -> bool:
        """Return whether an argument is the same in a key as in JSON. A time or decimal is not."""
        schema = self._properties[name]
        return schema.get("type") in ("string", "integer") and "format" not in schema

    def _key(self, arguments: dict[str, Any]) -> str:
        try:
            if callable(once := self.options.once):
                key = self.helper(once, arguments, None)()
            else:
                key = [arguments.get(name) for name in self._key_names]
            return business_key(key)
        except USER_FAILURES as error:
            raise Invalid(f"finding their key raised {type(error).__name__}") from error


class SourceUnavailable(UsageError):
    """An MCP server cannot say which tools it has."""


def legal_name(name: str) -> str:
    plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    return plain if _LEGAL_NAME.fullmatch(plain) else with_digest(plain, name)


def with_digest(name: str, seed: str) -> str:
    digest = hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:6]
    return f"{name[: _LONGEST_NAME - len(digest) - 1]}_{digest}"
