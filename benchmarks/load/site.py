"""A real service in a home of its own, with a tiny spec."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raytrain import Client
from raytrain.home import Home, Service
from raytrain.runtime.service import launcher
from raytrain.runtime.service.processes import marked

MB = 10**6
_PARTS = {
    "ray::Trainer": "workers",
    "ray::Scheduler": "scheduler",
    "ray::Recorder": "recorder",
    "ray::CacheActor": "token cache",
    "raytrain.server.serving": "API",
    "raytrain.runtime.service.supervisor": "supervisor",
}


@dataclass(frozen=True)
class Site:
    home: Home
    service: Service
    admin: Client
    spec: Path

    def megabytes(self) -> Counter[str]:
        """Of each part. It is the proportional set size, so a shared page counts once."""
        held = Counter[str]()
        for process in marked(self.service.mark):
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                part = next((name for sign, name in _PARTS.items() if sign in command), "Ray")
                held[part] += process.memory_full_info().pss // MB
        return held


@contextmanager
def running_site(cpus: int) -> Iterator[Site]:
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder, "home"))
        data = Path(folder, "data")
        data.mkdir()
        (data / "corpus.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(20_000)))
        values = {
            "model": {"layers": 1, "hidden": 32, "heads": 2, "ffn": 64},
            "data": {"sources": ["corpus.txt"], "tokenizer": "bytes"},
            "train": {"steps": 20, "seq_len": 32, "batch_size": 4},
            "resources": {"gpu": 0, "cpus": 1},
        }
        (data / "tiny.yaml").write_text(json.dumps(values))
        service, _ = launcher.start(home, launcher.Options(cpus=cpus, gpus=0))
        try:
            admin = Client(service.url, home.token)
            admin.change_settings(allowed=[str(data)])
            yield Site(home, service, admin, data / "tiny.yaml")
        finally:
            launcher.stop(home)
