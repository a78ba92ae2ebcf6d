"""Ports for the servers that tests start."""

import os
import socket

# Above Ray's workers' ports, and below those that the kernel gives to connections and to `bind(0)`:
# a server that a test stops must find its port free when it starts again.
_FIRST, _END = 20_000, 32_768


def _own_ports():
    """Test workers that run side by side share none."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return iter(range(_FIRST + worker, _END, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


_ports = _own_ports()


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError(f"no free port is left from {_FIRST} to {_END}")
