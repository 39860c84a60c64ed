"""How the next request differs, after a response was cut or the server objected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from turnstate.protocols import objections
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Reply, Window
from turnstate.protocols.requests import Draft, RequestBuilder

_SMALLEST_CAP = 256
_CAP_GROWTH_LIMIT = 4
_MAX_OBJECTIONS = 6
_OLLAMA_DEFAULT_WINDOW = 4096
# The cache of an 8B model takes about 4 GiB at this size, which a laptop can still bear.
_WINDOW_CEILING = 32768
# Ollama stops a few tokens short of the window's very end.
_WINDOW_SLACK = 8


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
        """After a 400 about the cap: the field's other name, or less if the value was ours."""
        model, error = self.builder.model, self.replies[-1].error
        complaints = sum(bool(x.error and x.error.objects_to_cap) for x in self.replies)
        if not (error and self.cap) or model.cap_is_in_params or complaints > _MAX_OBJECTIONS:
            return None
        other_names = [name for name in model.protocol.cap_fields if name != self.cap_field]
        if (
            objections.TO_CAP_NAME.search(error.message)
            and other_names
            and not self.tuning.cap_field
        ):
            return replace(self.tuning, cap_field=other_names[0])
        if not self.builder.first_cap:
            return None
        if shared := objections.shared_limit_in(error.message, self.cap):
            # Half is left for the prompts of later turns and runs.
            smaller = min(self.cap // 2, shared.tokens // 2, shared.tokens - shared.prompt)
            lasting = shared.tokens // 2
        else:
            named = (
                x
                for x in objections.largest_caps_in(error.message)
                if _SMALLEST_CAP <= x < self.cap
            )
            smaller = max(named, default=self.cap // 2)
            lasting = 0 if error.is_context_overflow else smaller
        if smaller < _SMALLEST_CAP:
            return None
        server_cap = lasting or self.tuning.server_cap
        return replace(self.tuning, cap=smaller, cap_ceiling=smaller, server_cap=server_cap)

    def concession(self) -> Tuning | None:
        """Without what the server objects to. Each one changes the request, so they run out."""
        error, tuning = self.replies[-1].error, self.tuning
        if not error or error.status not in objections.STATUSES:
            return None
        for addition, words in objections.TO_ADDITIONS:
            if words.search(error.message) and addition not in tuning.without:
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
