"""Serve a runner's chat endpoints with uvicorn: RUNNER MODEL_URL STORE DESCRIPTOR."""

import importlib
import socket
import sys
import time

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from benchmarks import workloads


async def _cpu_seconds(_: Request) -> Response:
    return JSONResponse(time.process_time())


def main(name: str, url: str, store: str, descriptor: str) -> None:
    runner = importlib.import_module(f"benchmarks.runners.{name}")
    app: Starlette = runner.make_app(url, workloads.lookup, store)
    app.routes.append(Route("/cpu", _cpu_seconds))
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=600, backlog=4096)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
