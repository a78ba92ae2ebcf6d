"""Runs the API on a socket. As a program, it is the service's API process."""

import asyncio
import socket
import sys
import threading
from pathlib import Path

import uvicorn
from fastapi.concurrency import run_in_threadpool

from raytrain.control.upkeep.health import API, Heartbeat
from raytrain.home import Home
from raytrain.server.app import create_app


def serve_in_background(home: Home, listener: socket.socket, heartbeat: Heartbeat | None = None) -> None:
    """The thread ends with the process. Every change is a transaction, so that is always safe."""
    server = uvicorn.Server(uvicorn.Config(create_app(home), log_level="warning", lifespan="off", ws="none"))

    async def serve() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while heartbeat and not serving.done():
            await run_in_threadpool(heartbeat.beat)  # as a request would: every thread may be hung
            await asyncio.sleep(1)
        await serving

    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()


if __name__ == "__main__":
    own_home = Home(Path(sys.argv[1]))
    serve_in_background(own_home, socket.socket(fileno=int(sys.argv[2])), Heartbeat(own_home, API))
    sys.stdin.read()  # the pipe closes when the supervisor ends, however it ends
