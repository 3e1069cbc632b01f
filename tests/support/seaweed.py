"""A real S3 server for tests: SeaweedFS, with every port free and on loopback."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import s3fs

INSTALLED = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin"
KEY, SECRET = "test-key-7f3a91", "test-secret-c52e08"
_PORTS = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=INSTALLED)


def _reserve_port():
    """The server takes seconds to bind its ports. Meanwhile Linux gives this one only to who asks for its number."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved


class Seaweed:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._reserved = [_reserve_port() for _ in _PORTS]
        self.ports = [one.getsockname()[1] for one in self._reserved]
        self.port = self.ports[0]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(self.folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "none"),
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [find_weed(), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
        command += [f"{flag}={port}" for flag, port in zip(_PORTS, self.ports, strict=True)]
        command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false", "-master.peers=none"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        log = self.folder / "weed.log"
        with open(log, "wb") as output:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT)
        self.files = s3fs.S3FileSystem(
            endpoint_url=self.endpoint,
            key=KEY,
            secret=SECRET,
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}},
            use_listings_cache=False,
        )
        deadline = time.monotonic() + 60
        while True:
            try:
                if not self.files.exists("runs"):
                    self.files.mkdir("runs")
                self.files.pipe_file("runs/ready", b"ready" * 1000)
                return self
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.__exit__()
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}") from error
                time.sleep(0.1)

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        for one in self._reserved:
            one.close()
