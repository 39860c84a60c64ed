"""Where the events of one session arrive."""

import asyncio

from turnstate.journal.records import StopTrigger
from turnstate.run.events import Event, Stop
from turnstate.support.mailbox import Mailbox


class EventQueue(Mailbox[Event | BaseException]):
    """A stop waits its turn like any event, but shows at once, so that nothing new starts."""

    def __init__(self) -> None:
        super().__init__()
        self.stopped: asyncio.Future[StopTrigger] = asyncio.get_running_loop().create_future()

    def stop(self, trigger: StopTrigger) -> None:
        self.put(Stop(trigger))
        if not self.stopped.done():
            self.stopped.set_result(trigger)
