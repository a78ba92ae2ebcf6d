"""A service whose disk is lost, with its archive in a real S3 server."""

import shutil

import psutil
from pyarrow import fs

from raytrain.runtime.service.processes import kill_marked
from tests.support.s3_server import S3Server
from tests.support.service import LONG, Service, eventually, held
from tests.support.tools import needs

pytestmark = needs("weed")
UP = ("--cpus", 2, "--gpus", 0, "--archive", "s3://lab/raytrain")
LARGE = ("model={layers: 2, hidden: 512}", "train.steps=2", "train.sample_tokens=0", "data.validation=0")


def test_nothing_is_lost_to_an_outage_in_mid_upload_or_with_the_home(tmp_path, undisturbed):
    with S3Server(tmp_path / "s3", "lab") as s3, Service(tmp_path, env=s3.env) as service:
        token = service.json("user", "add", "ann")["token"]
        service.up(*UP)
        results = {(first := service.submit()): service.result(first)}

        def storage():
            return service.client.status().storage

        def archived(run):
            found = s3.files.get_file_info(fs.FileSelector(f"lab/raytrain/runs/{run}", True, True))
            return [info.base_name for info in found if info.is_file]

        eventually(lambda: not storage().pending_runs)
        large = service.submit(*LARGE)
        eventually(lambda: "model.safetensors" in archived(large), pause=0.02)
        s3.kill()
        results[large] = service.result(large)
        assert "cannot be used" in eventually(lambda: storage().warning)
        assert storage().pending_runs == 1
        s3.start()
        eventually(lambda: not storage().pending_runs and not storage().warning)

        with held():
            running = service.submit(*LONG)
            eventually(lambda: "manifest.json" in archived(running))
            eventually(lambda: any("entry" in name for name in archived(running)))
            service.client.pause(running)
            service.until(running, lambda run: run.state == "paused")
            eventually(lambda: not storage().pending_runs)
            service.client.resume(running)
            worker = service.until(running, lambda run: run.state == "running" and run.workers).workers[0]
            psutil.Process(worker.pid).suspend()  # so that the archive can catch up
        eventually(lambda: not storage().pending_runs)
        kill_marked(service.home.last_service().mark)
        shutil.rmtree(service.home.root)

        service.up(*UP)
        assert storage().restored_runs == 3
        assert not storage().damaged
        assert {run: service.result(run) for run in results} == results
        assert service.result(running) == undisturbed
        assert service.client.show(running).history[-1].first_step > 0
        assert type(service.client)(service.client.url, token).identity().name == "ann"
        assert "s3cr3t" not in service.home.service_log.read_text()

        eventually(lambda: not storage().pending_runs)
        s3.kill()
        service.finish(service.submit())
        assert "the archive lacks the newest state of 1 run" in service.cli("down").stderr
