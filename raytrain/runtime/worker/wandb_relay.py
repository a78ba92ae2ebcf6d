"""Sends a run's records to Weights & Biases, from a thread that the run never waits for long."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from raytrain.metrics import Record
from raytrain.spec import Spec
from raytrain.utils.formatting import first_words
from raytrain.utils.scratch import scratch_folder

FINISH_SECONDS = 30.0


class WandbRelay:
    """The key and the host are those of the worker's environment. All attempts go to one W&B run."""

    def __init__(self, run_id: str, spec: Spec, log: Callable[[str], None]) -> None:
        self._records: SimpleQueue[Record | None] = SimpleQueue()
        self._exit_code = 0
        self._thread = threading.Thread(target=self._relay, args=[run_id, spec, log], daemon=True)
        self._thread.start()

    def add(self, record: Record) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def finish(self, has_failed: bool = False) -> None:
        self._exit_code = int(has_failed)
        self._records.put(None)
        self._thread.join(FINISH_SECONDS)

    def _relay(self, run_id: str, spec: Spec, log: Callable[[str], None]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb

            with (
                scratch_folder() as scratch,
                wandb.init(
                    **dict(spec.logging.wandb or ()),
                    id=f"raytrain-{run_id}",
                    name=spec.name,
                    config=spec.to_json(),
                    dir=os.environ.get("WANDB_DIR", scratch),
                    resume="allow",
                    reinit="create_new",
                    settings=wandb.Settings(console="off", silent=True, disable_git=True, login_timeout=1),
                ) as run,
            ):
                log(f"Weights & Biases: {run.url or 'offline'}")
                while record := self._records.get():
                    run.log(record, step=int(record["step"] or 0))
                run.finish(self._exit_code)
        except ImportError:
            log('nothing goes to Weights & Biases: install "raytrain[wandb]" where the run trains')
        except Exception as error:  # A logger never fails a run.
            log(f"nothing more goes to Weights & Biases: {first_words(error, 300)}")
