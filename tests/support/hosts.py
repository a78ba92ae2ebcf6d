"""Hosts on this machine, each with its own name, address, processes and disk. They reach only each other."""

import os
import shutil
import subprocess

import psutil
import pytest

from tests.support.service import eventually

HEAD_ADDRESS = "10.99.0.1"


def _can_unshare():
    command = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "ip",
        "link",
        "add",
        "br0",
        "type",
        "bridge",
    ]
    return (
        all(map(shutil.which, ("unshare", "ip")))
        and not subprocess.run(command, capture_output=True).returncode
    )


needs_hosts = pytest.mark.skipif(not _can_unshare(), reason="needs root and iproute2")


class Hosts:
    """The head has the switch. Each other host sees only its own folder of `folder`, and its own /dev/shm."""

    def __init__(self, folder, others):
        self._folder, self._holders, self._pids = folder, [], {}
        names = ["head", *others]
        for name in names:
            self._boot(name, [each for each in names if each != name and name != "head"])
        self._ip("head", "link add eth0 type bridge")
        for number, name in enumerate(names, start=1):
            if name != "head":
                self._ip("head", f"link add to-{name} type veth peer name eth0 netns {self._pids[name]}")
                self._ip("head", f"link set to-{name} master eth0 up")
            self._ip(name, f"addr add 10.99.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.kill()
            holder.wait()

    def _boot(self, name, hidden):
        for each in (name, *hidden):
            (self._folder / each).mkdir(exist_ok=True)
        (names := self._folder / name / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        steps = [f"hostname {name}", f"mount --bind {names} /etc/hosts"]
        steps += [
            f"mount -t tmpfs tmpfs {place}"
            for place in ("/dev/shm", *(self._folder / each for each in hidden))
        ]
        steps += [
            f"touch {self._folder / name / 'up'}",
            "while :; do sleep 3600 & wait; done",
        ]  # it reaps orphans
        spaces = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        command = ["setpriv", "--pdeathsig", "KILL", "unshare", *spaces, "bash", "-ec", "; ".join(steps)]
        self._holders.append(holder := subprocess.Popen(command))
        eventually((self._folder / name / "up").exists, 10, 0.02)
        self._pids[name] = psutil.Process(holder.pid).children()[0].pid

    def _ip(self, name, *commands):
        for command in commands:
            subprocess.run(
                ["nsenter", "-t", str(self._pids[name]), "--net", "ip", *command.split()], check=True
            )

    def prefix(self, name):
        """Before a command, to run it there."""
        return [
            "nsenter",
            "-t",
            str(self._pids[name]),
            "--net",
            "--uts",
            "--ipc",
            "--pid",
            "--mount",
            f"--wdns={self._folder / name}",
        ]

    def processes(self, name):
        own = os.readlink(f"/proc/{self._pids[name]}/ns/uts")  # noqa: PTH115
        found = []
        for process in psutil.process_iter():
            try:
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/uts") == own)  # noqa: PTH115
            except OSError:
                continue
        return found

    def set_link(self, name, state):
        self._ip("head", f"link set to-{name} {state}")
