"""examples/assistant.yaml, with fewer steps."""

from pathlib import Path

import psutil

from tests.support.service import held

EXAMPLE = Path(__file__).parents[2] / "examples/assistant.yaml"
SHORT = ("*:train.steps=80", "*:checkpoint.every=20", "*:resources.cpus=1", "score:limit=20")


def test_after_a_kill_in_each_stage_it_ends_on_the_same_weights_and_only_a_changed_stage_runs_again(service):
    def submit(owner, *changes):
        stages = service.client.submit_stages(EXAMPLE, [*SHORT, *changes], owner=owner)
        return [stage.run.id for stage in stages]

    *undisturbed, score = submit("bob")
    assert [each.count for each in service.client.scores(service.finish(score).id).results] == [20, 20]
    # Scores join the curves, so those are whole only after the last stage.
    expected = [service.result(run) for run in undisturbed]

    with held():
        *killed, score = submit("alice")
        for run in killed:  # Otherwise a stage might end before it is held.
            service.client.pause(run)
        service.until(killed[0], lambda current: current.state == "paused")
    for run in killed:
        with held():
            service.client.resume(run)
            psutil.Process(service.reach_checkpoint(run).workers[0].pid).kill()
        assert "lost" in [attempt.outcome for attempt in service.finish(run).history]
    service.finish(score)
    assert [service.result(run) for run in killed] == expected

    pretrain, chat, preferences, scored_again = submit("alice", "dpo.beta=0.3")
    assert [pretrain, chat] == killed[:2]
    assert {preferences, scored_again}.isdisjoint({*killed, score})
    service.finish(scored_again)
    assert (
        f"chat starts from  pretrain ({killed[0]}), at step 80" in service.cli("show", "preferences").stdout
    )
