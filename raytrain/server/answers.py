"""What the API answers with: large records, and errors, which all have one shape."""

from dataclasses import dataclass, field

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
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
from raytrain.files import is_disk_full
from raytrain.spec.problems import MAX_PROBLEMS
from raytrain.store.columns import to_json
from raytrain.words import storable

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


def error_answer(request: Request, error: Exception) -> Response:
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
