"""Records about those who use a service."""

from dataclasses import dataclass, field
from enum import StrEnum

from raytrain.types.runs import Priority


class Role(StrEnum):
    MEMBER = "member"
    ADMIN = "admin"


@dataclass(frozen=True)
class UserPolicy:
    """A limit of None is none."""

    weight: float = 1.0
    max_gpus: float | None = None
    max_running: int | None = None
    max_queued: int | None = None
    max_priority: Priority | None = None
    max_parameters: int | None = None
    max_tokens: int | None = None  # in one run
    max_storage_bytes: int | None = None
    may_run_code: bool = False  # whoever may, can do all that the service's account can
    max_time_seconds: float | None = None  # of a command or a lease, in place of the service's


@dataclass(frozen=True)
class Usage:
    user: str
    policy: UserPolicy
    fair_share: float  # of the cluster, by weight
    recent_share: float  # of the decayed usage
    gpu_hours: float
    cpu_hours: float
    running: int
    waiting: int


@dataclass(frozen=True)
class Token:
    id: str
    created_at: float
    value: str | None = None  # only when it is made: the service keeps a hash


@dataclass(frozen=True)
class User:
    name: str
    role: Role
    policy: UserPolicy
    tokens: list[Token]


@dataclass(frozen=True)
class Invitation:
    id: str
    uses_left: int
    expires_at: float
    policy: UserPolicy  # that a newcomer starts with
    code: str | None = None  # only when it is made: the service keeps a hash


@dataclass(frozen=True)
class Provider:
    """An OpenID Connect provider. Its client secret is a file in the home."""

    issuer: str
    client_id: str
    public_url: str  # of the page, which is where the provider sends a browser back to
    admitted: list[str]  # who may join without an invitation: "anyone", "email:PATTERN" or "org:NAME"
    policy: UserPolicy  # that those start with


@dataclass(frozen=True)
class Identity:
    """Who the service takes the caller for."""

    name: str | None  # None for the service's own token, and for nobody
    role: Role | None  # None for nobody
    host: str = ""  # of the service
    allowed: list[str] = field(default_factory=list)  # what members' specs may read, besides their uploads
    provider: str | None = None  # the host that members can sign in through
    public_queue: bool = False
    token_id: str | None = None  # of the token that a user with an account signed in with


@dataclass(frozen=True)
class Caller:
    name: str | None = None  # None for the service's own token, and for nobody
    role: Role | None = None
    token: str = ""  # the id of what they signed in with

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    def owns(self, owner: str) -> bool:
        return self.is_admin or owner == self.name


NOBODY = Caller()


def submitter_of(member: str | None) -> Caller:
    """For checks that come long after a submit. `member` is None if an admin made it."""
    return Caller(member, Role.MEMBER) if member else Caller(role=Role.ADMIN)
