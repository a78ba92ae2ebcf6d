"""What a client tells of itself when it submits: its command, its overrides and its git commit."""

import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.utils.formatting import storable

if TYPE_CHECKING:
    from raytrain.spec import SpecFile

GIT_SECONDS = 5


def origin_of(loaded: "SpecFile", *, varied: bool = False) -> dict[str, Any]:
    return origin_here(Path(loaded.origins.file), [] if varied else list(loaded.origins.overrides.values()))


def origin_here(file: Path, overrides: list[str]) -> dict[str, Any]:
    """Of another program than raytrain only the name, since its arguments may hold secrets."""
    program = Path(sys.argv[0] if sys.argv else "")
    is_ours = "raytrain" in (program.name, program.parent.name.removesuffix("_cli"))
    commit, is_dirty = git_state(file.parent if file.is_file() else Path())
    command = ["raytrain", *sys.argv[1:]] if is_ours else [program.name]
    return {
        "command": [storable(each[:4096]) for each in command[:200]],
        "overrides": [storable(each[:4096]) for each in overrides[:200]],
        "commit": commit,
        "is_dirty": is_dirty,
    }


def git_state(folder: Path) -> tuple[str | None, bool | None]:
    command = ["git", "-C", str(folder), "--no-optional-locks", "status", "--porcelain=2", "--branch", "-uno"]
    try:
        lines = subprocess.run(
            command, capture_output=True, timeout=GIT_SECONDS, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None, None
    commit = lines[0].decode().removeprefix("# branch.oid ")
    return (commit, any(not line.startswith(b"#") for line in lines)) if commit.isalnum() else (None, None)
