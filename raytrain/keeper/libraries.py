"""Finds the libraries of the Python that a command runs, which need not be raytrain's own."""

import os
import re
import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from raytrain.keeper.process_tree import descendants
from raytrain.keeper.subreaper import Program
from raytrain.types.commands import MAX_LIBRARIES
from raytrain.utils.backoff import pauses

PROBE_SECONDS = 10
SEARCH_SECONDS = 120  # A launcher has started its Python by then.
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_INSTALLED = re.compile(r"([\w.]{1,100})-(\d[\w.+!]{0,99}?)(-py[\d.]+)?\.(dist|egg)-info", re.ASCII)
# It imports nothing that a file in the current folder could stand in for.
_PROBE = "import sys; print(sys.version.split()[0]); print('\\n'.join(sys.path))"


def libraries_of(program: Program, subreaper_pid: int, has_ended: threading.Event) -> dict[str, str]:
    """Each one's version, and Python's own. It is empty for a command that starts no Python."""
    python = _named_python(program) or _started_python(subreaper_pid, has_ended)
    if not python:
        return {}
    try:
        printed = subprocess.run(
            [python.command[0], "-c", _PROBE],
            cwd=python.folder,
            env=python.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
            check=True,
        ).stdout
        version, *search_path = printed.decode(errors="replace").splitlines()
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    versions = {"python": version[:100]}
    for entry in filter(None, search_path):
        with suppress(OSError):  # The path also lists archives, and folders that do not exist.
            for path in sorted(Path(python.folder, entry).iterdir()):
                match = _INSTALLED.fullmatch(path.name)
                if match and len(versions) < MAX_LIBRARIES:
                    versions.setdefault(re.sub("[_.]+", "-", match[1].lower()), match[2])
    return versions


def _named_python(program: Program) -> Program | None:
    """A short script may be over before its process is seen, so the command line comes first."""
    return program if _PYTHON.fullmatch(Path(program.command[0]).name) else None


def _started_python(subreaper_pid: int, has_ended: threading.Event) -> Program | None:
    """The first Python among the command's processes, as under `torchrun`, `uv run` or a shell script."""
    waited = 0.0
    for pause in pauses(0.02):
        for process in descendants(subreaper_pid):
            with suppress(psutil.Error, IndexError):
                name = process.cmdline()[0]
                if _PYTHON.fullmatch(Path(name).name):
                    environment = process.environ()
                    path = name if os.sep in name else shutil.which(name, path=environment.get("PATH"))
                    return Program([path or process.exe()], process.cwd(), environment, output_fd=None)
        waited += pause
        if has_ended.wait(pause) or waited > SEARCH_SECONDS:
            break
    return None
