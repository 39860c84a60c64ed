"""Work out the terms of a call that the model has asked for."""

from dataclasses import replace
from difflib import get_close_matches

from turnstate.journal.call_events import Terms
from turnstate.protocols.reply import WireCall
from turnstate.run.plan import Plan


def terms_of(plan: Plan, wire: WireCall, *, may_have_twin: bool = False) -> Terms:
    """`may_have_twin` says that the response holds other calls, of which one may be the same."""
    if plan.protocol.runs_on_server(wire):
        return Terms("write", needs_approval=True)
    if (tool := plan.handler(wire)) is None:
        known = get_close_matches(wire.name[:200], plan.tools, n=20, cutoff=0)
        hint = f"The tools are: {', '.join(known)}." if known else "There are no tools."
        return Terms(None, f"There is no tool named {wire.name!r}. {hint}")
    if wire.problem:
        return Terms(
            tool.effect, f"Invalid arguments: {wire.problem}. They were: {wire.text[:2000]}"
        )
    terms = tool.vet(wire, may_have_twin=may_have_twin)
    return replace(terms, needs_approval=True) if plan.protocol.needs_confirmation(wire) else terms
