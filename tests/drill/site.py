"""What the drill runs on: Ray nodes, a service whose home is on a small disk, and an S3 archive."""

import shutil
import subprocess
from contextlib import ExitStack, suppress

import psutil

from raytrain import Client
from raytrain.runtime.service.processes import kill_marked
from raytrain.store import Store
from tests.support.cgroups import MemoryCap
from tests.support.ray_cluster import RayCluster
from tests.support.s3_server import S3Server
from tests.support.service import Service, eventually

USERS = ("a", "b", "c")
NODES = ("first", "second")  # besides the head, whose logical GPUs are for commands, leases and resized runs
NODE_BYTES = 3e9


class Site(ExitStack):
    def __init__(self, folder, disk_bytes):
        super().__init__()
        self.folder, self.disk, self.temporary = folder, folder / "disk", folder / "tmp"
        self._disk_bytes = disk_bytes
        self.marks, self.nodes, self.caps = [], {}, {}

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def _build(self):
        self.disk.mkdir(), self.temporary.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", f"size={self._disk_bytes}", "tmpfs", self.disk]
        if not subprocess.run(mount, capture_output=True).returncode:
            self.callback(subprocess.run, ["umount", "--lazy", self.disk])
        with suppress(OSError):  # it needs a cgroup of its own
            for name in NODES:
                cap = self.caps[name] = MemoryCap()
                self.callback(cap.remove)
                cap.set(NODE_BYTES)
        self.s3 = self.enter_context(S3Server(self.folder / "s3", "drill"))
        env = self.s3.env | {"TMPDIR": str(self.temporary)}
        self.cluster = self.enter_context(RayCluster(env))
        self.start_head()
        self.service = Service(self.folder, self.disk / "home", self.cluster.driver_env | env)
        self.callback(self._keep_the_home)
        self.callback(lambda: [kill_marked(mark) for mark in self.marks])
        self.up()
        for name in NODES:
            self.start_node(name)
        self.admin.change_settings(min_run_seconds=0)
        self.members = {name: self._member(name) for name in USERS}
        eventually(lambda: {worker.node for worker in self.admin.status().workers} > set(self.nodes.values()))

    def _member(self, name):
        token = self.admin.add_user(name).tokens[0].value
        self.admin.set_user(name, max_priority="high", may_run_code=True)
        return Client(self.admin.url, token)

    def up(self):
        self.service.up("--ray-address", self.cluster.address, "--archive", "s3://drill/raytrain")
        self.admin = self.service.client
        self.marks.append(self.service.home.last_service().mark)

    def _keep_the_home(self):
        """For finding out what went wrong."""
        if not (copy := self.folder / "home").exists():
            shutil.copytree(self.service.home.root, copy)

    def lose_the_home(self):
        self._keep_the_home()
        shutil.rmtree(self.service.home.root)

    def is_pending(self, run_id):
        """The archive lacks its newest state."""
        return Store(self.service.home.store_file).archiving.is_pending(run_id)

    def damage_in_the_archive(self, path):
        """One byte of the copy of that file of the home."""
        key = f"drill/raytrain/{self.service.home.name_of(path)}"
        with self.s3.files.open_input_stream(key) as file:
            content = bytearray(file.read())
        content[len(content) // 2] ^= 1
        with self.s3.files.open_output_stream(key) as file:
            file.write(content)

    def node_cache(self, name):
        return self.folder / name

    def start_head(self):
        self.cluster.start_head(0, "--num-gpus=2", env={"RAYTRAIN_NODE_CACHE": str(self.node_cache("head"))})

    def start_node(self, name):
        """A node that comes back has a new id and its old disk."""
        self.nodes[name] = self.cluster.add_node(
            1, self.node_cache(name), self.caps[name].prefix if self.caps else ()
        )

    def processes_on(self, name):
        return _processes_with("RAYTRAIN_NODE_CACHE", self.node_cache(name))

    def users_processes(self):
        return _processes_with("TMPDIR", self.temporary)


def _processes_with(variable, path):
    """The path is in the drill's own folder, so they are its own."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == str(path):
                found.append(process)
    return found
