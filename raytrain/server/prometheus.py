"""/metrics. Every value is read from the store at the scrape, so none is stale."""

import math
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from raytrain.control.accounts.privacy import Viewer
from raytrain.control.runs.overview import cache_entries
from raytrain.control.upkeep.health import health_of_loops
from raytrain.data.cache.index import CacheIndex
from raytrain.home import Home
from raytrain.metrics import OF_A_RUN, OF_A_WORKER, Metric, Record, is_custom
from raytrain.store import Store
from raytrain.types.lifecycle import State
from raytrain.types.runs import Outcome
from raytrain.types.status import ClusterView

RUN_LABELS = ["run", "name", "owner"]
MAX_CACHE_ENTRIES = 50
Row = tuple[Sequence[str], float | None]


def _family(name: str, meaning: str, labels: Sequence[str], rows: Iterable[Row]) -> Family:
    """A row without a value has no series."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"raytrain_{name}", meaning, labels=labels)
    for values, value in rows:
        if value is not None:
            family.add_metric(values, value)
    return family


def _single(name: str, meaning: str, value: float | None) -> Family:
    return _family(name, meaning, (), [((), value)])


def _of_records(
    prefix: str, metrics: Sequence[Metric], labels: list[str], records: list[tuple[list[str], Record]]
) -> Iterator[Family]:
    for metric in metrics:
        rows = [(names, record[metric.name]) for names, record in records if metric.name in record]
        scaled = [(names, math.nan if value is None else value * metric.scale) for names, value in rows]
        yield _family(f"{prefix}_{metric.series}", metric.meaning, labels, scaled)


class StoreCollector(Collector):
    def __init__(self, home: Home, store: Store, index: CacheIndex, seen: Viewer) -> None:
        self._home = home
        self._store = store
        self._index = index
        self._seen = seen

    def collect(self) -> Iterator[Family]:
        with self._store.snapshot():
            parts = self._queue(), self._counters(), self._machines(), self._running_runs(), self._cache()
            families = [family for part in parts for family in part]
        yield from (*families, *self._loops())

    def _loops(self) -> Iterator[Family]:
        loops = health_of_loops(self._home)
        for name, meaning, values in (
            (
                "loop_stalled",
                "1 while a loop of the service is stalled",
                [each.state == "stalled" for each in loops],
            ),
            ("loop_silent_seconds", "Since its last heartbeat", [each.silent_seconds for each in loops]),
            ("loop_restarts_total", "Its restarts after a stall", [each.restarts for each in loops]),
        ):
            yield _family(name, meaning, ["loop"], zip(([each.name] for each in loops), values, strict=True))

    def _queue(self) -> Iterator[Family]:
        counts = self._store.views.counts()
        since = self._store.queue.oldest_wait()
        yield _family("runs", "Runs in each state", ["state"], (([s], n) for s, n in counts.items()))
        yield _single("queue_length", "Runs that wait for a worker", counts[State.QUEUED])
        waiting = self._store.queue.waiting_for_gpus()
        yield _single("queue_gpu_length", "Runs that wait for a GPU", waiting)
        yield _single(
            "queue_longest_wait_seconds",
            "The longest wait of a run that waits now",
            since and time.time() - since,
        )

    def _counters(self) -> Iterator[Family]:
        counted = self._store.counters.all()

        def by(label: str, values: Iterable[str]) -> list[Row]:
            return [([value], counted.get(f"{label}:{value}", 0)) for value in values]

        waits = int(counted.get("starts", 0)), counted.get("waited_seconds", 0)
        yield SummaryMetricFamily("raytrain_queue_wait_seconds", "The wait for a first start", *waits)
        yield _family("attempts_total", "Attempts that ended", ["outcome"], by("outcome", Outcome))
        ended = by("state", (state for state in State if state.is_final))
        yield _family("runs_ended_total", "Runs that ended", ["state"], ended)
        yield _single("runs_diverged_total", "Runs that failed with a NaN", counted.get("diverged", 0))
        yield _single("preemptions_total", "Runs that made room or were moved", counted.get("preemptions", 0))

    def _machines(self) -> Iterator[Family]:
        view = self._store.cluster.view() or ClusterView()
        labels = ["node", "host", "device"]
        places = [([each.node, each.host, each.device], each) for each in view.workers]
        usable = ((names, 0 if each.state == "drained" else each.capacity) for names, each in places)
        yield _family("worker_capacity", "Cores, or 1 for a GPU; 0 if it is drained", labels, usable)
        held = ((names, each.allocated) for names, each in places)
        yield _family("worker_allocated", "The capacity that runs hold", labels, held)
        nodes = [(["up"], len({each.node for each in view.workers}))]
        nodes.append((["coming"], sum(each.count for each in view.coming)))
        yield _family("nodes", "Nodes that can train, and those that are being added", ["state"], nodes)

    def _running_runs(self) -> Iterator[Family]:
        """Only running runs have series, which bounds their number. History is in the store."""
        curves = self._store.curves
        runs = []
        workers = []
        for run in self._seen.runs(self._store.views.search([State.RUNNING])):
            names = [run.id, run.name, run.owner]
            validated = curves.last(run.id, validated=True)
            record = {name: value for name, value in validated.items() if name.startswith("val_")}
            record |= curves.last(run.id) | {"step": run.step, "tokens": run.tokens}
            runs.append(
                (names, record | ({} if run.seconds_left is None else {"seconds_left": run.seconds_left}))
            )
            for rank, readings in self._store.attempts.readings(run.id).items():
                with suppress(IndexError):  # it has not introduced itself yet
                    worker = run.workers[rank]
                    workers.append(([*names, str(rank), worker.host, worker.device], readings))
        yield from _of_records("run", OF_A_RUN, RUN_LABELS, runs)
        own = (
            ([*names, name], math.nan if value is None else value)
            for names, record in runs
            for name, value in record.items()
            if is_custom(name)
        )
        yield _family("run_custom", "A metric that the run's own code logs", [*RUN_LABELS, "metric"], own)
        scored = (
            ([*names, score.label, metric], math.nan if value is None else value)
            for names, _ in runs
            for score in {
                e.score.label: e.score for e in self._store.scores.of(names[0]) if e.score.model == names[0]
            }.values()
            for metric, value in score.metrics.items()
        )
        yield _family(
            "run_score", "The run's newest score on a task", [*RUN_LABELS, "task", "metric"], scored
        )
        yield from _of_records("worker", OF_A_WORKER, [*RUN_LABELS, "rank", "host", "device"], workers)

    def _cache(self) -> Iterator[Family]:
        entries = self._seen.cache(cache_entries(self._store, self._index))
        disk = shutil.disk_usage(self._home.root)
        yield _single("cache_bytes", "The size of the token cache", sum(entry.bytes for entry in entries))
        yield _single(
            "cache_budget_bytes",
            "What the token cache may take",
            self._store.cluster.settings().cache_budget_bytes,
        )
        yield _single("disk_free_bytes", "Free on the disk of the service's home", disk.free)
        yield _single("disk_size_bytes", "The size of that disk", disk.total)
        newest = sorted(entries, key=lambda entry: (entry.in_use, entry.used_at))[-MAX_CACHE_ENTRIES:]
        for name, meaning, values in (
            ("tokens", "Tokens in a cache entry", [entry.tokens for entry in newest]),
            ("size_bytes", "The size of a cache entry", [entry.bytes for entry in newest]),
            ("progress_ratio", "Its part of what runs need", [e.percent and e.percent / 100 for e in newest]),
            ("hits_total", "Runs that found an entry in the cache", [entry.hits for entry in newest]),
            ("transfers_total", "Shards that went to other nodes", [entry.transfers for entry in newest]),
        ):
            rows = zip(([entry.key[:8], entry.source] for entry in newest), values, strict=True)
            yield _family(f"cache_entry_{name}", meaning, ["key", "source"], rows)
