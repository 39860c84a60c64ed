"""The console's pages. Those that can change are asked for again and again by the browser."""

import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from turnstate.choices import Commands
from turnstate.conversation.names import checked_run_id
from turnstate.conversations import Conversations
from turnstate.errors import UnknownConversation, UnknownRun
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.reporting.isolation import isolated
from turnstate.reporting.markdown import markdown
from turnstate.reporting.rendering import assets, environment
from turnstate.reporting.replay import replay_of
from turnstate.run.line import TAKEN_IN
from turnstate.runs import Runs
from turnstate.store.base import Store
from turnstate.store.summaries import RunSummary
from turnstate.ui.console.actions import Actions, Draft, agent_words
from turnstate.ui.console.filters import STATES, Filters, shown_state
from turnstate.ui.console.listings import PAGE_SIZE, Listing, Listings
from turnstate.ui.console.machines import Machines

_RUNS_IN_A_CHAT = 20
_Content = Callable[[], Awaitable[Mapping[str, Any]]]


class Pages:
    def __init__(
        self, store: Store, actions: Actions | None, is_remembered: Callable[[Outcome[Any]], bool]
    ) -> None:
        """Load the templates. `is_remembered` tells if the command line knows a run's agent."""
        self._store, self._actions, self._is_remembered = store, actions, is_remembered
        self._runs, self._conversations = Runs(store), Conversations(store)
        self._listings = Listings(store)
        self._machines = Machines(store, actions.agent if actions else None)
        self._templates = environment(__package__)
        self._assets = assets(self._templates, "report", "console", "decisions", "composer")
        self._assets["policy"] += "; connect-src 'self'; form-action 'self'; base-uri 'none'"
        self._templates.globals |= {
            "link": _link,
            "can_act": actions is not None,
            "own_agent": actions and actions.agent_name,
            "agent_words": agent_words,
            "states": STATES,
            "shown_state": shown_state,
            "commands_for": self._commands_for,
        }

    def problem(self, message: str, status: int, new_chat: str | None = None) -> Response:
        return self._page("problem", status, message=message, new_chat=new_chat)

    async def inbox(self, request: Request) -> Response:
        inbox = await self._listings.inbox(*_asked_for(request))

        async def content() -> Mapping[str, Any]:
            rows = []
            for summary in inbox.listing.rows:
                with suppress(UnknownRun):
                    rows.append((summary, await self._runs.get(summary.run_id)))
            return {"rows": rows, "inbox": inbox, **_around(request, inbox.listing)}

        return await self._live(request, "inbox", inbox.listing.rows, content, more=inbox)

    async def runs(self, request: Request) -> Response:
        listing = await self._listings.runs(*_asked_for(request))
        return self._page("runs", listing=listing, **_around(request, listing))

    async def conversations(self, request: Request) -> Response:
        listing = await self._listings.conversations(*_asked_for(request))
        return self._page("conversations", listing=listing, **_around(request, listing))

    async def run(self, request: Request) -> Response:
        summary = await self._store.summary(checked_run_id(request.query_params.get("id", "")))
        if summary.receiver:
            return RedirectResponse(_link("run", id=summary.receiver))

        async def content() -> Mapping[str, Any]:
            outcome = await self._runs.get(summary.run_id)
            return {"run": outcome, "replay": replay_of(outcome), "summary": summary}

        # An inner run's progress changes nothing in its outer run's row.
        latest = await self._runs.find(conversation=summary.conversation_id, limit=_RUNS_IN_A_CHAT)
        run_ids = await self._with_messages([summary], summary.conversation_id)
        return await self._live(request, "run", [summary, *latest], content, run_ids)

    async def chat(self, request: Request) -> Response:
        if not (name := request.query_params.get("id")):
            return RedirectResponse(_link("chat", id=f"chat-{secrets.token_hex(4)}", new="1"))
        most = None if "all" in request.query_params else _RUNS_IN_A_CHAT
        latest = await self._runs.find(conversation=name, limit=PAGE_SIZE)
        # Its inner runs can crowd out the run that is at work.
        while outer := {run.parent for run in latest if run.parent} - {x.run_id for x in latest}:
            latest += [await self._store.summary(run_id) for run_id in sorted(outer)]

        async def content() -> Mapping[str, Any]:
            try:
                conversation = await self._conversations.get(name)
                line, branches, labels = (
                    conversation.runs,
                    conversation.branches,
                    conversation.labels,
                )
            except UnknownConversation:
                if self._actions is None or "new" not in request.query_params:
                    raise
                line, branches, labels = [], [], dict(self._actions.options.get("labels", {}))
            shown = [await self._with_inner_runs(run) for run in line[-(most or len(line)) :]]
            unended = (run for run in shown if not run.path or run.path[-1].kind != "final")
            return {
                "name": name,
                "labels": labels,
                "begun_at": line and line[0].started_at,
                "runs": shown,
                "replaced": {run.run_id: _replaced_by(run, branches) for run in shown},
                "left_out": len(line) - len(shown),
                "front": next((run.run_id for run in unended), None),
                "owned": {run.run_id for run in latest if run.has_owner},
                "interrupted": {run.run_id for run in latest if run.is_interrupted},
            }

        run_ids = await self._with_messages(latest, name)
        try:
            return await self._live(request, "chat", latest, content, run_ids)
        except UnknownConversation as error:
            return self.problem(str(error), 404, new_chat=name)

    async def machines(self, request: Request) -> Response:
        name, group = (request.query_params.get(key) or None for key in ("name", "group"))
        view = await self._machines.view(name, group)
        return self._page("machines", names=list(self._machines.by_name), view=view)

    async def _with_messages(self, runs: Sequence[RunSummary], conversation: str) -> list[str]:
        """Return each run's id, after those of the messages that it has taken in.

        A typed yes carries the run on, so the draft and any error are kept under the yes's id.
        """
        messages = await self._runs.find(TAKEN_IN, conversation=conversation)
        ids = []
        for run in runs:
            ids += [message.run_id for message in messages if message.receiver == run.run_id]
            ids.append(run.run_id)
        return ids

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
        more: object = None,
    ) -> Response:
        """Render the whole page or, for a browser that names its version, only what is new.

        The version changes with the summaries, and with `more`.
        """
        failures = self._actions.problems if self._actions else {}
        problems = [failures[x] for x in run_ids if x in failures]
        version = hashlib.sha256(repr([summaries, problems, more]).encode()).hexdigest()[:16]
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
            "draft": draft and _as_html(draft),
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


def _replaced_by(outcome: Outcome[Any], branches: Sequence[Outcome[Any]]) -> list[Outcome[Any]]:
    """Return the runs that a run has replaced, each after those that it had replaced itself."""
    nonces = run_of(outcome).inherited.replaces
    replaced = (run for run in branches if run_of(run).start.nonce in nonces)
    return [each for run in replaced for each in [*_replaced_by(run, branches), run]]


def _link(page: str, **query: str | None) -> str:
    return f"./{page}?{urlencode({key: x for key, x in query.items() if x})}".removesuffix("?")


def _asked_for(request: Request) -> tuple[Filters, str | None]:
    return Filters.of(request.query_params), request.query_params.get("before") or None


def _around(request: Request, listing: Listing[Any]) -> dict[str, Any]:
    """Return what a listing's page needs beside its rows."""
    query = {**request.query_params, "before": listing.next_page}
    return {
        "given": request.query_params,
        "next_page": listing.next_page and f"?{urlencode(query)}",
        "status": 400 if listing.is_refused else 200,
    }


def _as_html(draft: Draft) -> dict[str, str]:
    return {
        "text": markdown(draft.text),
        "reasoning": isolated(draft.reasoning),
        "doing": isolated(draft.doing),
    }
