"""`node join`, up to where Ray starts, and what a service says when Ray cannot."""

import os
import socket
import subprocess

import psutil
import pytest

from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.runtime.service import joining
from raytrain.utils.versions import node_versions
from raytrain_cli.commands.operations import nodes
from tests.support.service import eventually
from tests.support.systemd import user_manager
from tests.support.tools import needs


@pytest.fixture
def head():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_other_versions_half_a_code_and_a_silent_head_are_refused_and_nothing_is_kept(head):
    older = joining.Ticket(head, "secret", node_versions() | {"raytrain": "0.0.9"})
    with pytest.raises(BadInput, match=r"needs the head's versions: raytrain 0.0.9, not "):
        nodes.join(older.code)
    with pytest.raises(BadInput, match="not a whole code"):
        nodes.join(older.code[:60])
    with pytest.raises(RaytrainError, match=r"no Ray cluster answers at 127.0.0.1:9"):
        nodes.join(joining.Ticket("127.0.0.1:9", "secret", node_versions()).code)
    assert not joining.ticket_file(Home.default()).exists()


@needs("systemd-analyze")
def test_systemd_is_given_a_sound_unit_with_no_secret_and_leaving_undoes_it(head, tmp_path, monkeypatch):
    """No systemd runs here, so its commands are only noted."""
    monkeypatch.setenv("RAYTRAIN_HOME", str(tmp_path / '100% "my" home'))
    monkeypatch.setattr(nodes, "_unit_file", lambda: tmp_path / nodes.UNIT)
    monkeypatch.setattr(nodes, "_run", lambda *command: asked.append(command[-2]))
    asked, kept = [], joining.ticket_file(Home.default())
    nodes.join(joining.Ticket(head, "secret", node_versions()).code, cpus=3)
    checked = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / nodes.UNIT], capture_output=True, text=True
    )
    assert (checked.returncode, checked.stderr, asked[-2:]) == (0, "", ["enable", "restart"])
    assert joining.Ticket.from_code(kept.read_text()).cpus == 3 and kept.stat().st_mode & 0o077 == 0
    assert kept.read_text() not in (tmp_path / nodes.UNIT).read_text()
    nodes.leave()
    assert not kept.exists() and not (tmp_path / nodes.UNIT).exists()


def test_a_sent_command_outlives_a_restart_of_the_nodes_unit_but_not_its_leaving(tmp_path, monkeypatch):
    """A real systemd runs the unit. A shell stands in for the node, and `sleep` for a command's keeper."""
    pids = tmp_path / "pids"
    (tmp_path / "node.sh").write_text(f"setsid sleep 600 & echo $! >> {pids}; exec sleep 600")
    monkeypatch.setattr(nodes, "_foreground", lambda: ["/bin/sh", str(tmp_path / "node.sh")])

    def commands():
        return [int(pid) for pid in pids.read_text().split()] if pids.exists() else []

    def is_alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    with user_manager({nodes.UNIT: nodes.unit_text(Home.default())}, dict(os.environ)) as systemctl:
        systemctl("start", nodes.UNIT)
        eventually(commands)
        systemctl("restart", nodes.UNIT)
        eventually(lambda: len(commands()) == 2)
        assert all(map(is_alive, commands()))

        def run(*arguments):
            # The unit lies in no folder in which it could have been enabled.
            systemctl(*(("stop", nodes.UNIT) if arguments[0] == "disable" else arguments))

        monkeypatch.setattr(nodes, "_unit_file", lambda: systemctl.units / nodes.UNIT)
        monkeypatch.setattr(nodes, "_systemctl", run)
        nodes.leave()
        eventually(lambda: not any(map(is_alive, commands())))
        (systemctl.units / nodes.UNIT).write_text(nodes.unit_text(Home.default()))


def test_a_package_that_rays_agent_lacks_is_named(tmp_path):
    from raytrain.runtime.service.supervisor import failed_import_in

    assert failed_import_in(tmp_path) is None
    (tmp_path / "dashboard_agent.log").write_text(
        "Traceback:\n  x\nModuleNotFoundError: No module named 'six'\n"
    )
    assert failed_import_in(tmp_path) == "ModuleNotFoundError: No module named 'six'"
