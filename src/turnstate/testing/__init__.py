"""Test an agent without a model: script the replies, and break them wherever you like."""

from turnstate.testing.model import ReceivedRequest, ScriptedModel
from turnstate.testing.script import (
    Step,
    call,
    cut,
    end_with,
    http_error,
    item,
    pause,
    queued,
    raw,
    refuse,
    say,
    server_call,
    stall,
    stream_error,
    think,
    truncate,
)
from turnstate.testing.sweeping import PROTOCOLS, BrokenPromise, SweepReport, sweep

__all__ = [
    "PROTOCOLS",
    "BrokenPromise",
    "ReceivedRequest",
    "ScriptedModel",
    "Step",
    "SweepReport",
    "call",
    "cut",
    "end_with",
    "http_error",
    "item",
    "pause",
    "queued",
    "raw",
    "refuse",
    "say",
    "server_call",
    "stall",
    "stream_error",
    "sweep",
    "think",
    "truncate",
]
