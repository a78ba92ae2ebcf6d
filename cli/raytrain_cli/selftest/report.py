"""Checks, and what became of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


@dataclass
class SelftestReport:
    tell: Callable[[Check], None]
    checks: list[Check] = field(default_factory=list)

    def check(self, name: str, work: Callable[[], str]) -> bool:
        """`work` returns what it found. No error of it keeps the later checks from running."""
        began = time.monotonic()
        status: Literal["passed", "failed", "skipped"] = "failed"
        try:
            detail = work()
            status = "passed"
        except Skipped as reason:
            status = "skipped"
            detail = str(reason)
        except Failed as problem:
            detail = str(problem)
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
        self.checks.append(Check(name, status, detail, round(time.monotonic() - began, 1)))
        self.tell(self.checks[-1])
        return status == "passed"
