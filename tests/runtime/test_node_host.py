"""How often the scheduler reads its own machine."""

import os
from unittest.mock import Mock

from raytrain.runtime.cluster import node_host


def test_its_own_node_is_read_more_often_while_a_run_waits(monkeypatch):
    read = Mock(wraps=node_host.read_host)
    monkeypatch.setattr(node_host, "read_host", read)
    monkeypatch.setattr(node_host, "READING_SECONDS", 3600)
    monkeypatch.setattr(node_host, "WANTED_READING_SECONDS", 60)
    host = node_host.NodeHost("here", is_local=True)

    def readings_in_three_cycles(is_wanted):
        read.reset_mock()
        for _ in range(3):
            host.update({os.getpid(): 2**30}, 0, is_wanted=is_wanted)
        return read.call_count

    assert readings_in_three_cycles(is_wanted=False) == 1
    assert host.capacity_bytes > 0
    assert readings_in_three_cycles(is_wanted=True) == 0
    monkeypatch.setattr(node_host, "WANTED_READING_SECONDS", 0)
    assert readings_in_three_cycles(is_wanted=True) == 3
    assert readings_in_three_cycles(is_wanted=False) == 0
    monkeypatch.setattr(node_host, "READING_SECONDS", 0)
    assert readings_in_three_cycles(is_wanted=False) == 3
