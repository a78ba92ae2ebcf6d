"""Files and a git repository in the current folder."""

import subprocess
from pathlib import Path


def write(*names, text="text"):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def git(*arguments):
    options = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *options, *arguments], check=True, capture_output=True, text=True).stdout


def commit_all():
    """Returns the commit."""
    git("init")
    git("add", ".")
    git("commit", "-m", "all")
    return git("rev-parse", "HEAD").strip()
