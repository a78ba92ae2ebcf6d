"""Keeps a copy of a spec's own code, so that later edits reach no run."""

from pathlib import Path

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.code import CODE_FILE, keep_code, modules_of, sources_in, transform_modules, unzipped
from raytrain.control.kinds.training import require_trust
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.spec.traits import Names, Setting, naming
from raytrain.store import Store
from raytrain.types.users import Caller


def snapshot_code(home: Home, store: Store, spec: Spec, caller: Caller, access: AccessPolicy | None) -> None:
    """Names the copy in the spec by its hash. A function with a relative path is one of an earlier copy."""
    settings = naming(spec, Names.CODE)
    if not settings:
        return
    require_trust(store, spec, caller)
    new = [setting for setting in settings if _file_of(setting).is_absolute()]
    kept = [setting.value for setting in settings if setting not in new]
    stored = stored_sources(home, store, str(spec.code)) if kept else {}
    if not new:
        return
    folder = _file_of(new[0]).parent
    for setting in new:
        file = _file_of(setting)
        if file.parent != folder:
            raise SpecError.at(setting.key, "all of a spec's own code must be in one folder")
        if access:
            access.require(str(file), str(file))
        if not file.is_file():
            raise SpecError.at(setting.key, f"{file}: no such file")
        setting.set(setting.value.rpartition("/")[2])
    spec.code = keep_code(home, _merged(spec, stored, kept, sources_in(folder), new))


def inherit_code(
    home: Home, store: Store, given: Spec, spec: Spec, parent_code: str | None, caller: Caller
) -> None:
    """Adds the code that built the model of `model.from` to the resolved spec's.

    `given` is the spec before that. It may name its parent's patch, whose files must then be the same.
    """
    own = naming(given, Names.CODE)
    if not (spec.model.inherited and parent_code):
        spec.code = spec.code if own else None
        return
    require_trust(store, spec, caller)
    inherited = [step.function for step in spec.model.inherited]
    sources = stored_sources(home, store, str(spec.code)) if own else {}
    spec.code = keep_code(
        home, _merged(spec, stored_sources(home, store, parent_code), inherited, sources, own)
    )


def _merged(
    spec: Spec, earlier: dict[str, bytes], kept: list[str], current: dict[str, bytes], new: list[Setting]
) -> dict[str, bytes]:
    """The `kept` functions get the earlier files that they import, and the `new` ones the current files."""
    earlier_modules = modules_of(spec, earlier, kept).imported
    current_modules = modules_of(spec, current, [setting.value for setting in new]).imported
    for name in current_modules:
        if name in earlier_modules and earlier[name] != current[name]:
            raise SpecError.at(
                new[0].key,
                f"{name} has changed since the run that this one starts from, whose code needs it as it was. "
                "Put the new code in a file of another name",
            )
    return earlier | current | {name: earlier[name] for name in earlier_modules}


def stored_sources(home: Home, store: Store, digest: str) -> dict[str, bytes]:
    path = home.code / digest / CODE_FILE
    Fetcher(home, store).files([path])
    if not path.exists():
        raise SpecError.at(("code",), "this service does not have that code: leave this key out")
    return unzipped(path)


def imported_code(spec: Spec) -> dict[str, bytes]:
    """Of a spec as it was given: the modules that its functions need, and not the rest of their folder."""
    new = [setting for setting in naming(spec, Names.CODE) if _file_of(setting).is_absolute()]
    if not new:
        return {}
    sources = sources_in(_file_of(new[0]).parent)
    functions = [setting.value.rpartition("/")[2] for setting in new]
    return {name: sources[name] for name in sorted(modules_of(spec, sources, functions).imported)}


def transform_code(home: Home, store: Store, spec: Spec) -> dict[str, bytes]:
    """Of an admitted spec. It is empty without `data.transform`."""
    return transform_modules(spec, stored_sources(home, store, str(spec.code))) if spec.data.transform else {}


def _file_of(setting: Setting) -> Path:
    return Path(setting.value.rpartition(":")[0])
