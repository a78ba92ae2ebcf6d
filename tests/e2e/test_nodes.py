"""A service that joins a cluster of several nodes."""

import socket
import sys

import pytest

from tests.support.disks import fill, small_disk
from tests.support.ray_cluster import RayCluster
from tests.support.samples import questions, write_corpus, write_records
from tests.support.service import LONG, Service, eventually, held


def nodes_of(service):
    return {worker.node for worker in service.client.status().workers}


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """The head has no cores, so every run is on a node with a cache folder of its own."""
    folder = tmp_path_factory.mktemp("nodes")
    with RayCluster() as cluster:
        cluster.start_head(cpus=0)
        with Service(folder, env=cluster.driver_env) as service:
            service.up("--ray-address", cluster.address)
            caches = {cluster.add_node(1, folder / name): folder / name for name in ("first", "second")}
            eventually(lambda: nodes_of(service) == caches.keys())
            yield cluster, service, caches
            service.clear()
            service.cli("down")
            eventually(
                lambda: not cluster.processes("ray::Trainer") and not cluster.processes("ray::Scheduler")
            )
            assert cluster.processes("gcs/gcs_server")  # it was not the service's to stop


def test_each_shard_crosses_to_each_node_once_and_nodes_share_the_scoring(joined):
    _, service, caches = joined
    write_corpus(service.folder / "wide.txt", count=20_000, seed=6)
    changes = ("data.sources=[wide.txt]", "train.steps=60")
    quiz = write_records(service.folder / "quiz.jsonl", questions(9))
    gang = service.finish(service.submit(*changes, "resources.workers=2", "eval.tasks=[quiz.jsonl]"))
    job = service.finish(service.client.evaluate(gang.id, quiz, context=1000).id)
    (by_one,) = service.client.scores(job.id).results
    by_two = [each for each in service.client.scores(gang.id).results if each.label == "quiz"][-1]
    assert not by_one.reused
    assert by_one.metrics == pytest.approx(by_two.metrics)
    assert {worker.node for worker in gang.workers} == caches.keys()
    service.finish(service.submit(*changes, "train.seed=1"))
    (entry,) = [entry for entry in service.client.cache() if entry.source.endswith("wide.txt")]
    assert entry.shards > 2
    assert entry.transfers == 2 * entry.shards
    assert [len(list(cache.glob("shards/*.arrow"))) for cache in caches.values()] == [entry.shards] * 2


def test_a_workers_full_disk_is_named_and_its_run_goes_to_another_node(joined):
    _, service, caches = joined
    full, spare = sorted(caches)  # the scheduler takes the first of two that are alike
    with small_disk(caches[full], "1m") as disk:
        fill(disk)
        moved = service.until(service.submit(), lambda run: run.state in ("paused", "succeeded"))
        assert [(each.outcome, each.workers[0].node) for each in moved.history] == [
            ("disk_full", full),
            ("finished", spare),
        ]
        service.client.drain(spare)
        paused = service.until(service.submit(), lambda run: run.state == "paused")
        assert f"the disk is full on {socket.gethostname()}, under {disk}" in paused.reason
        assert "It has no checkpoint yet" in paused.reason
        service.client.drain(spare, drained=False)
        service.client.resume(paused.id)
        assert service.finish(paused.id).workers[0].node == spare


def test_a_run_moves_off_a_drained_node(joined, undisturbed):
    _, service, _ = joined
    with held():
        run = service.submit(*LONG)
        service.client.drain(service.reach(run, 1).workers[0].node[:8])
        service.until(run, lambda current: current.history[0].outcome)
    assert service.result(run) == undisturbed
    first, second = service.client.show(run).history
    assert first.outcome == "yielded"
    assert first.workers[0].node != second.workers[0].node


def test_a_burst_adds_nodes_a_reclaimed_one_hands_over_its_run_and_all_leave(tmp_path, undisturbed):
    with RayCluster() as cluster:
        cluster.start_autoscaling_head({"CPU": 1, "GPU": 1, "object_store_memory": 200 * 2**20}, max_nodes=2)
        with Service(tmp_path, env=cluster.driver_env) as service:
            service.up("--ray-address", cluster.address).client.change_settings(warm_seconds=2)
            assert (
                "can have 2 at most"
                in service.cli("submit", service.spec, "resources={workers: 3}", code=2).stderr
            )
            assert not nodes_of(service)
            with held():
                long = service.submit(*LONG, "resources={gpu: 1}")
                burst = [service.submit("resources={gpu: 1}", f"train.seed={seed}") for seed in range(3)]
                assert eventually(lambda: service.client.status().coming)[0].kind == "trainer"
                eventually(lambda: len(nodes_of(service)) == 2)

                worker = service.reach(long, 1).workers[0]
                cluster.run(sys.executable, "-c", _RECLAIM, cluster.address, worker.node)
                left = service.until(long, lambda run: run.history[0].outcome).history[0]
            assert "drained" in left.detail

            assert service.result(long) == undisturbed
            assert service.client.show(long).workers[0].node != worker.node
            assert all(service.finish(run) for run in burst)
            eventually(lambda: not nodes_of(service))


_RECLAIM = """
import sys, time
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as reason
deadline = int(time.time() + 120) * 1000
assert GcsClient(address=sys.argv[1]).drain_node(sys.argv[2], reason, "reclaimed", deadline)[0]
"""
