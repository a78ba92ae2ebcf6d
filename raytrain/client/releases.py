"""What to tell a user whose client and service are of different releases."""

import re
from functools import cache

from raytrain.version import __version__


def mismatch(theirs: str, url: str, *, is_own: bool) -> str | None:
    if theirs == __version__:
        return None
    if _numbers(theirs) > _numbers(__version__):
        remedy = f"Install raytrain {theirs} here"
    elif is_own:
        remedy = "Restart it with `raytrain down` and `raytrain up`; its runs go on afterwards"
    else:
        remedy = f"Ask its admin to upgrade and restart it, or install raytrain {theirs} here"
    return f"the service at {url} is raytrain {theirs}, and this client is {__version__}. {remedy}"


@cache
def warn_once(text: str) -> None:
    import logging  # It is slow to import, and few commands need it.

    logging.getLogger(__name__).warning("warning: %s", text)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
