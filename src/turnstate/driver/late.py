"""Results that arrive after their run has been let go."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, StoreError, UnknownRun
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.state import Run
from turnstate.store.base import Lease

Recorder = Callable[[str, Callable[[Run], e.Event | None]], Awaitable[None]]


async def record_late(runtime: Runtime, earlier: Lease, call: Call, record: Recorder) -> None:
    """Wait for a thread that outlasted its run's owner, and write down what it returns."""
    run_id = earlier.run_id
    try:
        while await runtime.tools.late_result(call):
            runtime.recording_late.add(run_id)
            try:
                await record(run_id, partial(_late_news, runtime, call))
                return
            except (RunBusy, StoreError):
                pass
            except UnknownRun:
                return
            finally:
                runtime.recording_late.discard(run_id)
            await asyncio.sleep(earlier.seconds / 10)
    finally:
        await runtime.store.end_work(earlier)


def _late_news(runtime: Runtime, call: Call, run: Run) -> e.Event | None:
    """A run that was interrupted meanwhile is left for `resume`, which has its `deps`."""
    return None if run.is_busy else runtime.tools.late_news(run).get(call.id)
