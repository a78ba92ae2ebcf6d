"""A real Slurm on this machine, with its own key, files and ports."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
from contextlib import ExitStack

from tests.support.service import eventually

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,bf_interval=2
PartitionName=all Nodes=ALL Default=YES
"""
_SIOCSIFADDR = 0x8916
NODE = "NodeName=n{n} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=2 RealMemory=8000\n"


def _add_an_address():
    """Slurm resolves nothing on a host whose only address is 127.0.0.1. This one is loopback too."""
    request = struct.pack("16sHH4s16x", b"lo:1", socket.AF_INET, 0, socket.inet_aton("127.0.0.2"))
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFADDR, request)


class Slurm(ExitStack):
    def __init__(self, folder, nodes):
        super().__init__()
        self.folder, self._nodes = folder, nodes
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def __enter__(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "it needs a network with loopback alone"
        assert shutil.which("slurmctld"), "it needs Debian's slurm-wlm"
        _add_an_address()
        nodes = "".join(NODE.format(n=n, host=host, port=6820 + n) for n in range(self._nodes))
        (folder / "slurm.conf").write_text(nodes + CONFIG.format(folder=folder, host=host))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        names = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        self._start("munged", "-F", "-f", *(f"--{flag}={folder}/munge.{end}" for flag, end in names.items()))
        eventually((folder / "munge.socket").exists, 20)
        self._start("slurmctld", "-D")
        for n in range(self._nodes):
            (folder / f"spool-n{n}").mkdir()
            self._start("slurmd", "-D", "-N", f"n{n}")
        eventually(lambda: self.run("sinfo", "-hN", "-o", "%T").split() == ["idle"] * self._nodes, 60, 1)
        return self

    def _start(self, *command):
        log = self.enter_context((self.folder / "daemons.log").open("a"))
        process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.terminate)

    def run(self, *command, **options):
        return subprocess.run(command, env=self.env, capture_output=True, text=True, **options).stdout

    def job(self, job_id):
        return dict(
            each.partition("=")[::2] for each in self.run("scontrol", "-o", "show", "job", job_id).split()
        )
