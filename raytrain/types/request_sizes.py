"""How large a request may be. The client checks too: a sender that is cut off never reads the reason."""

MAX_UPLOAD_BYTES = 2**36
_MAX_BODY_BYTES = 2 * 2**20
_LARGER_BODIES = {"/uploads": MAX_UPLOAD_BYTES} | dict.fromkeys(
    (
        "/uploads/bundles",
        "/uploads/missing",
        "/drafts",
        "/plan/draft",
        "/sweeps",
        "/sweeps/plan",
        "/sweeps/commands",
        "/sweeps/commands/plan",
    ),
    2**25,
)


def excess_of(path: str, size: int) -> str | None:
    """Why a body of that size cannot go to that path under /api/v1."""
    limit = _LARGER_BODIES.get(path, _MAX_BODY_BYTES)
    return f"a request to {path[:200]} is {limit // 2**20:,} MiB at most" if size > limit else None
