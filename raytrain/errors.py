"""Errors whose message is meant for the user, shown without a traceback."""

from collections.abc import Sequence
from dataclasses import dataclass

Key = tuple[str | int, ...]

LOSS_DIVERGED = "its loss diverged"  # the reason of a run that took all its steps, and ended far worse
DIVERGED = "the run diverged"  # how the reason of such a failed run begins
LEAKS = "the model sees tokens that it must not"  # how the reason of such a failed run begins


class RaytrainError(Exception):
    """An operation failed. The CLI exits with 1."""


class ServiceUnreachable(RaytrainError):
    """No service answers."""


class NotSignedIn(RaytrainError):
    """The token is missing, wrong or revoked."""


class Forbidden(RaytrainError):
    """The caller is known, but may not do this."""


class Outage(RaytrainError):
    """The archive cannot be reached, or refuses. Trying again may help."""


class Damage(RaytrainError):
    """A stored file is missing, or is not what was written."""


class NewerFormat(RaytrainError):
    """What a later raytrain stored. This one neither reads nor changes it."""

    def __str__(self) -> str:
        what, version, newest = self.args
        return (
            f"{what} was written by a newer raytrain (format {version}; this one reads up to {newest}). "
            "It was left untouched: upgrade raytrain"
        )


class BadInput(RaytrainError):
    """The request is at fault, so trying it again cannot help. The CLI exits with 2."""


class NotFound(BadInput):
    """Nothing has that id or name."""


class DataError(BadInput):
    """A corpus or tokenizer cannot be used."""


@dataclass(frozen=True)
class Problem:
    """One fault of a spec. `place` is `file:line` or an override, once the key has been traced."""

    key: Key
    message: str
    place: str | None = None

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class SpecError(BadInput):
    """A spec is refused, with every fault that was found."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))

    @classmethod
    def at(cls, key: Key, message: str) -> "SpecError":
        return cls([Problem(key, f"{dotted(key) or 'spec'}: {message}")])


def dotted(key: Key) -> str:
    return ".".join(map(str, key))
