"""Settle a question, by searching and by induction in turn."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from turnstate.checking.proving.conversation import Business
from turnstate.checking.proving.goals import Question
from turnstate.checking.proving.induction import Induction
from turnstate.checking.proving.parts import Part, Parts
from turnstate.checking.proving.search import Found, OutOfTime, Search
from turnstate.checking.tools import KnownTool
from turnstate.task.task import Task

_SHALLOW, _DEEP = 2, 60
_MOST_PLACES_NAMED = 3
_SAME_GIVEN = "It holds as long as `given` stays the same in a conversation."


@dataclass(frozen=True)
class Settled:
    found: Found | None = None
    why_unknown: str | None = None
    needs_history: bool = False
    """Whether the proof rests on what earlier calls can have done."""

    @property
    def is_ruled_out(self) -> bool:
        return not (self.found or self.why_unknown)


class Prover:
    def __init__(self, business: Business, seconds: float) -> None:
        self.business, self.seconds = business, seconds
        self._parts = Parts(business)
        self._induction = Induction(business, self._parts)
        self._searches: dict[tuple[KnownTool, ...], Search] = {}

    def search_about(self, *tasks: Task) -> Search:
        """Return the search that calls whatever bears on these machines."""
        return self._search(self._parts.around(self.business.signatures[x] for x in tasks))

    def _search(self, part: Part) -> Search:
        if part.tools not in self._searches:
            self._searches[part.tools] = Search(self.business, part.tools, "int")
        return self._searches[part.tools]

    def deadline(self) -> float:
        return time.monotonic() + self.seconds

    def settle(self, question: Question, *, is_shown: bool = True) -> Settled:
        """Find the shortest steps to a goal, or rule all out. Each way gets `seconds`."""
        goals, free = [], dict[str, None]()
        tables: set[object] = set()
        for goal in question.goals:
            if not self._induction.rules_out_at_once(goal, self.deadline()):
                goals.append(goal)
                free |= self._induction.left_free
                tables.update(self._induction.tables_read, self._parts.deciding_reach(goal.tool))
        if not goals:
            return Settled()
        question = replace(question, goals=goals)
        part = self._parts.around(tables, question.opening)
        shallow = range(len(question.opening), len(question.opening) + _SHALLOW + 1)
        found, searched = self._first_in([self._search(part)], question, shallow, is_shown)
        if found:
            return Settled(found)
        if self.rules_out(question):
            return Settled(needs_history=True)
        # A deep search gets a solver of its own, or its steps would slow down all later ones.
        numbers = ["int", "double"] if self.business.inputs.has_untyped_numbers else ["int"]
        searches = [Search(self.business, part.tools, number) for number in numbers]
        found, searched = self._first_in(searches, question, range(shallow[0], _DEEP), is_shown)
        if found:
            return Settled(found)
        is_in_vain = any(search.has_found_in_vain for search in searches)
        return Settled(None, _why_unknown(free or self._induction.left_free, searched, is_in_vain))

    def rules_out(self, question: Question) -> bool:
        deadline = self.deadline()
        return all(
            self._induction.rules_out_at_once(goal, deadline)
            or self._induction.rules_out(question, goal, deadline)
            for goal in question.goals
        )

    def premise(self, question: Question, settled: Settled) -> str:
        """Say what a proof rests on, beyond what every proof does."""
        may_rest_on_it = settled.needs_history and "given" in self.business.variables
        if may_rest_on_it and not self.rules_out(replace(question, may_given_change=True)):
            return _SAME_GIVEN
        return ""

    def _first_in(
        self, searches: list[Search], question: Question, depths: range, is_shown: bool
    ) -> tuple[Found | None, int]:
        """Return what was found, and how many steps were searched."""
        deadline = self.deadline()
        for depth in depths:
            for search in searches:
                try:
                    if found := search.at(question, depth, deadline, is_shown=is_shown):
                        return found, depth
                except OutOfTime:
                    return None, depth
            if time.monotonic() > deadline:
                break
        return None, depth + 1


def _why_unknown(left_free: Iterable[str], searched: int, is_in_vain: bool) -> str:
    why = f"No proof was found, and nothing in a search of depth {searched}."
    if is_in_vain:
        why += " Some steps that were found did not hold up under the real rules."
    if places := [*left_free][:_MOST_PLACES_NAMED]:
        why += f" Not translated: {'; '.join(places)}."
    return why
