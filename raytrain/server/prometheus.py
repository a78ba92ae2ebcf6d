"""/metrics. Every value is read from the store at the scrape, so none is stale."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from raytrain.data.index import CacheIndex
from raytrain.metrics import CATALOGUE
from raytrain.runs import State
from raytrain.status import ClusterView
from raytrain.store import Store

RUN_LABELS = ["run", "name", "owner"]


class StoreCollector(Collector):
    def __init__(self, store: Store, index: CacheIndex) -> None:
        self._store, self._index = store, index

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._store.snapshot():
            families = [*self._queue(), *self._workers(), *self._running_runs()]
        yield from families
        cached = sum(entry.file_bytes for entry in self._index.summaries())
        yield GaugeMetricFamily("raytrain_cache_bytes", "The size of the token cache", cached)

    def _queue(self) -> Iterator[GaugeMetricFamily]:
        counts = self._store.views.counts()
        runs = GaugeMetricFamily("raytrain_runs", "Runs in each state", labels=["state"])
        for state, count in counts.items():
            runs.add_metric([state.value], count)
        yield runs
        yield GaugeMetricFamily("raytrain_queue_length", "Runs that wait for a worker", counts[State.QUEUED])

    def _workers(self) -> Iterator[GaugeMetricFamily]:
        labels = ["node", "host", "device"]
        capacity = GaugeMetricFamily("raytrain_worker_capacity", "Cores, or 1 for a GPU", labels=labels)
        allocated = GaugeMetricFamily("raytrain_worker_allocated", "The part that runs hold", labels=labels)
        for worker in (self._store.cluster.view() or ClusterView()).workers:
            capacity.add_metric([worker.node, worker.host, worker.device], worker.capacity)
            allocated.add_metric([worker.node, worker.host, worker.device], worker.allocated)
        yield from (capacity, allocated)

    def _running_runs(self) -> Iterator[GaugeMetricFamily]:
        """Only running runs have series, which bounds their number. History is in the store."""
        history, latest = self._store.history, []
        for run in self._store.views.search([State.RUNNING]):
            record = history.last_record(run.id, "val_loss") | history.last_record(run.id)
            latest.append(([run.id, run.name, run.owner], record | {"step": run.step, "tokens": run.tokens}))
        for metric in CATALOGUE:
            if metric.gauge:
                help_text = f"{metric.meaning} ({metric.unit})" if metric.unit else metric.meaning
                family = GaugeMetricFamily(metric.gauge, help_text, labels=RUN_LABELS)
                for labels, record in latest:
                    if metric.name in record:
                        value = record[metric.name]
                        family.add_metric(labels, float("nan") if value is None else value)
                yield family
