"""`make demo`: the order agent, with a real model."""

import asyncio
import os
import sys

from devtools.local_model import MODEL, DownloadError, local_ollama
from examples import orders


def main() -> bool:
    if model := os.environ.get("TURNSTATE_MODEL"):
        return asyncio.run(orders.main(model))
    with local_ollama() as server:
        return asyncio.run(orders.main(f"ollama:{MODEL}", server.url))


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except DownloadError as error:
        sys.exit(f"{error}\nTo use a model that you have, set TURNSTATE_MODEL=ollama:NAME.")
