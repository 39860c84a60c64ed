"""A long run does not keep its tools' own objects alive."""

import gc
import weakref

from turnstate.testing import call, say


async def test_what_a_tool_returned_is_let_go_once_it_is_recorded(chat):
    class Page(dict):
        pass

    def fetch() -> dict:
        pages.append(weakref.ref(page := Page(title="Terms")))
        return page

    def count_kept() -> int:
        gc.collect()
        return sum(page() is not None for page in pages)

    pages = []
    chat.play([call(fetch), call(count_kept), say("Done.")])
    outcome = await chat.agent(tools=[fetch, count_kept]).run("Go")
    assert [made.result for made in outcome.calls] == [{"title": "Terms"}, 0]
