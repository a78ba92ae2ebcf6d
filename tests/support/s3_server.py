"""A real S3 server, SeaweedFS, that can be killed and started again on the same data."""

import json
import subprocess

from pyarrow import fs

from tests.support.ports import free_port
from tests.support.service import eventually


class S3Server:
    def __init__(self, folder, bucket):
        self.folder, self.bucket, port = folder, bucket, free_port()
        folder.mkdir(exist_ok=True)
        identity = {
            "name": "test",
            "credentials": [{"accessKey": "key", "secretKey": "s3cr3t"}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self._command = [
            *("weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", *ports),
            *("-master.telemetry=false", "-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}"),
            "-master.peers=none",  # or it waits 15 s before it elects itself
            *("-s3.port.iceberg=0", f"-s3.config={folder}/s3.json"),
        ]
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "s3cr3t",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.files = fs.S3FileSystem(
            access_key="key",
            secret_key="s3cr3t",
            region="us-east-1",
            endpoint_override=self.env["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)
        eventually(self._is_up)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            self.files.create_dir(self.bucket)
            with self.files.open_output_stream(f"{self.bucket}/probe") as file:
                file.write(b"x")
        except OSError:
            return False
        return True
