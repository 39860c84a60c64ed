"""Find the fields of a test that may be misspelt: the files read none, and lack another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from turnstate.checking.tools import Tools
from turnstate.checking.uses import Use, Uses
from turnstate.machine.spec import FileTest, StepSpec

_NEARLY_THE_SAME = 0.75


class Misspelling(NamedTuple):
    written: str
    meant: str

    @property
    def is_close(self) -> bool:
        return (
            SequenceMatcher(None, self.written.lower(), self.meant.lower()).ratio()
            >= _NEARLY_THE_SAME
        )


class Speller:
    """Compares the arguments, results and `given` of tests with the fields that the files read."""

    def __init__(self, uses: Uses, tools: Tools) -> None:
        self._uses, self._tools = uses, tools

    def misspellings(self, test: FileTest) -> list[Misspelling]:
        """Return each pairing of an unread field with one that is missing beside it."""
        found = list(_unread(test.given, self._uses.given))
        for step in test.steps:
            for part, use in self._uses_in(step).items():
                found += _unread(getattr(step, part), use)
        return list(dict.fromkeys(found))

    def corrected(self, test: FileTest, slips: Sequence[Misspelling]) -> FileTest:
        def corrected_step(step: StepSpec) -> StepSpec:
            uses = self._uses_in(step).items()
            return replace(step, **{x: _renamed(getattr(step, x), use, slips) for x, use in uses})

        given = _renamed(test.given, self._uses.given, slips)
        return replace(test, given=given, steps=tuple(map(corrected_step, test.steps)))

    def _uses_in(self, step: StepSpec) -> dict[str, Use]:
        of_call = self._uses.calls[self._tools[step.call]] if step.call else {}
        return {"given": self._uses.given, **of_call}


def _inside(use: Use, name: str | None = None) -> Use:
    return use.root.fields.get(name or "") or use.root.inner.get("element") or Use()


def _beside_one_another(data: Mapping[str, Any], use: Use) -> list[Misspelling]:
    read = use.root.fields
    return [Misspelling(str(x), y) for x in data if x not in read for y in read if y not in data]


def _unread(data: Any, use: Use) -> Iterator[Misspelling]:
    if isinstance(data, list):
        for element in data:
            yield from _unread(element, _inside(use))
    elif isinstance(data, Mapping):
        yield from _beside_one_another(data, use)
        for name, part in data.items():
            yield from _unread(part, _inside(use, name))


def _renamed(data: Any, use: Use, slips: Sequence[Misspelling]) -> Any:
    if isinstance(data, list):
        return [_renamed(element, _inside(use), slips) for element in data]
    if not isinstance(data, Mapping):
        return data
    meant = dict(slip for slip in _beside_one_another(data, use) if slip in slips)
    renamed = {meant.get(name, name): part for name, part in data.items()}
    return {name: _renamed(part, _inside(use, name), slips) for name, part in renamed.items()}
