"""Where the events of one session arrive."""

import asyncio

from turnstate.journal.records import StopTrigger
from turnstate.run.events import Event, Stop


class EventQueue(asyncio.Queue[Event | BaseException]):
    """A stop waits its turn like any event, but shows at once, so that nothing new starts."""

    def __init__(self) -> None:
        super().__init__()
        self.stopped: asyncio.Future[StopTrigger] = asyncio.get_running_loop().create_future()

    def clear(self) -> None:
        """Drop what the effects of a lost run have reported. A stop still shows in `stopped`."""
        while not self.empty():
            self.get_nowait()

    def stop(self, trigger: StopTrigger) -> None:
        self.put_nowait(Stop(trigger))
        if not self.stopped.done():
            self.stopped.set_result(trigger)
