"""Build an agent's requests: first all but the history, and then the whole body."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from turnstate.protocols.base import Request, ToolSchema, at_path, from_path, overlay, unforced
from turnstate.protocols.history.normalising import CACHE_MARK, with_cache_mark
from turnstate.protocols.learnt import Addition, Tuning
from turnstate.protocols.model_spec import CacheMark, ModelSpec
from turnstate.protocols.server_state import WAYS, Anchor, Way, basis_for
from turnstate.protocols.values import JSON, Object

DEFAULT_CAP = 8192
_NEED_TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}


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
            *(model.name, self._instructions, tools, tuning.window, container),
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
        parts = ["always", "first" if is_first_turn else "later", *["format"] * has_format]
        # A prompt that shrank for want of the tools must not pass for one that the server cut.
        size = 0 if is_format_alone else sum(self._size_of[part] for part in parts)
        return Draft(
            body, *self._cap_in(body), has_format, size, self._cache_mark == "block", tuning
        )

    def body(self, draft: Draft, history: Sequence[JSON], anchor: Anchor | None) -> Object:
        """With an anchor, the part of the history that the server holds is left out."""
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
        """Local servers force every token to fit the format, and do not show it to the model."""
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
        """A model that must call a tool in every turn could never answer."""
        if (choice := self.model.params.get("tool_choice")) is None:
            return self._first_params
        return {**self._first_params, "tool_choice": unforced(choice)}
