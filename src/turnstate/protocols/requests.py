"""Build an agent's requests, and adjust them after a response was cut or the server objected."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from turnstate.protocols import faults
from turnstate.protocols.base import Request, ToolSchema, unforced
from turnstate.protocols.history.normalising import CACHE_MARK, with_cache_mark
from turnstate.protocols.learnt import Addition, Tuning
from turnstate.protocols.model_spec import CacheMark, ModelSpec
from turnstate.protocols.reply import Reply, Window
from turnstate.protocols.server_state import WAYS, Anchor, Way, basis_for
from turnstate.protocols.values import JSON, Object, at_path, from_path, overlay
from turnstate.support.cached import cached_property

DEFAULT_CAP = 8192
_NEED_TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}


_SMALLEST_CAP = 256
_CAP_GROWTH_LIMIT = 4
_MAX_OBJECTIONS = 6
_OLLAMA_DEFAULT_WINDOW = 4096
# The cache of an 8B model takes about 4 GiB at this size, which a laptop can still bear.
_WINDOW_CEILING = 32768
# Ollama stops a few tokens short of the window's very end.
_WINDOW_SLACK = 8


@dataclass(frozen=True, slots=True)
class Draft:
    """A request without its history, and what the journal notes of it."""

    body: Object
    cap: int | None
    cap_field: str | None
    has_format: bool
    size: int
    """How many characters the instructions, the tools, the format and `params` take."""
    marks_cache: bool
    """Whether the last block of the history gets a cache mark."""
    tuning: Tuning = field(compare=False)


@dataclass(frozen=True)
class RequestBuilder:
    """One for each agent. What is the same in all its requests is worked out once."""

    model: ModelSpec
    instructions: str
    tools: Sequence[ToolSchema]
    output_schema: Object | None
    output_hint: str
    """The output's schema in words, for a model that is not shown the format itself."""
    output_tokens: int | None
    without: frozenset[Addition] = frozenset()

    @cached_property
    def first_cap(self) -> int | None:
        """Our own token cap, where the user set none and the server needs one."""
        model = self.model
        if self.output_tokens or model.cap_is_in_params:
            return None
        if not (model.route.is_imitation or model.protocol.vendor_needs_cap):
            return None
        # Thinking is paid out of the cap, which the API wants to be the larger of the two.
        return DEFAULT_CAP + model.thinking_budget

    @cached_property
    def way(self) -> Way | None:
        """How the server is asked to hold the conversation, if it is."""
        name = self.model.server_state
        # Imitations accept these fields and ignore them, which would lose the conversation.
        return WAYS[name] if name and not self.model.route.is_imitation else None

    @cached_property
    def basis(self) -> str | None:
        """What such a server holds beside the history."""
        model = self.model
        held = [model.name, self._instructions, self._declared_tools, model.server_tool_types]
        return basis_for(model.server_state, held) if self.way and model.server_state else None

    def cap_with(self, tuning: Tuning) -> int | None:
        if not self.first_cap:
            return self.output_tokens
        return min(filter(None, [tuning.cap or self.first_cap, tuning.server_cap]))

    def draft(
        self, tuning: Tuning, container: str | None, *, is_first_turn: bool, wants_format: bool
    ) -> Draft:
        if (without := frozenset(tuning.without)) not in self._variants:
            self._variants[without] = replace(self, without=without)
        return self._variants[without]._draft(tuning, container, is_first_turn, wants_format)

    @cached_property
    def _variants(self) -> "dict[frozenset[Addition], RequestBuilder]":
        return {self.without: self}

    def _draft(
        self, tuning: Tuning, container: str | None, is_first_turn: bool, wants_format: bool
    ) -> Draft:
        model, protocol = self.model, self.model.protocol
        # Local servers cannot call tools while a format is enforced. So there we enforce it only
        # once the tools are done, and the answer merely has the wrong shape.
        has_format = wants_format or not (self.tools and self._format_silences_tools)
        is_format_alone = has_format and self._format and "format_beside_tools" in self.without
        tools = [] if is_format_alone else self._declared_tools
        request = Request(
            model.name,
            self._instructions,
            tools,
            tuning.window,
            container,
            wants_usage="usage" not in self.without,
            may_be_stored=model.stores_responses,
        )
        body = overlay(protocol.body(request), self._format if has_format else {})
        if cap := self.cap_with(tuning):
            usual_field = protocol.cap_fields[0 if model.route.is_imitation else -1]
            body = overlay(body, at_path(tuning.cap_field or usual_field, cap))
        body = overlay(body, self._first_params if is_first_turn else self._later_params)
        if container and "container" in model.params:
            given = model.params["container"]
            body["container"] = given | {"id": container} if isinstance(given, dict) else given
        parts = ["always", "first" if is_first_turn else "later"]
        if has_format:
            parts.append("format")
        # A prompt that shrank for want of the tools must not pass for one that the server cut.
        size = 0 if is_format_alone else sum(self._size_of[part] for part in parts)
        return Draft(
            body, *self._cap_in(body), has_format, size, self._cache_mark == "block", tuning
        )

    def body(self, draft: Draft, history: Sequence[JSON], anchor: Anchor | None) -> Object:
        """Return the whole body. With an anchor, what the server holds already is left out."""
        if draft.marks_cache:
            history = with_cache_mark(history)
        name = self.model.protocol.history_field
        body = draft.body | {name: [*draft.body[name], *history]}
        if (way := self.way) is None:
            return body
        return way.shorten(body, anchor.id, anchor.length) if anchor else way.start(body)

    def _cap_in(self, body: Object) -> tuple[int | None, str | None]:
        for path in self.model.protocol.cap_fields:
            if isinstance(cap := from_path(body, path), int) and cap > 0:
                return cap, path
        return None, None

    @cached_property
    def _declared_tools(self) -> list[Object]:
        return self.model.protocol.declarations(self.tools, "strict" not in self.without)

    @cached_property
    def _format(self) -> Object:
        protocol, params = self.model.protocol, self.model.params
        if not self.output_schema or "format" in self.without:
            return {}
        # Those would be left without their tools.
        if "format_beside_tools" in self.without and params.keys() & _NEED_TOOLS:
            return {}
        ours = protocol.output_format(self.output_schema)
        kind = from_path(params, f"{protocol.format_field}.type")
        return ours if kind in (None, "json_schema") else {}

    @cached_property
    def _format_silences_tools(self) -> bool:
        """Whether a format keeps the model from calling tools, as it does on local servers."""
        model, cannot_have_both = self.model, "format_beside_tools" in self.without
        return model.route.is_imitation or model.protocol.format_silences_tools or cannot_have_both

    @cached_property
    def _instructions(self) -> str:
        where = self.model.protocol.format_field
        ours = from_path(self._format, where)
        is_sent = ours and ours == from_path(overlay(self._format, self.model.params), where)
        if self.output_schema and (self._format_silences_tools or not is_sent):
            return f"{self.instructions}\n\n{self.output_hint}".strip()
        return self.instructions

    @cached_property
    def _size_of(self) -> dict[str, int]:
        parts = {
            "always": [self._instructions, self._declared_tools],
            "format": self._format,
            "first": self._first_params,
            "later": self._later_params,
        }
        return {name: len(json.dumps(part)) for name, part in parts.items()}

    @cached_property
    def _cache_mark(self) -> CacheMark:
        # The API allows four cache marks, so a user who sets any gets no more from us.
        is_the_users = "cache_control" in json.dumps([self.model.params, self._declared_tools])
        return None if is_the_users or "cache_mark" in self.without else self.model.route.cache_mark

    @cached_property
    def _first_params(self) -> Mapping[str, JSON]:
        params = self.model.params
        return {**CACHE_MARK, **params} if self._cache_mark == "request" else params

    @cached_property
    def _later_params(self) -> Mapping[str, JSON]:
        """The params after the first turn. A model that must always call could never answer."""
        if (choice := self.model.params.get("tool_choice")) is None:
            return self._first_params
        return {**self._first_params, "tool_choice": unforced(choice)}


