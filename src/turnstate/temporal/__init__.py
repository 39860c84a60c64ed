"""Runs on Temporal, which brings the queues, the failover and the timers."""

from turnstate.errors import needs_extra

with needs_extra("temporalio", "Temporal"):
    from turnstate.temporal.client import TemporalAgent
    from turnstate.temporal.messages import Status
    from turnstate.temporal.worker import worker

__all__ = ["Status", "TemporalAgent", "worker"]
