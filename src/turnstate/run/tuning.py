"""How a request changes after a server's objection. None means that nothing is left to try."""

import re
from dataclasses import replace

from turnstate.protocols.base import from_path
from turnstate.run.plan import Plan
from turnstate.run.records import Tuning
from turnstate.run.state import Run

_SMALLEST_CAP = 256
_CAP_GROWTH_LIMIT = 4
_MAX_OBJECTIONS = 6
_OLLAMA_DEFAULT_WINDOW = 4096
# The cache of an 8B model takes about 4 GiB at this size, which a laptop can still bear.
_WINDOW_CEILING = 32768
# Ollama stops a few tokens short of the window's very end.
_WINDOW_SLACK = 8


def raised_cap(plan: Plan, run: Run) -> Tuning | None:
    if not plan.first_cap:
        return None
    cap = run.tuning.cap or plan.first_cap
    larger = min(cap * 2, run.tuning.cap_ceiling or plan.first_cap * _CAP_GROWTH_LIMIT)
    return replace(run.tuning, cap=larger) if larger > cap else None


def adjusted_cap(plan: Plan, run: Run) -> Tuning | None:
    """After a 400 about the cap: the field's other name, or a smaller value if ours was sent."""
    request, error = run.attempt.request, run.reply.error
    turn = (x.reply for attempt in run.attempts[run.turn_start :] for x in attempt.replies[-1:])
    objections = sum(bool(reply.error and reply.error.objects_to_cap) for reply in turn)
    if not (error and request.cap) or plan.cap_is_in_params or objections > _MAX_OBJECTIONS:
        return None
    other_names = [name for name in plan.protocol.cap_fields if name != request.cap_field]
    is_about_name = re.search(
        r"(?i)unsupported param|not supported|unknown|unrecognized|not permitted|instead",
        error.message,
    )
    if is_about_name and other_names and not run.tuning.cap_field:
        return replace(run.tuning, cap_field=other_names[0])
    if not plan.first_cap:
        return None
    named = (int(digits.replace(",", "")) for digits in re.findall(r"\d[\d,]{0,11}", error.message))
    fitting = [number for number in named if _SMALLEST_CAP <= number < request.cap]
    smaller = max(fitting, default=request.cap // 2)
    if smaller < _SMALLEST_CAP:
        return None
    return replace(run.tuning, cap=smaller, cap_ceiling=smaller)


def _current_window(plan: Plan, run: Run) -> int:
    measured = run.reply.window and run.reply.window.current
    chosen = from_path(plan.params, "options.num_ctx") or run.tuning.window
    return int(measured or chosen or _OLLAMA_DEFAULT_WINDOW)


def filled_window(plan: Plan, run: Run) -> bool:
    usage, cap = run.reply.usage, run.attempt.request.cap
    if usage is None or (cap and usage.output_tokens >= cap):
        return False
    return usage.total_tokens >= _current_window(plan, run) - _WINDOW_SLACK


def wider_window(plan: Plan, run: Run) -> Tuning | None:
    if from_path(plan.params, "options.num_ctx"):
        return None
    # What was asked for counts too, or a server that ignores it would be asked for ever.
    current = max(_current_window(plan, run), run.tuning.window or 0)
    own_limit = (run.reply.window and run.reply.window.maximum) or _WINDOW_CEILING
    wider = min(max(current * 2, _OLLAMA_DEFAULT_WINDOW), own_limit, _WINDOW_CEILING)
    return replace(run.tuning, window=wider) if wider > current else None
