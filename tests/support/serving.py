"""A home's API on a port of loopback, with no cluster behind it."""

import socket

from raytrain.server.serving import serve_in_background


def served(home):
    """Its URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    serve_in_background(home, listener)
    return f"http://127.0.0.1:{listener.getsockname()[1]}"
