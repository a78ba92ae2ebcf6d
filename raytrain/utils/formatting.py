"""Numbers, sizes and times as people read them."""

import json
import time


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= 1000
    return f"{value:.3g}{unit}" if value < 999.5 else f"{value:,.0f}{unit}"


def count(value: float | None) -> str:
    return "-" if value is None else _scaled(value, ("", "k", "M", "B", "T"))


def size(value: float | None) -> str:
    return "-" if value is None else _scaled(value, (" B", " kB", " MB", " GB", " TB"))


def gibibytes(value: float) -> str:
    """For memory."""
    return f"{value / 2**30:,.1f} GiB"


def loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def number(value: float | None) -> str:
    """A metric's value, where None stands for one that was not finite."""
    if value is None:
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def as_written(value: object) -> str:
    """As an override would give it: `true` and `null`, not Python's words."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def setting(value: object, absent: str = "-") -> str:
    return absent if value is None else f"{value:.6g}" if isinstance(value, float) else as_written(value)


def plural(amount: float, noun: str) -> str:
    return f"{amount:,.15g} {noun}{'s' * (amount != 1)}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(max(0, seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def precise_duration(seconds: float) -> str:
    """For the parts of a run, some of which take less than a second."""
    return f"{seconds:.2f}s" if seconds < 60 else duration(seconds)


def ago(at: float | None) -> str:
    return "-" if at is None else f"{duration(time.time() - at)} ago"


def from_now(at: float | None, *, is_limit: bool = False) -> str:
    if at is None:
        return "-"
    if at < time.time() + 1:
        return "now"
    wait = f"in {duration(at - time.time())}"
    return f"{wait} at the latest" if is_limit else wait


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def shortened(text: str, width: int) -> str:
    """The end is kept too, because names in a series and paths differ there."""
    return text if len(text) <= width else f"{text[: width // 3]}…{text[width // 3 + 1 - width :]}"


def first_words(text: object, length: int) -> str:
    """The start of a library's long message, on one line."""
    return " ".join(str(text).split())[:length]


def storable(text: str) -> str:
    """Python reads a name that is not UTF-8 as text that cannot be written again."""
    return text.encode(errors="replace").decode()


def some_of(names: list[str], most: int = 10) -> str:
    """File names in one line. A name that would move the terminal's cursor is escaped."""
    listed = ", ".join(name if name.isprintable() else ascii(name) for name in names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed
