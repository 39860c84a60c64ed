"""Results that arrive after their run has been let go."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, StoreError
from turnstate.journal.call_events import Returned
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.state import Run
from turnstate.store.base import Lease
from turnstate.support.logs import warn

Recorder = Callable[[str, Callable[[Run], e.Event | None]], Awaitable[None]]


async def record_late(runtime: Runtime, earlier: Lease, call: Call, record: Recorder) -> None:
    """Wait for a thread that outlasted its run's owner, and write down what it returns."""
    run_id, held_briefly = earlier.run_id, presence_in(runtime.store).recording_late
    has_warned = False
    try:
        while await runtime.tools.late_result(call, run_id):
            held_briefly.add(run_id)
            try:
                await record(run_id, partial(_late_news, runtime, call))
                return
            except RunBusy:
                pass
            except StoreError as error:
                if not has_warned:
                    warn("late_result_delayed", error, run_id=run_id, call_id=call.id)
                has_warned = True
            except Exception as error:
                warn("late_result_lost", error, run_id=run_id, call_id=call.id)
                return
            finally:
                held_briefly.discard(run_id)
            await asyncio.sleep(earlier.seconds / 10)
    finally:
        await runtime.store.end_work(earlier)


def _late_news(runtime: Runtime, call: Call, run: Run) -> e.Event | None:
    news = runtime.tools.late_news(run).get(call.id)
    if not (news and run.is_busy):
        return news
    # Carrying on is left for `resume`, which has the run's `deps`.
    return e.LateResult(news) if isinstance(news, Returned) else None
