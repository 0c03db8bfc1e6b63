"""Real S3 and GCS servers on loopback, for tests and for the tools."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

KEY, SECRET = "testkey", "testsecret"
_NOWHERE = "http://127.0.0.1:1"

# With these, no client looks for credentials or a service anywhere but on this machine.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": _NOWHERE,
    "STORAGE_EMULATOR_HOST": _NOWHERE,
    "FSSPEC_GCS_TOKEN": "anon",
    "FSSPEC_GS_TOKEN": "anon",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
}


def stay_offline():
    """Sets OFFLINE for this process and its children. Call it before any client starts."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        os.environ.pop(name, None)
    os.environ.update(OFFLINE)
    if "fsspec" in sys.modules:  # It reads its variables once, on import.
        config = sys.modules["fsspec"].config
        config.set_conf_env(config.conf)


@dataclasses.dataclass(frozen=True)
class Bucket:
    """An empty bucket. Clients find it through `environment` or through `options`."""

    url: str
    endpoint: str

    @property
    def is_s3(self):
        return self.url.startswith("s3://")

    @property
    def environment(self):
        return {"AWS_ENDPOINT_URL" if self.is_s3 else "STORAGE_EMULATOR_HOST": self.endpoint}

    @property
    def options(self):
        credentials = {"key": KEY, "secret": SECRET} if self.is_s3 else {"token": "anon"}
        return {**credentials, "endpoint_url": self.endpoint}

    def filesystem(self):
        """A plain fsspec client, for looking at the bucket without the code under test."""
        import fsspec

        return fsspec.url_to_fs(self.url, use_listings_cache=False, **self.options)[0]

    def sizes(self, prefix=""):
        """The size of each object under `prefix`, by its path."""
        found = self.filesystem().find(f"{self.url}/{prefix}", detail=True)
        return {name: details["size"] for name, details in found.items()}

    def empty(self):
        for name in self.sizes():
            self.filesystem().rm_file(name)

    def upload(self, folder, prefix=""):
        """Copies a local folder's files under `prefix`."""
        for file in Path(folder).rglob("*"):
            if file.is_file():
                data = file.read_bytes()
                name = f"{self.url}/{Path(prefix, file.relative_to(folder)).as_posix()}"
                # The GCS emulator drops a last "\r" unless the upload is a resumable one.
                options = {} if self.is_s3 else {"chunksize": max(len(data), 1)}
                self.filesystem().pipe_file(name, data, **options)


@dataclasses.dataclass(frozen=True)
class Server:
    scheme: str
    endpoint: str

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        if self.scheme == "s3":
            import boto3

            boto3.client("s3", endpoint_url=self.endpoint).create_bucket(Bucket=name)
        else:
            request = urllib.request.Request(
                f"{self.endpoint}/storage/v1/b?project=test",
                json.dumps({"name": name}).encode(),
                {"Content-Type": "application/json"},
            )
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return Bucket(f"{self.scheme}://{name}", self.endpoint)


def is_installed(kind):
    return kind != "minio" or shutil.which("minio") is not None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serve(kind):
    """Runs "minio" (from PATH), "moto" or "gcs", and yields it as a Server."""
    stay_offline()
    port = str(free_port())
    commands = {
        "minio": ["minio", "server", "data", "--address", f"127.0.0.1:{port}", "--quiet"],
        "moto": [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port],
        "gcs": [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1"],
    }
    commands["gcs"] += ["--port", port, "--in-memory", "-q"]
    environment = {
        **os.environ,
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    server = Server("gs" if kind == "gcs" else "s3", f"http://127.0.0.1:{port}")
    with tempfile.TemporaryDirectory(prefix=f"{kind}-") as folder:
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                commands[kind], cwd=folder, env=environment, stdout=output, stderr=output
            )
        try:
            _wait_until_usable(server, int(port), process, log)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_until_usable(server, port, process, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            server.new_bucket()
            return
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}") from error
            time.sleep(0.1)
