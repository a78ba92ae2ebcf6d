"""Makes runs' settings equal where they mean the same, and different where one name had two contents."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from raytrain.experiments.ranking import ComparedRun


def settled(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    return _with_contents(_with_autos_resolved(trials))


def _with_autos_resolved(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Only to a value that another run states, so that the seeds of one `auto` stay together."""
    stated = {(key, repr(value)) for each in trials for key, value in each.settings.items()}

    def same_as_stated(trial: ComparedRun) -> dict[str, object]:
        left_open = (key for key in trial.resolved if trial.settings.get(key, "auto") == "auto")
        return {key: trial.resolved[key] for key in left_open if (key, repr(trial.resolved[key])) in stated}

    return [replace(each, settings=each.settings | same_as_stated(each)) for each in trials]


def _with_contents(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    """A hash is a setting only where the name does not tell."""
    hashes = defaultdict[tuple[str, str], set[str]](set)
    for trial in trials:
        for key, digest in trial.contents.items():
            names = (trial.settings.get(key + end) for end in ("", ".path", ".hub", ".builtin"))
            hashes[key, repr(list(names))].add(digest)
    unclear = {key for (key, _), found in hashes.items() if len(found) > 1}
    return [
        replace(
            each,
            settings=each.settings | {f"{key}.content": each.contents.get(key) for key in sorted(unclear)},
        )
        for each in trials
    ]
