"""The console's pages. Those that can change are asked for again and again by the browser."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from turnstate.choices import Commands
from turnstate.conversation.names import checked_run_id
from turnstate.conversations import Conversations
from turnstate.errors import UnknownConversation, UnknownRun, UsageError
from turnstate.machine.firing import Machine
from turnstate.machine.graph import Graph, StepCounts
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.outcome.states import State
from turnstate.protocols import PROTOCOLS
from turnstate.reporting.rendering import assets, environment, isolated
from turnstate.reporting.replay import picture_of, replay_of
from turnstate.run.machines import load_machine
from turnstate.runs import Runs
from turnstate.store.base import Store
from turnstate.store.queries import checked_name
from turnstate.store.summaries import Query, RunSummary, position_of
from turnstate.ui.console.actions import Actions

_PAGE_SIZE, _RUNS_IN_A_CHAT = 50, 20
_Content = Callable[[], Awaitable[Mapping[str, Any]]]


class Pages:
    def __init__(
        self, store: Store, actions: Actions | None, is_remembered: Callable[[Outcome[Any]], bool]
    ) -> None:
        """Load the templates. `is_remembered` tells if the command line knows a run's agent."""
        self._store, self._actions, self._is_remembered = store, actions, is_remembered
        self._runs, self._conversations = Runs(store), Conversations(store)
        self._templates = environment(__package__)
        self._assets = assets(self._templates, "report", "console", "decisions", "composer")
        self._assets["policy"] += "; connect-src 'self'; form-action 'self'; base-uri 'none'"
        self._templates.globals |= {
            "link": _link,
            "can_act": actions is not None,
            "states": [*State],
        }
        self._templates.globals |= {"commands_for": self._commands_for}
        self._counted: tuple[float, StepCounts] | None = None
        self._counting = asyncio.Lock()

    def problem(self, message: str, status: int) -> Response:
        return self._page("problem", status, message=message)

    async def inbox(self, request: Request) -> Response:
        before = request.query_params.get("before")
        try:
            position = position_of(before) if before else None
        except ValueError:
            raise UsageError("That is no page of the inbox.") from None
        needs = checked_name("role", request.query_params.get("needs", "").strip() or None)
        query = Query(limit=_PAGE_SIZE + 1, before=position, is_stuck=True, needs=needs)
        found = await self._store.find(query)

        async def content() -> Mapping[str, Any]:
            rows = []
            for summary in found[:_PAGE_SIZE]:
                with suppress(UnknownRun):
                    rows.append((summary, await self._runs.get(summary.run_id)))
            return {"rows": rows, "older": _older(request, found), "needs": needs}

        return await self._live(request, "inbox", found, content)

    async def runs(self, request: Request) -> Response:
        if request.query_params.get("state") == "interrupted":  # A badge, and not a state.
            return RedirectResponse("./")
        conversation = request.query_params.get("conversation", "").strip() or None
        found = await self._runs.find(**_filters(request), conversation=conversation)
        return self._listing(request, "runs", found)

    async def conversations(self, request: Request) -> Response:
        found = await self._conversations.find(**_filters(request))
        return self._listing(request, "conversations", found)

    def _listing(self, request: Request, page: str, found: Sequence[object]) -> Response:
        rows, older = found[:_PAGE_SIZE], _older(request, found)
        return self._page(page, given=request.query_params, rows=rows, older=older)

    async def run(self, request: Request) -> Response:
        summary = await self._store.summary(checked_run_id(request.query_params.get("id", "")))
        if summary.receiver:
            return RedirectResponse(_link("run", id=summary.receiver))

        async def content() -> Mapping[str, Any]:
            outcome = await self._runs.get(summary.run_id)
            return {"run": outcome, "replay": replay_of(outcome), "summary": summary}

        # An inner run's progress changes nothing in its outer run's row.
        latest = await self._runs.find(conversation=summary.conversation_id, limit=_RUNS_IN_A_CHAT)
        return await self._live(request, "run", [summary, *latest], content, [summary.run_id])

    async def chat(self, request: Request) -> Response:
        if not (name := request.query_params.get("id")):
            return RedirectResponse(_link("chat", id=f"chat-{secrets.token_hex(4)}"))
        most = None if "all" in request.query_params else _RUNS_IN_A_CHAT
        latest = await self._runs.find(conversation=name, limit=_PAGE_SIZE)
        # Its inner runs can crowd out the run that is at work.
        while outer := {run.parent for run in latest if run.parent} - {x.run_id for x in latest}:
            latest += [await self._store.summary(run_id) for run_id in sorted(outer)]

        async def content() -> Mapping[str, Any]:
            try:
                line = (await self._conversations.get(name)).runs
            except UnknownConversation:
                if self._actions is None:
                    raise
                line = []
            shown = [await self._with_inner_runs(run) for run in line[-(most or len(line)) :]]
            return {
                "name": name,
                "runs": shown,
                "left_out": len(line) - len(shown),
                "owned": {run.run_id for run in latest if run.has_owner},
            }

        return await self._live(request, "chat", latest, content, [run.run_id for run in latest])

    async def machines(self, request: Request) -> Response:
        machines = self._machines()
        name = request.query_params.get("name") or next(iter(machines))
        if (machine := machines.get(name)) is None:
            raise UnknownRun(f"There is no machine {name!r} here.")
        counts = await self._counts()
        drawn, detailed = (
            Graph.of(machine.spec, detail=x).mark_counts(counts) for x in (False, True)
        )
        return self._page(
            "machines",
            names=list(machines),
            machine=machine,
            picture=picture_of("machine", drawn),
            edges=sorted(detailed.edges, key=lambda edge: -(edge.count or 0)),
        )

    def _machines(self) -> dict[str, Machine]:
        plans = (
            [each.plan for each in self._actions.agent._runtime.everyone()] if self._actions else []
        )
        own = [plan.machine for plan in plans]
        own += (task.machine for plan in plans if plan.policy for task in plan.policy.tasks)
        shipped = map(load_machine, [*PROTOCOLS, "call"])
        return {machine.spec.name: machine for machine in [*own, *shipped]}

    async def _counts(self) -> StepCounts:
        """Return the edges' counts, which are kept for ten times as long as counting took."""
        async with self._counting:
            if self._counted is None or (now := time.monotonic()) > self._counted[0]:
                began, counts = time.monotonic(), await self._store.count_steps()
                self._counted = (now := time.monotonic()) + 10 * (now - began), counts
            return self._counted[1]

    async def _with_inner_runs(self, outcome: Outcome[Any]) -> Outcome[Any]:
        run = run_of(outcome)
        run.inner = {}
        return Outcome(await self._store.surround(run))

    def _commands_for(self, outcome: Outcome[Any]) -> Commands:
        return Commands(run_of(outcome), "" if self._is_remembered(outcome) else None, None)

    async def _live(
        self,
        request: Request,
        name: str,
        summaries: Sequence[RunSummary],
        content: _Content,
        run_ids: Sequence[str] = (),
    ) -> Response:
        """Render the whole page or, for a browser that names its version, only what is new."""
        failures = self._actions.problems if self._actions else {}
        problems = [failures[x] for x in run_ids if x in failures]
        version = hashlib.sha256(repr([summaries, problems]).encode()).hexdigest()[:16]
        if (known := request.headers.get("x-version")) is None:
            return self._page(name, version=version, problems=problems, **await content())
        html = None
        if known != version:
            template = self._templates.get_template(f"{name}_page.html")
            context = template.new_context({"problems": problems, **await content()})
            html = "".join(template.blocks["live"](context))
        drafts = self._actions.drafts if self._actions else {}
        draft = next((drafts[x] for x in run_ids[::-1] if x in drafts), None)
        news = {
            "version": version,
            "html": html,
            "draft": draft and {key: isolated(text) for key, text in asdict(draft).items()},
            "isBusy": any(summary.has_owner for summary in summaries),
        }
        return JSONResponse(news, headers=self._headers)

    def _page(self, page: str, status: int = 200, **content: Any) -> Response:
        template = self._templates.get_template(f"{page}_page.html")
        return HTMLResponse(
            template.render(page=page, **self._assets, **content), status, self._headers
        )

    @property
    def _headers(self) -> dict[str, str]:
        return {
            "content-security-policy": "frame-ancestors 'none'",
            "referrer-policy": "same-origin",
            "cache-control": "no-store",
            "x-content-type-options": "nosniff",
            "cross-origin-resource-policy": "same-origin",
        }


def _link(page: str, **query: str | None) -> str:
    return f"./{page}?{urlencode({key: x for key, x in query.items() if x})}".removesuffix("?")


def _filters(request: Request) -> dict[str, Any]:
    given = {name: value.strip() for name, value in request.query_params.items()}
    label, equals, value = given.get("label", "").partition("=")
    if label and not equals:
        raise UsageError("A label is written as NAME=VALUE.")
    return {
        "state": given.get("state") or (),
        "agent": given.get("agent") or None,
        "labels": {label: value} if label else None,
        "before": given.get("before") or None,
        "limit": _PAGE_SIZE + 1,
    }


def _older(request: Request, found: Sequence[Any]) -> str | None:
    if len(found) <= _PAGE_SIZE:
        return None
    return f"?{urlencode({**request.query_params, 'before': found[_PAGE_SIZE - 1].cursor})}"
