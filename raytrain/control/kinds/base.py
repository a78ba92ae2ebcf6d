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
    needs_tokens = False  # If true, a run stays `preparing` until the token cache has its first tokens.

    def launch(self, store: Store, run_id: str, slots: Sequence[Slot]) -> Launch:
        """Says what a worker is to run. Every kind that runs on workers implements it."""
        raise NotImplementedError

    def needs_preparing(self, store: Store, run_id: str) -> bool:
        """If false, the run joins the queue at once, and the cache actor never sees it."""
        return True

    def pinning(
        self, home: Home, store: Store, request: PrepareRequest, /
    ) -> Callable[[Callable[[str], None]], None] | None:
        """Returns any slow work that comes first in preparing. It is called with a progress callback."""
        return None

    def check_trigger(self, store: Store, run_id: str, trigger: Trigger) -> None:
        """Raises if a user may not apply this trigger to the run."""
        return

    def kill_switch(self, store: Store, run_id: str) -> str | None:
        """Returns a path on the service's machine. The run is stopped once that path exists."""
        return None

    def check_trust(self, store: Store, run_id: str, caller: Caller) -> None:
        """Raises if the caller may not put the run back into the queue."""
        return

    def finished(self, store: Store, run_id: str) -> Ending:
        """Returns the ending to record when the run's worker has reached the end."""
        return Ending(Outcome.FINISHED)

    def after_out_of_memory(self, store: Store, run_id: str, ending: Ending) -> Ending:
        """Handles running out of memory: changes the run so that it may fit, or fails it."""
        return Ending(Outcome.FAILED, f"out of memory: {ending.detail}")

    def after_a_step_fault(self, store: Store, run_id: str, ending: Ending) -> Ending:
        """Handles a fault in a step's computation. A kind may change the run to go on in a safer way."""
        return ending
