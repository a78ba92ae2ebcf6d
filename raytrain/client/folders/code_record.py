"""Records the code of a command: its commit, its uncommitted diff, and its source files.

Like a snapshot for `--anywhere`, it takes nothing that git ignores. Since nobody asked for it, it takes less:
no hidden file, no link and no secret's name even if git tracks them. A file that is untracked, or outside
the command's folder, is taken only if the command uses it.
"""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from raytrain.client.folders.git import GitFailed, git, is_repository, names_in
from raytrain.client.folders.scripts import CONFIG_SUFFIXES, SCRIPT_SUFFIXES, named_files, with_imports
from raytrain.client.folders.snapshot_files import has_a_secrets_name
from raytrain.types.commands import MAX_CODE_NOTES, MAX_PACKED_BYTES, CodeFiles, CodeRecord
from raytrain.utils.formatting import some_of, storable
from raytrain.utils.scratch import scratch_folder

GIT_SECONDS = 10
MAX_FILES = 2000
MAX_FILE_BYTES = 2**20
MAX_BYTES = 8 * 2**20  # of the files, and of the diff, before they are packed
_SOURCE_SUFFIXES = (
    *(".py", ".pyx", ".sh", ".jl", ".R", ".rs", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh"),
    *(*CONFIG_SUFFIXES, ".cfg", ".ini", ".json", ".jinja", "requirements.txt", "Makefile"),
)


def record_code(arguments: Sequence[str], folder: Path) -> CodeRecord:
    """A command runs whether or not this works, so trouble becomes a note."""
    try:
        return _Recorder(folder.resolve()).record(arguments)
    except (GitFailed, OSError) as error:
        return CodeRecord(notes=[_note(f"No code was recorded: {error}")])


class _Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._repository = next(filter(is_repository, (folder, *folder.parents)), None)
        # A repository above a folder of which it tracks nothing, such as one of dotfiles, is not its project.
        self._is_tracked = bool(self._repository and _git(folder, "ls-files", "-z"))
        self._root = self._repository if self._repository and self._is_tracked else folder
        listed = names_in(_git(self._root, "ls-files", "-z")) if self._is_tracked else []
        self._tracked = {self._root / name for name in listed}
        self._left_out: dict[str, set[Path]] = {}
        self._notes: list[str] = []

    def record(self, arguments: Sequence[str]) -> CodeRecord:
        named = named_files(arguments, self._folder)
        used = with_imports(named, self._folder, self._root, self._read)
        for path in self._ignored([path for path in used if path not in self._tracked]):
            self._leave_out("what git ignores", path)
            del used[path]
        commit = self._commit()
        changes = self._changes() if commit else {}
        packed = self._packed(used, self._diffs(changes, used))
        for reason, paths in self._left_out.items():
            names = sorted(os.path.relpath(path, self._root) for path in paths)
            self._notes.append(f"Left out {reason}: {some_of(names)}.")
        return CodeRecord(
            commit=commit,
            is_dirty=bool(changes) if commit else None,
            script_hash=self._hash_of(used),
            notes=[_note(each) for each in self._notes[:MAX_CODE_NOTES]],
            packed=packed,
        )

    # Which files may be taken

    def _read(self, path: Path) -> bytes | None:
        if not os.path.isfile(path) or not self._may_take(path):  # noqa: PTH113  (A name may be too long.)
            return None
        try:
            return path.read_bytes()
        except OSError:
            self._leave_out("what cannot be read", path)
            return None

    def _may_take(self, path: Path) -> bool:
        reason = self._reason_against(path)
        if reason:
            self._leave_out(reason, path)
        return not reason

    def _reason_against(self, path: Path) -> str | None:
        if not path.is_relative_to(self._root):
            return "what lies outside the project"
        parts = path.relative_to(self._root).parts
        if any(part.startswith(".") or has_a_secrets_name(part) for part in parts):
            return "what is hidden or may hold secrets"
        if not all(part.isprintable() for part in parts):
            return "what has an unprintable name"
        if Path(os.path.realpath(path)) != path:
            return "links"
        folders = (each for each in path.parents if each.is_relative_to(self._root) and each != self._root)
        if any((each / "pyvenv.cfg").exists() for each in folders):
            return "virtual environments"
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            return f"files of over {MAX_FILE_BYTES // 2**20} MiB"
        return None

    def _leave_out(self, reason: str, path: Path) -> None:
        self._left_out.setdefault(reason, set()).add(path)

    def _ignored(self, paths: list[Path]) -> set[Path]:
        """A nested repository adds its own rules, and `.gitignore` counts outside a repository too."""
        ignored = set()
        folders = {each for path in paths for each in path.parents if each.is_relative_to(self._root)}
        for folder in folders:
            below = [path for path in paths if path.is_relative_to(folder)]
            if is_repository(folder) or (folder == self._root and self._repository):
                ignored |= _check_ignore(folder, below)
        has_rules = any((folder / ".gitignore").exists() for folder in folders)
        if paths and not self._repository and (has_rules or shutil.which("git")):
            with scratch_folder() as empty:
                _git(self._root, "init", "--quiet", "--bare", str(empty))
                ignored |= _check_ignore(self._root, paths, f"--git-dir={empty}", f"--work-tree={self._root}")
        return ignored

    # The commit and the diff

    def _commit(self) -> str | None:
        if not self._is_tracked:
            return None
        # It exits with 1 before the first commit.
        printed = git(self._root, "rev-parse", "--quiet", "--verify", "HEAD", exit_codes=(0, 1))
        return printed.decode().strip() or None

    def _diff(self, *arguments: str) -> bytes:
        """The user's settings must neither change its form nor decrypt a file."""
        options = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--submodule=short")
        form = ("--src-prefix=a/", "--dst-prefix=b/", "--unified=3")
        is_patch = "--numstat" not in arguments
        return _git(self._root, "--literal-pathspecs", "diff", "HEAD", *options, *form * is_patch, *arguments)

    def _changes(self) -> dict[str, bool]:
        """The tracked files that differ from the commit, each with whether it is text."""
        entries = (entry.split("\t", 2) for entry in names_in(self._diff("--numstat", "-z")))
        return {name: added != "-" for added, _, name in entries}

    def _diffs(self, changes: dict[str, bool], used: dict[Path, bytes]) -> dict[str, bytes]:
        diffs: dict[str, bytes] = {}
        size = 0
        for name, is_text in changes.items():
            path = self._root / name
            if not path.is_relative_to(self._folder) and path not in used:
                self._leave_out("changes outside the command's folder", path)
            elif not is_text:
                self._leave_out("the changes of binary files", path)
            elif len(diffs) == MAX_FILES or size > MAX_BYTES:
                self._leave_out("changes that are too large", path)
            elif self._may_take(path) and not path.is_dir():  # A folder would bring all that is under it.
                patch = self._diff("--", name)
                if len(patch) > 2 * MAX_FILE_BYTES:
                    self._leave_out("changes that are too large", path)
                else:
                    diffs[name] = patch
                    size += len(patch)
        return diffs

    # The files

    def _sources(self) -> dict[Path, bytes] | None:
        """The folder's tracked source files, or None if there are too many."""
        inside = (path for path in self._tracked if path.is_relative_to(self._folder))
        paths = sorted(path for path in inside if path.name.endswith(_SOURCE_SUFFIXES))
        if len(paths) > MAX_FILES:
            return None
        sources = {}
        size = 0
        for path in paths:
            # Most projects track some hidden settings, and nobody misses them here.
            is_hidden = any(part.startswith(".") for part in path.relative_to(self._root).parts)
            content = None if is_hidden else self._read(path)
            if content is not None:
                sources[path] = content
                size += len(content)
            if size > MAX_BYTES:
                return None
        return sources

    def _packed(self, used: dict[Path, bytes], diffs: dict[str, bytes]) -> bytes:
        """Takes the first of these that fits into a keeper's report."""
        sources = self._sources()
        choices = [
            (used, diffs, "The project is too large, so only the files that the command uses were recorded."),
            (used, {}, "The diff is too large, so only the files that the command uses were recorded."),
        ]
        if sources is not None:
            choices.insert(0, (sources | used, diffs, ""))
        for files, patches, note in choices:
            by_name = {str(path.relative_to(self._root)): files[path] for path in sorted(files)}
            if sum(map(len, by_name.values())) <= 2 * MAX_BYTES:
                packed = CodeFiles(by_name, patches).pack()
                if len(packed) <= MAX_PACKED_BYTES:
                    self._notes += [note] if note else []
                    return packed
        self._notes.append("The files that the command uses are too large to be recorded.")
        return b""

    def _hash_of(self, used: dict[Path, bytes]) -> str | None:
        """It covers the scripts alone, so that neither a config nor an unrelated edit makes code differ."""
        scripts = sorted(path for path in used if path.suffix in SCRIPT_SUFFIXES)
        digest = hashlib.sha256()
        for path in scripts:
            digest.update(os.fsencode(path.relative_to(self._root)) + hashlib.sha256(used[path]).digest())
        return digest.hexdigest()[:24] if scripts else None


def _git(folder: Path, *arguments: str) -> bytes:
    return git(folder, *arguments, timeout=GIT_SECONDS)


def _check_ignore(folder: Path, paths: list[Path], *place: str) -> set[Path]:
    # Without the dot, git would read a name that begins with a colon as a pattern.
    names = b"".join(b"./" + os.fsencode(path.relative_to(folder)) + b"\0" for path in paths)
    arguments = (*place, "check-ignore", "--no-index", "--stdin", "-z")
    printed = git(folder, *arguments, stdin=names, timeout=GIT_SECONDS, exit_codes=(0, 1))
    return {folder / name for name in names_in(printed)}


def _note(text: str) -> str:
    return storable(text)[:1000]
