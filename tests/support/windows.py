"""A model with a small context window, and a library that is larger than it."""

import json

from turnstate import tool
from turnstate.testing import call, http_error, say

OVERFLOW = http_error(400, "prompt is too long: 9001 tokens > 9000 maximum")
WINDOW = 12_000


def size_of(request):
    return len(json.dumps(request.history))


def within(window, script):
    return lambda request: OVERFLOW if size_of(request) > window else script(request)


@tool(effect="read")
def read(page: int, size: int = 3000) -> str:
    return f"page {page} ".ljust(size, "x")


def reading(pages, window=WINDOW, **arguments):
    """It reads each page once, and then answers."""
    steps = iter([*(call(read, page=page, **arguments) for page in range(pages)), say("Read.")])
    return within(window, lambda _: next(steps, say("More.")))
