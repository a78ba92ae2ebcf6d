"""A filtered, sorted page among 10,000 runs, through the API."""

import random
import tempfile
import time
from functools import partial
from pathlib import Path

from fastapi.testclient import TestClient

from benchmarks.speed.rounds import alternate, ratios, spread
from raytrain.control.fitting.resources import job_size
from raytrain.home import Home
from raytrain.server.app import create_app
from raytrain.spec import parse_spec
from raytrain.store import Store
from raytrain.types.status import MachineType

RUNS = 10_000
SEARCHES = {
    "the newest 50": {},
    "by a tag and a setting, sorted by a result": {
        "tag": "a",
        "where": "optimizer.lr>1e-3",
        "sort": "val_loss",
    },
    "by words and two settings, sorted by a third": {
        "text": "study",
        "where": ["optimizer.lr>1e-4", "train.seed<9000"],
        "sort": "-optimizer.weight_decay",
        "column": ["optimizer.lr", "val_bpb", "seconds"],
    },
    "sorted by a metric of the curve": {"sort": "val_bpb"},
}


def fill(store: Store) -> None:
    rng = random.Random(0)
    machines = [MachineType(4, 0, None, None, 1)]
    with store.transaction():
        for number in range(RUNS):
            values = {"data": {"sources": ["/corpus.txt"]}, "train": {"steps": 100, "seed": number}}
            values["optimizer"] = {"lr": 10 ** rng.uniform(-4, -2), "weight_decay": rng.random()}
            spec = parse_spec(values | {"name": f"study-{number}", "tags": [rng.choice("abc")]})
            run = store.runs.create(spec.to_json(), job_size(spec, machines), "ann", None)
            loss = rng.uniform(2, 4)
            store.curves.add(run, [{"step": n, "val_loss": loss, "val_bpb": loss / 3} for n in range(1, 11)])
            store._db.write("UPDATE runs SET val_loss = ? WHERE id = ?", loss, run)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder))
        home.create()
        fill(Store(home.store_file))
        api = TestClient(create_app(home), headers={"Authorization": f"Bearer {home.token}"})

        def seconds_for(query: dict[str, object]) -> float:
            began = time.perf_counter()
            assert len(api.get("/api/v1/runs:search", params=query | {"limit": 50}).json()["runs"]) == 50
            return time.perf_counter() - began

        seconds = alternate({name: partial(seconds_for, query) for name, query in SEARCHES.items()}, 9)
    for name, each in seconds.items():
        print(f"{name}: {spread(each, '.3f')} s, {ratios(each, seconds['the newest 50'])} of the first")


if __name__ == "__main__":
    main()
