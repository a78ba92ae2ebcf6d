"""Asking git about a folder."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from raytrain.errors import RaytrainError

# Inside a git hook, these name another repository.
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitFailed(RaytrainError):
    pass


def git(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    timeout: float | None = None,
    exit_codes: Sequence[int] = (0,),
) -> bytes:
    """Returns what it prints. It takes no lock, so it never gets in the way of the user's own git."""
    if not shutil.which("git"):
        raise GitFailed("install git")
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, input=stdin, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise GitFailed(f"git took over {timeout:g} s") from None
    if done.returncode not in exit_codes:
        raise GitFailed(done.stderr.decode(errors="replace").strip())
    return done.stdout


def names_in(output: bytes) -> list[str]:
    """Splits what git prints with `-z`."""
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def is_repository(folder: Path) -> bool:
    """A submodule and a worktree have a file in place of the folder."""
    return (folder / ".git").is_file() or (folder / ".git" / "HEAD").exists()
