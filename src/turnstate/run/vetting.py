"""Vet a call that the model has asked for: find its tool, decode and check its arguments."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from difflib import get_close_matches

from turnstate.journal.call_events import CallSpec
from turnstate.protocols.history.normalising import CHANNEL_MARK
from turnstate.protocols.reply import WireCall, function_call
from turnstate.protocols.schemas import admits, alternatives, choices_of, type_of
from turnstate.protocols.values import JSON, Object, Unreadable, parse_exactly
from turnstate.run.plan import Plan

_MOST_NOTES = 20
_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*"|(-?\d+(?:\.\d+|(?=[eE]))(?:[eE][-+]?\d+)?)')


def spec_of(plan: Plan, wire: WireCall, *, may_have_twin: bool = False) -> CallSpec:
    """Vet a call. `may_have_twin` says that another call of the response may be the same."""
    if plan.protocol.runs_on_server(wire):
        return CallSpec("write", needs_approval=True)
    if (tool := plan.handler(wire)) is None:
        name, mark, _ = wire.name.partition(CHANNEL_MARK)
        named = replace(wire, name=name, undone=[*wire.undone, "markup followed the name"])
        if mark and plan.handler(named):
            spec = spec_of(plan, named, may_have_twin=may_have_twin)
            return replace(spec, read_as=spec.read_as or named)
        known = get_close_matches(wire.name[:200], plan.tools, n=20, cutoff=0)
        hint = f"The tools are: {', '.join(known)}." if known else "There are no tools."
        return CallSpec(None, f"There is no tool named {wire.name!r}. {hint}")
    if wire.problem:
        return CallSpec(
            tool.effect, f"Invalid arguments: {wire.problem}. They were: {wire.text[:2000]}"
        )
    spec = tool.vet(wire, may_have_twin=may_have_twin)
    is_typed = not tool.schema.is_raw
    if spec.problem and (meant := decoded(wire, tool.meant, is_typed=is_typed)):
        spec = tool.vet(meant, may_have_twin=may_have_twin)
        spec = spec if spec.problem else replace(spec, read_as=meant)
    return replace(spec, needs_approval=True) if plan.protocol.needs_confirmation(wire) else spec


def spec_with(plan: Plan, wire: WireCall, arguments: Object) -> CallSpec:
    """Vet the same call with other arguments."""
    if wire.type != "function":
        return CallSpec(None, "The arguments of a provider's own kind of call cannot be changed.")
    other = function_call(wire.id, wire.name, arguments, echo=wire.echo)
    spec = spec_of(plan, other, may_have_twin=True)
    return replace(spec, read_as=spec.read_as or other)


def decoded(wire: WireCall, schema: Object, *, is_typed: bool) -> WireCall | None:
    """Undo the ways in which models encode arguments, where the schema leaves one reading.

    Return None if nothing in the call is encoded.
    """
    decoder = _Decoder(schema, is_typed)
    arguments = decoder.value(wire.arguments, schema, "")
    if not (decoder.undone and _is_exact(wire.text)):
        return None
    undone = [*wire.undone, *decoder.undone[:_MOST_NOTES]]
    text = json.dumps(arguments, ensure_ascii=False)
    return replace(wire, text=text, arguments=arguments, undone=undone)


def _is_exact(text: str) -> bool:
    """Whether no digit of a number is lost when the JSON is read and written again."""
    fractions = filter(None, (found[1] for found in _NUMBER.finditer(text)))
    try:
        return all(Decimal(x) == Decimal(repr(float(x))) for x in fractions)
    except ArithmeticError:
        return False


def _takes_text(member: Object, text: str) -> bool:
    return admits(member, "string") and text in (choices_of(member) or [text])


def _holds(member: Object, value: JSON) -> bool:
    is_too_long = type(value) is int and abs(value) > 2**53 and member.get("type") == "number"
    return admits(member, type_of(value)) and not is_too_long


@dataclass
class _Decoder:
    root: Object
    is_typed: bool
    """Whether the schema is a signature's, whose optional parameters all have defaults."""
    undone: list[str] = field(default_factory=list)

    def value(self, value: JSON, schema: JSON, path: str) -> JSON:
        members = alternatives(schema, self.root)
        if isinstance(value, str) and not any(_takes_text(x, value) for x in members):
            with suppress(ValueError, Unreadable):
                read = parse_exactly(value)
                if any(_holds(x, read) for x in members) and _is_exact(value):
                    self.undone.append(f"{path} was JSON inside a text")
                    value = read
        fitting = [x for x in members if admits(x, type_of(value)) and _has_its_tag(value, x)]
        if len(fitting) != 1:
            return value
        if isinstance(value, list):
            own, rest = fitting[0].get("prefixItems", []), fitting[0].get("items")
            return [
                self.value(part, own[place] if place < len(own) else rest, f"{path}[{place}]")
                for place, part in enumerate(value)
            ]
        return self._fields(value, fitting[0], path) if isinstance(value, dict) else value

    def _fields(self, fields: Object, schema: Object, path: str) -> Object:
        kept, properties = {}, schema.get("properties", {})
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        for name, value in fields.items():
            where = f"{path}.{name[:100]}".lstrip(".")
            if value is None and self._null_means_default(name, schema, is_parameter=not path):
                self.undone.append(f"{where} was null, for its default")
            else:
                kept[name] = self.value(value, properties.get(name, others), where)
        return kept

    def _null_means_default(self, name: str, schema: Object, *, is_parameter: bool) -> bool:
        """Whether null stands for the field's default.

        Without a default, null may be meant to clear a value, and leaving it out would not.
        """
        part = schema.get("properties", {}).get(name)
        if not isinstance(part, dict) or name in schema.get("required", ()):
            return False
        is_allowed = any(admits(member, "null") for member in alternatives(part, self.root))
        return not is_allowed and ("default" in part or (is_parameter and self.is_typed))


def _has_its_tag(value: JSON, member: Object) -> bool:
    """Whether the value has the fixed words that mark a member of a union."""
    parts = member.get("properties", {}).items() if isinstance(value, dict) else ()
    tags = {name: choices_of(part) for name, part in parts if isinstance(part, dict)}
    return all(
        value.get(name, choices[0]) == choices[0]
        for name, choices in tags.items()
        if len(choices) == 1 and isinstance(choices[0], str)
    )
