"""A front desk with an inner agent, a handoff and a spare model. All schedules share them."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from devtools.simulation.actors import shop
from devtools.simulation.actors.model_server import model
from devtools.simulation.choices import Build
from devtools.simulation.truth import QUOTING_POLICIES
from devtools.simulation.world import LEASE_SECONDS
from turnstate import Agent, Consent, Limits, drop_results, receipt, summarise

_LIMITS = Limits(
    turns=6,
    retries=1,
    repairs=1,
    stall_seconds=3,
    backoff_seconds=0.1,
    grace_seconds=0.2,
    lease_seconds=LEASE_SECONDS,
)


@cache
def _plain_desk(
    protocol: str, spare_protocol: str, ships_once_in_store: bool, policy: str
) -> Agent[Any]:
    ship = shop.ship_once_in_store if ships_once_in_store else shop.ship
    book = shop.book_with_quote if policy in QUOTING_POLICIES else shop.book
    tools: list[Any] = [shop.look_up, shop.refund, ship, book, shop.note, shop.export]
    clerk = Agent(model(protocol, "clerk"), name="clerk", tools=tools, limits=_LIMITS)
    billing = Agent(model(spare_protocol, "billing"), name="billing", tools=tools)
    return Agent(
        model(protocol, "desk"),
        name="desk",
        tools=[*tools, shop.survey, shop.close, clerk.as_tool(), billing.as_handoff()],
        task=Path(__file__).with_name("policies") / f"{policy}.yaml",
        fallback=[model(spare_protocol, "spare")],
        consent=Consent(is_yes=shop.is_yes),
    )


@cache
def desk(build: Build, policy: str) -> Agent[Any]:
    limits = replace(
        _LIMITS,
        seconds=1.5 if build.is_hurried else None,
        context_tokens=300 if build.compacts else None,
    )
    plain = _plain_desk(build.protocol, build.spare_protocol, build.ships_once_in_store, policy)
    return plain.with_(
        limits=limits,
        hooks=[shop.Screen()] if build.has_hooks else [],
        done_when=[receipt(shop.refund)] if build.owes_refund else [],
        compact=[drop_results(keep=1), summarise()] if build.compacts else None,
        early_reads=build.is_hurried,
        instructions=shop.slow_instructions if build.has_slow_instructions else None,
    )
