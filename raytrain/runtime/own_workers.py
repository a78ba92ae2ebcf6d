"""How a run's own code gets to its worker, and how its errors come back."""

import shutil
import traceback
from pathlib import Path
from typing import Any

from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

from raytrain.artifacts.code import CODE_FILE
from raytrain.home import Home
from raytrain.scratch import scratch_folder


def runtime_env_of(home: Home, code: str) -> dict[str, Any]:
    """Ray takes a local folder only from a job, so for an actor it is put into Ray's store first."""
    with scratch_folder() as scratch:
        shutil.unpack_archive(home.code / code / CODE_FILE, folder := Path(scratch, "code"))
        wanted = {"working_dir": str(folder)}
        return dict(upload_working_dir_if_needed(wanted, include_gitignore=False, scratch_dir=str(scratch)))


def place_in_own_code(error: BaseException) -> str | None:
    """The innermost line of it that the error passed. In its worker, the working folder is the code's."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    root = Path.cwd().resolve()
    own = [(Path(name).resolve(), line) for name, line in frames if name.startswith("/")]
    return next(
        (f"{path.relative_to(root)}:{line}" for path, line in own[::-1] if path.is_relative_to(root)), None
    )
