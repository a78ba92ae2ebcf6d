"""Admits the code that a spec names."""

from pathlib import Path

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.code import CODE_FILE, keep_code
from raytrain.data.confinement import Confinement
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.server.callers import Caller
from raytrain.spec import Spec
from raytrain.store import Store


def require_trust(store: Store, spec: Spec, caller: Caller) -> None:
    if spec.factories and not (caller.is_admin or store.users.account(caller.name or "").policy.may_run_code):
        key = (next(iter(spec.factories)), "factory")
        raise SpecError.at(key, "code runs only for those whom the admin trusts: `user set --may-run-code`")


def take_code(home: Home, store: Store, spec: Spec, caller: Caller, confinement: Confinement | None) -> None:
    """Keeps a copy, and has the spec name it by its hash. A later edit then reaches no run."""
    if not (factories := spec.factories):
        spec.code = None
        return
    key = (next(iter(factories)), "factory")
    require_trust(store, spec, caller)
    files = {name: Path(str(part.factory).rpartition(":")[0]) for name, part in factories.items()}
    if len(folders := {file.parent for file in files.values()}) > 1:
        raise SpecError.at(key, "all factories must be in one folder")
    if not (folder := folders.pop()).is_absolute():
        Fetcher(home, store).files([kept := home.code / str(spec.code) / CODE_FILE])
        if not kept.exists():
            raise SpecError.at(("code",), "this service does not have that code: leave this key out")
        return
    for name, file in files.items():
        if confinement:
            confinement.require(str(file), str(file))
        if not file.is_file():
            raise SpecError.at((name, "factory"), f"{file}: no such file")
        factories[name].factory = str(factories[name].factory).rpartition("/")[2]
    spec.code = keep_code(home, folder)
