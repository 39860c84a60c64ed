import pytest

from devtools.local_model import local_llama_server
from examples.orders import QUESTION, order_agent
from tests.support.prompts import LONG_TEXT
from turnstate import Limits

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def server(real_ollama):
    with local_llama_server() as url:
        yield {"model": "chat:smollm2", "base_url": url, "params": {"temperature": 0}}


async def test_a_tool_loop(server):
    outcome = await order_agent(**server).run(QUESTION)
    assert outcome.ok, outcome.explanation
    assert outcome.receipts[0].arguments == {"order_id": "A-1042"}
    assert all(turn.transport == "complete" and turn.usage for turn in outcome.turns)


async def test_a_cap_inside_a_call(server):
    outcome = await order_agent(**server, limits=Limits(output_tokens=18)).run(QUESTION)
    assert (outcome.state, outcome.calls) == ("incomplete", [])


async def test_an_overflow(server):
    outcome = await order_agent(**server).run(LONG_TEXT * 3)
    assert (outcome.state, len(outcome.turns)) == ("incomplete", 1)
    assert "context window" in outcome.explanation
