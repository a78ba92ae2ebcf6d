"""Which of a folder's files go to a node with a command. git itself says which ones it ignores."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from raytrain.client.folders.git import GitFailed, is_repository, names_in
from raytrain.client.folders.git import git as run_git
from raytrain.errors import BadInput
from raytrain.utils.formatting import some_of
from raytrain.utils.scratch import scratch_folder

IGNORED = "git ignores"
SECRET = "may hold secrets"
_SECRET_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
    *(".ssh", ".aws", ".kube", ".gnupg", "id_rsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key", "*.p12"),
    *("credentials", "credentials.json", "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
)


class GitView:
    """What git tracks under a folder, and what else it does not ignore. Each set has the parents too."""

    def __init__(self, folder: Path) -> None:
        self.is_repository = any(map(is_repository, (folder, *folder.parents)))
        self._folder = folder
        self.tracked: set[Path] = set()
        self._wanted: set[Path] | None = None
        if self.is_repository:
            self.tracked = self._list(["ls-files", "-z", "--cached"])
            self._wanted = self.tracked | self._list(["ls-files", "-z", "--others", "--exclude-standard"])
        elif shutil.which("git") or next(folder.rglob(".gitignore"), None):
            # An empty repository elsewhere makes git read this folder's .gitignore files.
            with scratch_folder() as empty:
                self._git(["init", "--quiet", "--bare", str(empty)])
                place = [f"--git-dir={empty}", f"--work-tree={folder}"]
                self._wanted = self._list([*place, "ls-files", "-z", "--others", "--exclude-standard"])

    def ignores(self, path: Path) -> bool:
        return self._wanted is not None and path not in self._wanted

    def _list(self, arguments: list[str]) -> set[Path]:
        names = [Path(name) for name in names_in(self._git(arguments))]
        return {self._folder / each for each in {each for name in names for each in (name, *name.parents)}}

    def _git(self, arguments: list[str]) -> bytes:
        try:
            return run_git(self._folder, *arguments)
        except GitFailed as error:
            raise BadInput(
                f"--anywhere cannot learn what git ignores in {self._folder}, so nothing was sent: {error}"
            ) from None


class FileSelection:
    """`include` names files, folders and links that go in any case. A link then goes as its content."""

    def __init__(self, folder: Path, include: Sequence[str]) -> None:
        self._folder = folder
        self._included = {self._inside(name) for name in include}
        self._on_the_way = {parent for path in self._included for parent in path.parents}
        self._left_out = defaultdict[str, list[Path]](list)
        self._outward_links: list[Path] = []

    def _inside(self, name: str) -> Path:
        path = Path(os.path.normpath(self._folder / name))
        if not path.is_relative_to(self._folder):
            raise BadInput(
                f"--include {name} is outside {self._folder}: make a link to it here, and name that"
            )
        if not path.exists():
            raise BadInput(f"--include {name}: there is no such file or folder")
        return path

    def follows(self, link: Path) -> bool:
        return link in self._included or link in self._on_the_way

    def paths(self) -> Iterator[Path]:
        """Each folder comes before what is in it."""
        return self._walk(self._folder, None if self._folder in self._included else GitView(self._folder))

    def _walk(self, folder: Path, git: GitView | None, *, only_named: bool = False) -> Iterator[Path]:
        """Without `git`, everything under the folder was asked for."""
        for path in sorted(folder.iterdir()):
            is_link = path.is_symlink() and not self.follows(path)
            is_folder = not is_link and path.is_dir()
            is_generated = path.name in (".git", "__pycache__") or (
                is_folder and os.path.lexists(path / "pyvenv.cfg")
            )
            reason = IGNORED if only_named else git and _reason_to_leave_out(path, git, is_folder)
            if path not in self._included and path not in self._on_the_way and (is_generated or reason):
                if reason and not is_generated:
                    self._left_out[reason].append(path)
                continue
            if is_link and not Path(os.path.realpath(path)).is_relative_to(self._folder):
                self._outward_links.append(path)
            yield path
            if not is_folder:
                continue
            if path in self._included or git is None:
                yield from self._walk(path, None)
            elif reason or is_generated or path.is_symlink():
                yield from self._walk(path, git, only_named=True)
            else:
                yield from self._walk(path, GitView(path) if is_repository(path) else git)

    def notices(self) -> Iterator[str]:
        """Once `paths` has been read to its end."""
        for reason, paths in self._left_out.items():
            yield f"Left out what {reason}: {self._named(paths)}. `--include PATH` sends it."
        if self._outward_links:
            yield (
                f"Sent as links, without what they point to outside this folder: "
                f"{self._named(self._outward_links)}. `--include PATH` sends that."
            )

    def _named(self, paths: list[Path]) -> str:
        """The shallowest come first, since a deep folder may have hundreds."""
        by_depth = sorted(paths, key=lambda path: len(path.parts))
        return some_of([str(path.relative_to(self._folder)) for path in by_depth])


def has_a_secrets_name(name: str) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in _SECRET_NAMES)


def _reason_to_leave_out(path: Path, git: GitView, is_folder: bool) -> str | None:
    if path in git.tracked:
        return None
    # git lists no empty folder, but a command may write into one.
    if git.ignores(path) and not (is_folder and _is_empty(path)):
        return IGNORED
    is_hidden = path.name.startswith(".") and path.name != ".gitignore"
    return SECRET if has_a_secrets_name(path.name) or (is_hidden and not git.is_repository) else None


def _is_empty(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and not any(folder.iterdir())
