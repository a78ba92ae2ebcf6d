"""What the API's requests share, and what it answers with: large records, and errors of one form."""

import time
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from starlette.exceptions import HTTPException

from raytrain.errors import (
    BadInput,
    Forbidden,
    NotFound,
    NotSignedIn,
    Problem,
    RaytrainError,
    ServiceUnreachable,
    SpecError,
    dotted,
)
from raytrain.spec.problems import MAX_PROBLEMS
from raytrain.spec.values import Name
from raytrain.store.columns import from_json, to_json
from raytrain.types.provenance import Origin
from raytrain.types.users import Caller
from raytrain.utils.files import is_disk_full
from raytrain.utils.formatting import storable
from raytrain.utils.start_times import MAX_DAYS_AHEAD

OPENAI_PREFIX = "/v1"
UserName = Name
Position = Annotated[int, Field(ge=0, lt=2**63)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


HubToken = Annotated[str, Field(pattern=r"^[!-~]{1,1000}$"), BeforeValidator(lambda text: str(text).strip())]


Words = Annotated[
    list[Annotated[str, Field(max_length=4096), AfterValidator(storable)]], Field(max_length=200)
]


class ClientProvenance(Body):
    """What a client tells of a run's origin. It is only kept."""

    command: Words = Field(default_factory=list)
    overrides: Words = Field(default_factory=list)
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40,64}$")] | None = None
    is_dirty: bool | None = None
    rerun_of: Annotated[str, Field(pattern="^[0-9a-f]{8}$")] | None = None

    @property
    def origin(self) -> Origin:
        return Origin(**self.model_dump())


class NewStage(Body):
    spec: dict[str, Any]  # of a training run, or of an evaluation
    written: dict[str, Any] | None = None

    @property
    def given(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.spec, self.written or self.spec


def _is_within_reach(at: float) -> float:
    if at > time.time() + (MAX_DAYS_AHEAD + 1) * 86400:  # The day more allows for the client's clock.
        raise ValueError(f"it is more than {MAX_DAYS_AHEAD} days ahead: give seconds since 1970")
    return at


StartAt = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(_is_within_reach)]


class Owned(Body):
    owner: UserName | None = None  # only an admin may name another

    def owner_for(self, caller: Caller) -> str:
        owner = self.owner or caller.name or "anonymous"
        if not caller.owns(owner):
            raise Forbidden(f"you are {caller.name}: only admins may submit for another user")
        return owner


_STATUS_CODES = (
    (NotFound, 404),
    (NotSignedIn, 401),
    (Forbidden, 403),
    (BadInput, 400),
    (ServiceUnreachable, 503),
    (RaytrainError, 409),
)


@dataclass(frozen=True)
class Refusal:
    error: str
    problems: list[Problem] = field(default_factory=list)  # of a spec


def json_answer(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """FastAPI would first validate every record of a long list again."""
    return Response(to_json(value), status, headers, "application/json")


def refusal(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return json_answer(Refusal(storable(message)), status, headers)


def in_the_form_of(path: str, refused: Response) -> Response:
    """OpenAI's clients show an error's cause only if it is in OpenAI's form."""
    if not path.startswith(f"{OPENAI_PREFIX}/"):
        return refused
    headers = {name: value for name, value in refused.headers.items() if not name.startswith("content-")}
    kind = "invalid_request_error" if refused.status_code < 500 else "server_error"
    error = {"message": from_json(bytes(refused.body))["error"], "type": kind, "param": None, "code": None}
    return json_answer({"error": error}, refused.status_code, headers)


def error_answer(request: Request, error: Exception) -> Response:
    return in_the_form_of(request.scope["path"], _refusal_for(request, error))


def _refusal_for(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        return refusal(error.status_code, message, dict(error.headers or {}))
    if isinstance(error, RequestValidationError):
        causes = (
            f"{dotted(each['loc'][1:] or each['loc'])[:200]}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()[:MAX_PROBLEMS]
        )
        return refusal(400, "; ".join(causes))
    if isinstance(error, SpecError):
        return json_answer(Refusal(str(error), list(error.problems)), 400)
    for kind, status in _STATUS_CODES:
        if isinstance(error, kind):
            return refusal(status, str(error))
    if is_disk_full(error):
        return refusal(507, "the service's disk is full, so nothing was changed")
    return refusal(500, f"the service failed: {type(error).__name__}: {error}")
