"""What the service asks of a kind of job. Its demand and length are in its `JobSize`."""

from collections.abc import Callable, Sequence

from raytrain.control.assignments import Ending, Launch
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.users import Caller


class Kind:
    needs_tokens = False  # it stays `preparing` until the token cache has its first ones

    def launch(self, store: Store, run_id: str, slots: Sequence[Slot], attempt_number: int) -> Launch:
        """For every kind that runs on workers."""
        raise NotImplementedError

    def needs_preparing(self, store: Store, run_id: str) -> bool:
        """Otherwise it joins the queue at once, and the cache actor never sees it."""
        return True

    def pinning(
        self, home: Home, store: Store, order: PrepareRequest
    ) -> Callable[[Callable[[str], None]], None] | None:
        """Slow work that comes first while it prepares. It is given a way to say what it is doing."""
        return None

    def check_trigger(self, store: Store, run_id: str, trigger: Trigger) -> None:
        """Raises if a user may not ask that of it."""
        return

    def kill_switch(self, store: Store, run_id: str) -> str | None:
        """A path on the service's machine. The run is stopped once it exists."""
        return None

    def check_trust(self, store: Store, run_id: str, caller: Caller) -> None:
        """Raises if the caller may not put it back into the queue."""
        return

    def finished(self, store: Store, run_id: str) -> Ending:
        """What it means that its worker reached the end."""
        return Ending(Outcome.FINISHED)

    def make_room(self, store: Store, run_id: str, ending: Ending) -> Ending:
        """After it ran out of memory: changes it so that it may fit, or fails it."""
        return Ending(Outcome.FAILED, f"out of memory: {ending.detail}")

    def after_a_step_fault(self, store: Store, run_id: str, ending: Ending) -> Ending:
        """It may go on in a safer way."""
        return ending
