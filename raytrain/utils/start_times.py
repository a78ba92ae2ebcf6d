"""Reads what `--at` is given."""

import re
from datetime import datetime, time, timedelta

from raytrain.errors import BadInput

MAX_DAYS_AHEAD = 366
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_FORMS = 'a time such as 22:00, a date and time such as "2031-05-17 22:00", or a delay such as +2h'

StartTime = str | datetime


def start_time(given: StartTime | None, now: datetime | None = None) -> float | None:
    """In seconds since 1970. A time without a zone is this machine's, and one without a date is the next."""
    if given is None:
        return None
    now = now or datetime.now()
    try:
        at = (given if isinstance(given, datetime) else _parsed(given.strip(), now)).timestamp()
    except (ValueError, OverflowError, AttributeError):
        raise BadInput(f"--at takes {_FORMS}, not {str(given)[:60]!a}") from None
    if at < now.timestamp():
        raise BadInput(f"--at {given} is in the past: leave it out to start as soon as there is room")
    if at > now.timestamp() + MAX_DAYS_AHEAD * 86400:
        raise BadInput(f"--at {given} is more than {MAX_DAYS_AHEAD} days ahead")
    return at


def _parsed(text: str, now: datetime) -> datetime:
    delay = re.fullmatch(r"\+([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhd])", text.lower())
    if delay:  # With a zone, the sum is right also across a change to summer time.
        return now.astimezone() + timedelta(**{_UNITS[delay[2]]: float(delay[1])})
    if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text):
        hour, minute, *second = map(int, text.split(":"))
        today = datetime.combine(now.date(), time(hour, minute, sum(second)))
        return today if today > now else today + timedelta(days=1)
    if ":" not in text:  # Python would read a date alone as its midnight, which is seldom meant.
        raise ValueError(text)
    return datetime.fromisoformat(text)
