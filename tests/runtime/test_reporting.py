"""What a worker's reports make of a failure, and of a rank that is slow."""

import time
from unittest.mock import Mock, call

import pytest

from raytrain.runtime.worker import reporting
from raytrain.store.attempts import AttemptId, WorkerOrders
from raytrain.types.fast_paths import StepPlan
from tests.support.samples import tiny_spec


@pytest.mark.long
def test_a_run_that_fails_has_failed_in_wandb_too(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    plain, codes = wandb.Run.finish, []
    monkeypatch.setattr(
        wandb.Run, "finish", lambda run, exit_code=None: codes.append(exit_code) or plain(run, exit_code)
    )
    reports = reporting.LeaderReporter(Mock(report=lambda *_: WorkerOrders()), AttemptId("a", 1))
    with pytest.raises(ArithmeticError), reports:
        reports.begin(
            0, tiny_spec("x", overrides=["logging.wandb={project: test}"]), StepPlan("fp32", 1), 1, None
        )
        raise ArithmeticError
    assert codes[0] == 1


def test_another_rank_gives_signs_of_life_only_while_it_takes_no_step(monkeypatch):
    clock, recorder = iter(range(0, 10**4, 3)), Mock()
    monkeypatch.setattr(reporting, "time", Mock(wraps=time, monotonic=lambda: next(clock)))
    follower = reporting.FollowerReporter(recorder, attempt := AttemptId("a", 1))
    for step in (None, 1, 2, None):
        follower.heartbeat(step)
    assert recorder.mock_calls == [call.note_sign_of_life(attempt)] * 2
