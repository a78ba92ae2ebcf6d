"""After any fault, the curve and the weights are those of an undisturbed run, bit for bit."""

import resource

import psutil

from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.runtime.service.processes import is_alive
from tests.support.samples import write_corpus
from tests.support.service import LONG, LONG_STEPS, eventually, held


def worker_of(run):
    return psutil.Process(run.workers[0].pid)


def outcomes(service, run):
    return [attempt.outcome for attempt in service.client.show(run).history]


def damage(path):
    with path.open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"damaged")


def test_the_reference_run_has_each_step_once(undisturbed):
    assert [record["step"] for record in undisturbed[0]] == list(range(1, LONG_STEPS + 1))


def test_a_killed_worker_and_its_late_reports(service, undisturbed):
    with held():
        run = service.submit(*LONG)
        worker_of(service.reach_checkpoint(run)).kill()
        worker = worker_of(service.until(run, lambda r: r.attempts == 2 and r.history[1].first_step))
        worker.suspend()
    refusals = service.in_ray(
        f"""
from raytrain.runtime.actors import ServiceActor
from raytrain.store.attempts import *
late = AttemptId({run!r}, 1)
report = Report(10**6, 5, 0, [dict(step=5, loss=0.0)])
for call in (("report", late, report), ("commit_checkpoint", late, 5)):
    try:
        ServiceActor("recorder").call(*call)
    except StaleAttempt:
        print("refused")
"""
    )
    worker.resume()
    assert refusals.split() == ["refused"] * 2
    assert service.result(run) == undisturbed
    assert outcomes(service, run) == ["lost", "finished"]


def suspend_in_mid_checkpoint(worker, staging):
    """Says whether it caught one that lacks its manifest. If not, the worker goes on."""
    for folder in (folder for _ in range(500) for folder in staging.glob("step-*")):
        worker.suspend()
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED, pause=0.01)
        if folder.exists() and not (folder / "manifest.json").exists():
            return True
        worker.resume()
    return False


def test_a_kill_in_mid_checkpoint(service, undisturbed):
    with held():
        run = service.submit(*LONG, "checkpoint.every=1")
        worker = worker_of(service.reach_checkpoint(run))
        staging = service.home.staging(run, 1)
        eventually(lambda: suspend_in_mid_checkpoint(worker, staging), pause=0)
        worker.kill()
    assert service.result(run) == undisturbed
    assert not staging.exists()


def test_pause_loses_no_step_and_a_damaged_checkpoint_gives_way_to_the_one_before(service, undisturbed):
    with held():
        run = service.submit(*LONG)
        service.reach_checkpoint(run)
        service.client.pause(run)
        paused = service.until(run, lambda r: r.state == "paused")
    folder = CheckpointFolder(service.home.checkpoints(run))
    newest, before = folder.steps()
    assert newest == paused.step < LONG_STEPS
    damage(folder.path(newest) / "optimizer.safetensors")
    service.cli("resume", run)
    assert service.result(run) == undisturbed
    assert service.client.show(run).history[1].first_step == before
    assert f"step {newest} is damaged" in service.log(run)

    damage(folder.path(LONG_STEPS) / "model.safetensors")
    assert "damaged" in service.cli("export", run, service.folder / "never", code=1).stderr
    service.cli("retry", run)
    assert service.result(run) == undisturbed


def test_preemption_loses_no_step(service, undisturbed):
    service.client.change_settings(min_run_seconds=0)
    with held():
        victim = service.submit(*LONG, "priority=low")
        service.reach(victim, 1)
        urgent = service.finish(service.submit("resources.cpus=2"))
    assert service.result(victim) == undisturbed
    first, second = service.client.show(victim).history
    assert first.outcome == "yielded"
    assert urgent.id in first.detail
    assert service.log(victim).count(f"step {second.first_step + 1}/{LONG_STEPS}") == 1


def test_killed_parts_of_the_service_do_not_even_restart_the_run(service, undisturbed):
    with held():
        run = service.submit(*LONG)
        service.reach_checkpoint(run)
        for title in ("ray::Scheduler", "ray::Recorder", "ray::CacheActor", "raytrain.server.serving"):
            (part,) = service.processes(title)
            part.kill()
    assert service.result(run) == undisturbed
    assert outcomes(service, run) == ["finished"]


def test_the_watchdog_ends_a_hung_step(service, undisturbed):
    with held():
        run = service.submit(*LONG)
        worker = worker_of(service.reach_checkpoint(run))
        worker.suspend()
    service.client.change_settings(hang_seconds=2)
    restarted = service.until(run, lambda r: r.history[0].outcome)
    service.client.change_settings(hang_seconds=900)
    assert "hung" in restarted.history[0].detail
    assert service.result(run) == undisturbed
    eventually(lambda: not is_alive(worker))


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_global_batch(service):
    big = (
        "train.steps=2",
        "train.seq_len=256",
        "train.batch_size=16",
        "model.vocab=20000",
        "data.validation=0",
        "train.fused_loss=false",
    )
    worker = worker_of(service.finish(service.submit()))  # the next run gets this warm one
    limit = worker.memory_info().vms + 500 * 2**20
    worker.rlimit(resource.RLIMIT_AS, (limit, limit))
    run = service.finish(service.submit(*big, "train.micro_batch_size=16"))
    assert [attempt.outcome for attempt in run.history] == ["out_of_memory", "finished"]
    assert (run.spec["train"]["micro_batch_size"], run.tokens) == (8, 2 * 16 * 256)


def test_killing_the_cache_actor_in_mid_build_changes_no_batch(service):
    write_corpus(service.folder / "large.txt", count=100_000, seed=5)
    changes = ("data.sources=[large.txt]", "data.tokenizer={train: 300}")

    def entry():
        return next((each for each in service.client.cache() if each.source.endswith("large.txt")), None)

    run = service.submit(*changes)
    (actor,) = service.processes("ray::CacheActor")
    eventually(lambda: (found := entry()) and found.shards >= 2, pause=0.02)
    actor.kill()
    assert entry().state == "building"
    interrupted = service.result(run)
    assert entry().shards_built == entry().shards  # it went on from its finished shards
    service.client.remove_cache_entry(entry().key)
    assert service.result(service.submit(*changes)) == interrupted


def test_leaked_workers_and_placement_groups_are_removed_and_those_of_others_stay(service):
    left = service.in_ray(
        f"""
import pathlib, time
from raytrain.home import Home
from raytrain.runtime.scheduler.gc import group_tag
from ray.util import placement_group, placement_group_table, list_named_actors
Idle = ray.remote(num_cpus=0)(type("Idle", (), dict()))
leaked, other = (Idle.options(name=name).remote() for name in ("trainer-leaked", "other"))
mark = group_tag(Home(pathlib.Path({str(service.home.root)!r})), "trainer-gone")
groups = [placement_group([dict(memory=size)]) for size in (mark, 2**21)]
while "trainer-leaked" in list_named_actors() or placement_group_table(groups[0])["state"] != "REMOVED":
    time.sleep(0.2)
print("other" in list_named_actors(), placement_group_table(groups[1])["state"])
"""
    )
    assert left == "True CREATED"
