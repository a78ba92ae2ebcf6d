"""The service as a whole: its state, its cache, its users and its settings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

from raytrain.client.base import Base, SpecSource, loaded_spec, segment
from raytrain.errors import BadInput
from raytrain.types.status import CacheBuild, CacheEntry, NodeStatus, Removal, Settings, Status
from raytrain.types.users import Invitation, Role, Token, Usage, User, UserPolicy

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress


class ServiceMethods(Base):
    def status(self, limit: int | None = None) -> Status:
        """It lists that many waiting runs, and as many paused ones: 1,000 by default. `totals` counts all."""
        return self._call(Status, "GET", "/status", limit=limit)

    def sign_in_url(self) -> str:
        """It signs one browser in, within five minutes."""
        code = self._call(dict[str, str], "POST", "/passes", {"path": "/session"})["value"]
        return f"{self.url}/#pass={code}"

    def cache(self) -> list[CacheEntry]:
        return self._call(list[CacheEntry], "GET", "/cache")

    def build_cache(
        self,
        spec: SpecSource,
        overrides: Sequence[str] = (),
        *,
        whole: bool = False,
        progress: "Progress" = lambda *_: None,
    ) -> CacheBuild:
        """Start tokenizing what the spec trains on or, with `whole`, its sources to their ends."""
        loaded = loaded_spec(spec, overrides)
        with loaded.origins.tracing():
            return self._call(
                CacheBuild,
                "POST",
                "/cache/builds",
                {"spec": self._reachable(loaded, progress), "whole": whole},
            )

    def show_cache_build(self, build_id: str) -> CacheBuild:
        return self._call(CacheBuild, "GET", f"/cache/builds/{quote(build_id, safe='')}")

    def remove_cache_entry(self, key: str) -> CacheEntry:
        if not key.isalnum():
            raise BadInput(f'"{key}" is no cache key; `raytrain cache ls` lists them')
        return self._call(CacheEntry, "DELETE", f"/cache/{quote(key)}")

    def collect_garbage(self, keep_days: float | None = None, *, dry_run: bool = False) -> list[Removal]:
        return self._call(list[Removal], "POST", "/gc", {"keep_days": keep_days, "dry_run": dry_run})

    def usage(self) -> list[Usage]:
        return self._call(list[Usage], "GET", "/usage")

    def users(self) -> list[User]:
        return self._call(list[User], "GET", "/users")

    def show_user(self, user: str) -> User:
        return self._call(User, "GET", _of_user(user))

    def add_user(self, user: str, role: Role = Role.MEMBER) -> User:
        """Its one token has its value, which is never shown again."""
        return self._call(User, "POST", "/users", {"name": user, "role": role})

    def set_user(self, user: str, **changes: object) -> UserPolicy:
        """Takes `role`, and the fields of `UserPolicy`. A limit of None lifts it."""
        return self._call(UserPolicy, "PATCH", _of_user(user), changes)

    def remove_user(self, user: str) -> User:
        return self._call(User, "DELETE", _of_user(user))

    def issue_token(self, user: str) -> Token:
        return self._call(Token, "POST", f"{_of_user(user)}/tokens")

    def revoke_token(self, user: str, token_id: str) -> User:
        """`all` revokes every one."""
        return self._call(User, "DELETE", f"{_of_user(user)}/tokens/{segment(token_id)}")

    def invite(self, uses: int = 1, time: float | str = "7d", **limits: object) -> Invitation:
        """The limits are the fields of `UserPolicy`. The page takes its code as `/#invite=CODE`."""
        return self._call(
            Invitation, "POST", "/invitations", {"uses": uses, "seconds": time, "limits": limits}
        )

    def invitations(self) -> list[Invitation]:
        return self._call(list[Invitation], "GET", "/invitations")

    def revoke_invitation(self, invitation_id: str) -> list[Invitation]:
        return self._call(list[Invitation], "DELETE", f"/invitations/{segment(invitation_id)}")

    def set_provider(
        self,
        issuer: str,
        client_id: str,
        client_secret: str,
        public_url: str,
        admitted: Sequence[str] = (),
        **limits: object,
    ) -> Settings:
        """Lets members sign in through OpenID Connect. The limits are a newcomer's."""
        client = {"client_id": client_id, "client_secret": client_secret, "public_url": public_url}
        return self._call(
            Settings, "PUT", "/provider", {"issuer": issuer, **client, "admitted": admitted, "limits": limits}
        )

    def remove_provider(self) -> Settings:
        return self._call(Settings, "DELETE", "/provider")

    def nodes(self) -> list[NodeStatus]:
        return self._call(list[NodeStatus], "GET", "/nodes")

    def settings(self) -> Settings:
        return self._call(Settings, "GET", "/settings")

    def change_settings(self, **changes: object) -> Settings:
        """Takes the fields of `Settings`, except `drained` and `provider`."""
        return self._call(Settings, "PATCH", "/settings", changes)

    def drain(self, node: str, gpu: int | None = None, *, drained: bool = True) -> Settings:
        return self._call(Settings, "POST", "/drain", {"node": node, "gpu": gpu, "drained": drained})


def _of_user(name: str) -> str:
    return f"/users/{quote(name, safe='', errors='replace')}"