@dataclass(frozen=True, slots=True)
class Tuner:
    """Each change is None when nothing is left to try."""

    builder: RequestBuilder
    tuning: Tuning
    cap: int | None
    cap_field: str | None
    """The token cap of the latest request, and where it stood."""
    replies: Sequence[Reply]
    """To each request of this turn so far."""
    draft: Callable[[Tuning], Draft]

    def raised_cap(self) -> Tuning | None:
        if not (first := self.builder.first_cap):
            return None
        tuning = self.tuning
        cap = self.builder.cap_with(tuning) or first
        ceilings = tuning.cap_ceiling or first * _CAP_GROWTH_LIMIT, tuning.server_cap
        larger = min(cap * 2, *filter(None, ceilings))
        return replace(tuning, cap=larger) if larger > cap else None

    def adjusted_cap(self) -> Tuning | None:
        """Meet a 400 about the cap: use the field's other name, or less if the value was ours."""
        model, error = self.builder.model, self.replies[-1].error
        complaints = sum(bool(x.error and x.error.objects_to_cap) for x in self.replies)
        if not (error and self.cap) or model.cap_is_in_params or complaints > _MAX_OBJECTIONS:
            return None
        other_names = [name for name in model.protocol.cap_fields if name != self.cap_field]
        if faults.TO_CAP_NAME.search(error.message) and other_names and not self.tuning.cap_field:
            return replace(self.tuning, cap_field=other_names[0])
        if not self.builder.first_cap:
            return None
        if shared := faults.shared_limit_in(error.message, self.cap):
            # Half is left for the prompts of later turns and runs.
            smaller = min(self.cap // 2, shared.tokens // 2, shared.tokens - shared.prompt)
            lasting = shared.tokens // 2
        else:
            named = faults.largest_caps_in(error.message)
            usable = (x for x in named if _SMALLEST_CAP <= x < self.cap)
            smaller = max(usable, default=self.cap // 2)
            lasting = 0 if error.is_context_overflow else smaller
        if smaller < _SMALLEST_CAP:
            return None
        server_cap = lasting or self.tuning.server_cap
        return replace(self.tuning, cap=smaller, cap_ceiling=smaller, server_cap=server_cap)

    def concession(self) -> Tuning | None:
        """Give up an addition that the server objects to. Each can be given up only once."""
        error, tuning = self.replies[-1].error, self.tuning
        if not error or error.status not in faults.STATUSES:
            return None
        for addition, words in faults.TO_ADDITIONS:
            if re.search(words, error.message, re.IGNORECASE) and addition not in tuning.without:
                less = replace(tuning, without=sorted([*tuning.without, addition]))
                # What the user set is laid over our fields, and so stays as it is.
                if self.draft(less) != self.draft(tuning):
                    return less
        return None

    def filled_window(self) -> bool:
        usage = self.replies[-1].usage
        if usage is None or (self.cap and usage.output_tokens >= self.cap):
            return False
        return usage.total_tokens >= self._current_window() - _WINDOW_SLACK

    def wider_window(self) -> Tuning | None:
        if self.builder.model.fixed_window:
            return None
        # What was asked for counts too, or a server that ignores it would be asked for ever.
        current = max(self._current_window(), self.tuning.window or 0)
        own_limit = (self.replies[-1].window or Window()).maximum or _WINDOW_CEILING
        wider = min(max(current * 2, _OLLAMA_DEFAULT_WINDOW), own_limit, _WINDOW_CEILING)
        return replace(self.tuning, window=wider) if wider > current else None

    def _current_window(self) -> int:
        measured = (self.replies[-1].window or Window()).current
        chosen = self.builder.model.fixed_window or self.tuning.window
        return int(measured or chosen or _OLLAMA_DEFAULT_WINDOW)
