"""How a run's own code gets to its worker, and how its errors come back."""

import shutil
import traceback
from pathlib import Path
from typing import Any

from raytrain.artifacts.code import CODE_FILE
from raytrain.home import Home
from raytrain.runtime.ray_compat import upload_working_dir
from raytrain.utils.scratch import scratch_folder


def runtime_env_of(home: Home, code: str) -> dict[str, Any]:
    with scratch_folder() as scratch:
        shutil.unpack_archive(home.code / code / CODE_FILE, folder := Path(scratch, "code"))
        return upload_working_dir(folder, scratch)


def place_in_custom_code(error: BaseException) -> str | None:
    """The innermost line of it that the error passed. In its worker, the working folder is the code's."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    root = Path.cwd().resolve()
    own = [(Path(name).resolve(), line) for name, line in frames if name.startswith("/")]
    return next(
        (f"{path.relative_to(root)}:{line}" for path, line in own[::-1] if path.is_relative_to(root)), None
    )
