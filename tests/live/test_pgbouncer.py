"""PostgreSQL behind PgBouncer in transaction mode, where one session serves every client."""

import asyncio

import psycopg
import pytest

from tests.support.shop import PAY
from turnstate import tool
from turnstate.testing import say

pytestmark = pytest.mark.live

SESSION = """
    SELECT current_setting('idle_in_transaction_session_timeout'),
           current_setting('default_transaction_isolation'),
           current_setting('synchronous_commit'),
           (SELECT count(*) FROM pg_prepared_statements)
"""


async def test_runs_work_and_leave_the_session_as_it_was(postgres_server, chat, shop):
    chat.play(lambda request: say("Paid.") if request.results else PAY)
    with (
        postgres_server.behind_pgbouncer(postgres_server.new_database()) as url,
        psycopg.connect(url, autocommit=True, prepare_threshold=None) as other,
    ):
        other.execute("SET default_transaction_isolation = serializable")
        other.execute("SET synchronous_commit = off")
        agent = chat.agent(tools=[tool(approval=True, once="cents")(shop.pay)], store=url)

        async def pay():
            waiting = await agent.run("Pay.")
            return await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])

        outcomes = await asyncio.gather(*(pay() for _ in range(30)))
        assert (all(outcomes), len(shop.paid)) == (True, 30)
        assert other.execute(SESSION).fetchone() == ("0", "serializable", "off", 0)
