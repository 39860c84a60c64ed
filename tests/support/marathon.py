"""A teller whose run takes every detour: fallback, compaction, hooks, handoff, outside result."""

from dataclasses import dataclass
from types import SimpleNamespace

from tests.support.teller import Teller
from tests.support.windows import OVERFLOW, read, size_of
from turnstate import Agent, Context, Deferred, Model, drop_results, summarise, tool
from turnstate.testing import call, http_error, say

CARD = "4111111111111111"


def script(request):
    """It goes by the latest result alone, since the rest may have been summarised."""
    if request.body["model"] == "down":
        return http_error(402)
    if request.body["model"] == "writer":
        return say("A page was read.")
    if size_of(request) > 5000:
        return OVERFLOW
    if request.history[-1]["content"] == "Hurry.":
        return call("pay", cents=4)
    latest = request.results[-1] if request.results else ""
    steps = {
        "page 0": call(read, page=1),
        "page 1": call("transfer_to_billing"),
        "you are the agent": call("check"),
        "paid": say(f"Paid with {CARD}."),
    }
    return next((step for word, step in steps.items() if word in latest), call(read, page=0))


def _mask(text):
    return text.replace(CARD, "[card]")


@dataclass
class Marathon(Teller):
    def agent(self):
        @tool(effect="read")
        def check(ctx: Context[None]):
            raise Deferred

        hooks = SimpleNamespace(
            on_prompt=_mask,
            before_call=lambda call: {"cents": 5} if call.name == "pay" else None,
            after_call=lambda call, result: _mask(result),
            on_answer=_mask,
        )
        teller, window = super().agent(), {"options": {"num_ctx": 4096}}
        down, spare, writer = (
            Model(f"ollama:{name}", base_url=self.base_url, params=window)
            for name in ("down", "spare", "writer")
        )
        pay = teller._settings["tools"][1]
        billing = Agent(spare, name="billing", tools=[check, pay])
        return teller.with_(
            model=down,
            fallback=[spare],
            tools=[read, billing.as_handoff()],
            compact=[summarise(writer), drop_results()],
            hooks=[hooks],
        )

    def work(self, agent, run_id):
        outcome = agent.run_sync(f"Pay with {CARD}.", run_id=run_id)
        if outcome.state != "awaiting_result":
            return outcome
        agent.send_sync(run_id, "Hurry.", message_id="m")
        return agent.resume_sync(run_id, results={outcome.waiting[0].id: f"{CARD} is good"})
