"""What the workers of a service share out through a SQL store: due runs and untold changes.

A worker takes a chore by one update that also says when it may be taken again. So no two work on
it at once, one that is lost with its worker comes back, and one that keeps failing comes back ever
more rarely.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from turnstate.store.statements.inboxes import IS_RESULT
from turnstate.store.statements.listing import IS_DUE, roles_in

Statement = Callable[..., Awaitable[Sequence[Any]]]
"""Takes SQL and its values, as `Execute` does."""

# 2, 6, 14 seconds and so on, up to ten minutes.
_WAIT = "CASE WHEN tries > 8 THEN 600 ELSE (2 << tries) - 2 END"
# A message waits for a run that works. Behind one that waits, each change earns it a try at once.
_IS_BEHIND_WORK = (
    "EXISTS (SELECT 1 FROM turnstate_runs AS ahead WHERE ahead.conversation = runs.conversation "
    "AND ahead.place < runs.place AND ahead.kind != 'final' AND ahead.kind = 'working')"
)
_LINE_HAS_MOVED = (
    "EXISTS (SELECT 1 FROM turnstate_runs AS ahead WHERE ahead.id = runs.follows "
    "AND ahead.updated_at > runs.tried_at)"
)
# A thread that an owner has left behind is about to bring its result, or to die with its process.
_MAY_TRY = (
    f"agent = ? AND at_work_until <= {{now}} AND (is_stop_wanted OR NOT {_IS_BEHIND_WORK}) "
    f"AND (tried_at + {_WAIT} <= {{now}} OR {_LINE_HAS_MOVED})"
)
# An owner takes such a result just after it has let the run go, unless it is gone by then.
_MAY_TAKE_RESULT = "kind = 'waiting' AND owned_until <= {now} AND parent IS NULL"
_WITH_RESULTS = f"SELECT DISTINCT run_id FROM turnstate_inbox WHERE {IS_RESULT}"
_MAY_TELL = "agent = ? AND untold_from IS NOT NULL AND notice_at <= {now}"
_FIND = (
    f"SELECT * FROM (SELECT 'resume', id FROM turnstate_runs AS runs WHERE {_MAY_TRY} "
    f"AND {IS_DUE} ORDER BY due_at LIMIT ?) AS due UNION ALL "
    f"SELECT * FROM (SELECT 'resume', id FROM ({_WITH_RESULTS}) AS posted CROSS JOIN "
    f"turnstate_runs AS runs WHERE id = run_id AND {_MAY_TRY} AND {_MAY_TAKE_RESULT} LIMIT ?) "
    "AS answered UNION ALL "
    f"SELECT * FROM (SELECT 'tell', id FROM turnstate_runs WHERE {_MAY_TELL} "
    "ORDER BY notice_at LIMIT ?) AS untold"
)
# An erased run's id may have been used again.
_SAME_RUN = "id = ? AND started_at = ? AND untold_from IS NOT NULL"


class Chore(NamedTuple):
    kind: Literal["resume", "tell"]
    run_id: str


@dataclass(frozen=True)
class Untold:
    """A run with changes that `on_change` has yet to hear of."""

    run_id: str
    started_at: float
    position: int
    """From where in its journal."""
    failures: int


@dataclass(frozen=True)
class Chores:
    agent: str
    _glance: Statement
    _write: Statement

    async def find(self, *, to_resume: int, to_tell: int) -> list[Chore]:
        """Return at least so many of each kind if there are, with one query."""
        agent = self.agent
        rows = await self._glance(
            _FIND, agent, time.time(), to_resume, agent, to_resume, agent, to_tell
        )
        return [Chore(*row) for row in rows]

    async def take_run(self, run_id: str) -> bool:
        """Return whether it is this worker's turn to resume the run."""
        sql = (
            "UPDATE turnstate_runs AS runs SET tries = tries + 1, tried_at = {now} "
            f"WHERE id = ? AND {_MAY_TRY} "
            f"AND ({IS_DUE} OR ({_MAY_TAKE_RESULT} AND id IN ({_WITH_RESULTS}))) RETURNING 1"
        )
        return bool(await self._write(sql, run_id, self.agent, time.time()))

    async def give_back(self, run_id: str) -> None:
        """Have a run tried again at once."""
        await self._write("UPDATE turnstate_runs SET tries = 0, tried_at = 0 WHERE id = ?", run_id)

    async def note_obstacle(self, run_id: str, obstacle: str) -> bool:
        """Keep why the run cannot be resumed, and return whether that is news."""
        sql = (
            "UPDATE turnstate_runs SET obstacle = ? WHERE id = ? AND kind != 'final' "
            "AND coalesce(obstacle, '') != ? RETURNING 1"
        )
        return bool(await self._write(sql, obstacle, run_id, obstacle))

    async def waits(self) -> list[tuple[str, str | None, int, float]]:
        """Return, for each state and role, how many runs wait and since when the oldest has."""
        sql = (
            "SELECT state, needs, count(*), min(updated_at) FROM turnstate_runs WHERE agent = ? "
            "AND kind != 'final' AND kind = 'waiting' AND parent IS NULL GROUP BY state, needs"
        )
        found: dict[tuple[str, str | None], tuple[int, float]] = {}
        for state, needs, count, since in await self._glance(sql, self.agent):
            roles: Sequence[str | None] = roles_in(needs)
            for role in roles or [None]:
                others, oldest = found.get((state, role), (0, since))
                found[state, role] = others + count, min(oldest, since)
        return [(*kind, *figures) for kind, figures in found.items()]

    async def left_on_servers(self) -> list[str]:
        """Return the conversations of which only objects on a model's server are left."""
        sql = (
            "SELECT DISTINCT conversation FROM turnstate_on_server AS held WHERE agent = ? AND NOT "
            "EXISTS (SELECT 1 FROM turnstate_runs WHERE conversation = held.conversation)"
        )
        return [row[0] for row in await self._glance(sql, self.agent)]

    async def listen(self) -> None:
        """Have every process mark this agent's changes as untold from now on."""
        sql = "INSERT INTO turnstate_listeners VALUES (?) ON CONFLICT DO NOTHING"
        await self._write(sql, self.agent)

    async def take_untold(self, run_id: str, seconds: float) -> Untold | None:
        """Keep other workers from the run's changes for that long, unless one has them."""
        sql = (
            f"UPDATE turnstate_runs SET notice_at = {{now}} + ? WHERE id = ? AND {_MAY_TELL} "
            "RETURNING id, started_at, untold_from, notice_tries"
        )
        rows = await self._write(sql, seconds, run_id, self.agent)
        return Untold(*rows[0]) if rows else None

    async def steps_from(self, untold: Untold) -> list[int]:
        """Return where each step begins in the journal. A step's records were stored together."""
        sql = "SELECT position FROM turnstate_records WHERE run_id = ? AND position >= ?"
        return sorted(row[0] for row in await self._glance(sql, untold.run_id, untold.position))

    async def put_off(self, untold: Untold, seconds: float) -> None:
        """Store how far the run's changes are told, and have the rest wait that long."""
        sql = (
            "UPDATE turnstate_runs SET notice_at = {now} + ?, notice_tries = ?, "
            f"untold_from = CASE WHEN length > ? THEN ? END WHERE {_SAME_RUN}"
        )
        told = untold.position
        await self._write(
            sql, seconds, untold.failures, told, told, untold.run_id, untold.started_at
        )
