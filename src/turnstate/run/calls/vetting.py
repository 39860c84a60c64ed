"""Work out the terms of a call that the model has asked for."""

from dataclasses import replace
from difflib import get_close_matches

from turnstate.journal.call_events import Terms
from turnstate.protocols.history.normalising import CHANNEL_MARK
from turnstate.protocols.reply import WireCall, function_call
from turnstate.protocols.values import Object
from turnstate.run.calls.encodings import decoded
from turnstate.run.plan import Plan


def terms_of(plan: Plan, wire: WireCall, *, may_have_twin: bool = False) -> Terms:
    """`may_have_twin` says that the response holds other calls, of which one may be the same."""
    if plan.protocol.runs_on_server(wire):
        return Terms("write", needs_approval=True)
    if (tool := plan.handler(wire)) is None:
        name, mark, _ = wire.name.partition(CHANNEL_MARK)
        named = replace(wire, name=name, undone=[*wire.undone, "markup followed the name"])
        if mark and plan.handler(named):
            terms = terms_of(plan, named, may_have_twin=may_have_twin)
            return replace(terms, read_as=terms.read_as or named)
        known = get_close_matches(wire.name[:200], plan.tools, n=20, cutoff=0)
        hint = f"The tools are: {', '.join(known)}." if known else "There are no tools."
        return Terms(None, f"There is no tool named {wire.name!r}. {hint}")
    if wire.problem:
        return Terms(
            tool.effect, f"Invalid arguments: {wire.problem}. They were: {wire.text[:2000]}"
        )
    terms = tool.vet(wire, may_have_twin=may_have_twin)
    is_typed = not tool.schema.is_raw
    if terms.problem and (meant := decoded(wire, tool.meant, is_typed=is_typed)):
        terms = tool.vet(meant, may_have_twin=may_have_twin)
        terms = terms if terms.problem else replace(terms, read_as=meant)
    return replace(terms, needs_approval=True) if plan.protocol.needs_confirmation(wire) else terms


def terms_with(plan: Plan, wire: WireCall, arguments: Object) -> Terms:
    """Those of the same call with other arguments."""
    if wire.type != "function":
        return Terms(None, "The arguments of a provider's own kind of call cannot be changed.")
    other = function_call(wire.id, wire.name, arguments, echo=wire.echo)
    terms = terms_of(plan, other, may_have_twin=True)
    return replace(terms, read_as=terms.read_as or other)
