"""A real systemd, as a user's manager. It sees only a cgroup, a /run and units of its own."""

import secrets
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.service import eventually

SYSTEMD = "/usr/lib/systemd/systemd"
_BOOT = (
    "mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/system; "
    f"mount -t tmpfs tmpfs /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec {SYSTEMD} --user"
)


def _new_cgroup():
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    try:
        (cgroup := Path(mounts[0], own, f"raytrain-test-{secrets.token_hex(4)}")).mkdir()
    except (IndexError, OSError) as error:
        pytest.skip(f"systemd needs a cgroup of its own: {error}")
    return cgroup


def _remove(cgroup):
    """With the processes in it, all of which this manager started."""
    for folder in sorted((path.parent for path in cgroup.rglob("cgroup.procs")), reverse=True):
        for pid in (folder / "cgroup.procs").read_text().split():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).kill()
        with suppress(OSError):
            folder.rmdir()
    return not cgroup.exists()


@contextmanager
def user_manager(units, env):
    """Gives `systemctl`. The units inherit `env`."""
    if not Path(SYSTEMD).exists():
        pytest.skip("needs systemd")
    cgroup = _new_cgroup()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        for each in ("units", "generators"):
            (folder / each).mkdir()
        for unit, text in ({"default.target": "[Unit]", "basic.target": "[Unit]"} | units).items():
            (folder / "units" / unit).write_text(text)
        env = env | {
            "XDG_RUNTIME_DIR": name,
            "SYSTEMD_UNIT_PATH": f"{name}/units",
            "SYSTEMD_GENERATOR_PATH": f"{name}/generators",
            "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": f"{name}/generators",
        }
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]
        manager = subprocess.Popen([*enter, "unshare", "--mount", "--cgroup", "sh", "-ec", _BOOT], env=env)

        def systemctl(*arguments):
            inside = ["nsenter", "--target", str(manager.pid), "--mount"]
            subprocess.run([*inside, "systemctl", "--user", *arguments], env=env, check=True)

        systemctl.units = folder / "units"
        try:
            eventually((folder / "systemd/private").exists, 30)
            yield systemctl
            systemctl("stop", *units)
        finally:
            manager.kill()
            manager.wait()
            eventually(lambda: _remove(cgroup), 30)
