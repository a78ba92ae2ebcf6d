"""What every part of the client builds on."""

import getpass
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import quote

from raytrain.client.transport import Connection
from raytrain.errors import BadInput
from raytrain.types.runs import RunDetail
from raytrain.types.users import Identity
from raytrain.utils import hub

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.experiments.pipelines import LoadedStage
    from raytrain.spec import SpecFile

SpecSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | SpecFile"
log = logging.getLogger(__name__)

POLL_SECONDS = 0.05


class Base:
    def __init__(self, url: str | None = None, token: str | None = None, *, allow_http: bool = False) -> None:
        """`allow_http` lets the token go to another host over plain HTTP."""
        self._connection = Connection(url, token, allow_http=allow_http)
        self._call = self._connection.call

    @property
    def url(self) -> str:
        return self._connection.url

    @property
    def token(self) -> str:
        return self._connection.token

    def identity(self) -> Identity:
        return self._connection.identity

    def own_name(self) -> str:
        """The owner of the runs that you submit. Without an account, the service keeps it from newcomers."""
        return self.identity().name or self._call(str, "PUT", "/users:own", {"name": default_owner()})

    def show(self, run: str) -> RunDetail:
        return self._call(RunDetail, "GET", "/runs:find", run=run)

    def _path(self, run: str, action: str) -> str:
        return f"/runs/{self.show(run).id}/{action}"

    def _with_tables(self, spec: SpecSource) -> SpecSource:
        """A spec that is a mapping may have a Dataset or a DataFrame where a file would stand."""
        if not isinstance(spec, Mapping):
            return spec
        from raytrain.client.tables import with_tables_uploaded

        return dict(with_tables_uploaded(self._connection, spec))

    def _submission(self, loaded: "SpecFile", owner: str | None, progress: "Progress") -> dict[str, Any]:
        from raytrain.client.origins import origin_of
        from raytrain.spec.own_code import what_cannot_apply

        for note in what_cannot_apply(loaded.spec):
            log.warning("note: %s", note)
        hub_token = hub.own_token() if loaded.spec.publish else None
        owner = owner or self.own_name()
        return {
            "spec": self._reachable(loaded, progress),
            "written": loaded.written,
            "origin": origin_of(loaded),
            "owner": owner,
            "hub_token": hub_token,
        }

    def _reachable(
        self, loaded: "SpecFile | LoadedStage", progress: "Progress", sent: dict[Any, str] | None = None
    ) -> dict[str, Any]:
        """A remote service is sent the local files that the spec names."""
        if self._connection.is_own:
            return loaded.spec.to_json()
        from raytrain.client.uploads import with_uploads

        return with_uploads(self._connection, loaded.spec, progress, {} if sent is None else sent).to_json()


def default_owner() -> str:
    return os.environ.get("RAYTRAIN_USER") or getpass.getuser()


def loaded_spec(spec: SpecSource, overrides: Sequence[str]) -> "SpecFile":
    from raytrain.spec import SpecFile, load_spec  # pydantic is slow to import, and few calls need it

    if not isinstance(spec, SpecFile):
        return load_spec(spec, overrides)
    if overrides:
        raise BadInput("a spec that is loaded already takes no overrides; give them to load_spec")
    return spec


def segment(text: str) -> str:
    return quote(text.replace("/", "?") or "?", safe="", errors="replace")
