"""An MCP server that does as a JSON file says, which it reads anew for each request.

`python mcp_scripted.py FILE [WORD ...]`. A call's answer is the file's `reply`, or else the words,
the environment and the folder with which the server was started.
"""

import json
import os
import sys
import time
from pathlib import Path


class Scripted:
    """The test's side."""

    def __init__(self, folder):
        self.file = folder / "script.json"
        self.entry = {"command": sys.executable, "args": [__file__, str(self.file)]}
        self.set("look")

    def set(self, *tools, **script):
        listed = [
            {"name": x, "inputSchema": {"type": "object"}} if isinstance(x, str) else x
            for x in tools
        ]
        self.file.write_text(json.dumps({"tools": listed} | script))


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method, params, script):
    if method == "initialize":
        return {
            "result": {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "scripted", "version": "1"},
            }
        }
    if method == "tools/list":
        time.sleep(script.get("seconds_to_list", 0))
        return script.get("list_reply") or {"result": {"tools": script["tools"]}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "unknown"}}
    if script.get("notifies"):
        send(method="notifications/tools/list_changed")
    start = {
        "args": sys.argv[2:],
        "env": dict(os.environ),
        "cwd": str(Path.cwd()),
        "pid": os.getpid(),
    }
    return script.get("reply") or {"result": {"content": [], "structuredContent": start}}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            script = json.loads(Path(sys.argv[1]).read_text())
            send(id=message["id"], **answer(message["method"], message.get("params"), script))
