"""Runs the API on a socket. As a program, it is the service's API process."""

import socket
import sys
import threading
from pathlib import Path

import uvicorn

from raytrain.home import Home
from raytrain.server.app import create_app


def serve_in_background(home: Home, listener: socket.socket) -> None:
    """The thread ends with the process. Every change is a transaction, so that is always safe."""
    config = uvicorn.Config(create_app(home), log_level="warning", lifespan="off", ws="none")
    threading.Thread(target=uvicorn.Server(config).run, args=[[listener]], daemon=True).start()


if __name__ == "__main__":
    serve_in_background(Home(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
    sys.stdin.read()  # the pipe closes when the supervisor ends, however it ends
