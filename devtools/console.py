"""`make console`: the console, with the order agent on a real model."""

import os
import sys
from pathlib import Path

from devtools.local_model import MODEL, DownloadError, local_ollama
from examples.orders import REFUND_REQUEST
from turnstate.cli import app

_TOOLS = Path(__file__).parents[1] / "examples" / "orders.py"


def main() -> None:
    command = ["console", "--open", "--tools", str(_TOOLS)]
    print(f'Open "New chat", write "{REFUND_REQUEST}", and answer "yes".', file=sys.stderr)
    if os.environ.get("TURNSTATE_MODEL"):
        app(command)
    with local_ollama() as server:
        app([*command, "--model", f"ollama:{MODEL}", "--base-url", server.url])


if __name__ == "__main__":
    try:
        main()
    except DownloadError as error:
        sys.exit(f"{error}\nTo use a model that you have, set TURNSTATE_MODEL=ollama:NAME.")
