"""Where in a user's code an error arose."""

import traceback
from pathlib import Path


def place_under(folder: Path, error: BaseException) -> str | None:
    """The innermost line of a file in that folder that the error passed, as FILE:LINE."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno))
    root = folder.resolve()
    for filename, line in reversed(frames):
        path = Path(filename).resolve()
        if filename.startswith("/") and path.is_relative_to(root):
            return f"{path.relative_to(root)}:{line}"
    return None
