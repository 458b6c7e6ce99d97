"""SeaweedFS's S3 on loopback, behind a relay that delays each request as a real bucket does."""

import contextlib
import fcntl
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

from benchmarks.inputs import MissingInputError

HOST, BUCKET, DELAY = "127.0.0.1", "bench", 0.03
KEY, SECRET = "made-up-key", "made-up-secret"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(weed, folder):
    """Gives the server's S3 port."""
    identity = {"name": "bench", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    flags = dict(zip(names, ports, strict=True))
    flags |= {"dir": folder, "ip": HOST, "ip.bind": HOST, "master.telemetry": "false", "s3": "true"}
    flags |= {"s3.config": folder / "s3.json", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 1024, "volume.max": 32}
    flags |= {f"{part}.localSocket": f"{part}.sock" for part in ("s3", "filer")}
    command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
        try:
            yield flags["s3.port"]
        finally:
            server.kill()
            for port in ports:  # It has no option to put these elsewhere.
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


def relay(listener, port, sent):
    """For requests with no body. Answers pass inside the kernel, so that the relay takes little of the CPU."""

    def requests(client, server):
        with contextlib.suppress(OSError):
            while request := client.recv(1 << 16):
                time.sleep(DELAY)
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)

    def answers(client, server):
        source, sink = os.pipe()
        with contextlib.suppress(OSError), client, server, os.fdopen(source), os.fdopen(sink, "w"):
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 1 << 20)
            while size := os.splice(server.fileno(), sink, 1 << 20):
                with sent.get_lock():
                    sent.value += size
                while size:
                    size -= os.splice(source, client.fileno(), size)

    while True:
        ends = listener.accept()[0], socket.create_connection((HOST, port))
        for end, work in zip(ends, (requests, answers), strict=True):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=work, args=ends, daemon=True).start()


class Bucket:
    """`sent.value` counts the bytes that have been downloaded."""

    def __init__(self, port):
        import boto3

        self.sent = multiprocessing.get_context("fork").Value("q")
        self._client = boto3.client("s3", endpoint_url=f"http://{HOST}:{port}")
        for _ in range(120):
            with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)):
                break
            time.sleep(0.5)
        self._client.create_bucket(Bucket=BUCKET)

    def upload(self, folder):
        """Copies a folder, with no delay, and gives its URL."""
        for path in folder.rglob("*"):
            if path.is_file():
                key = f"{folder.name}/{path.relative_to(folder)}"
                self._client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())
        return f"s3://{BUCKET}/{folder.name}"


@contextlib.contextmanager
def serving(folder):
    """A `Bucket`. Meanwhile new processes find the relay, and made-up credentials, in the environment."""
    if not (weed := os.environ.get("WEED") or shutil.which("weed")):
        raise MissingInputError("SeaweedFS is missing; install seaweedfs from conda-forge, and set WEED to its weed")
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((HOST, 0), backlog=256))
        endpoint = f"http://{HOST}:{listener.getsockname()[1]}"
        settings = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL"), endpoint)
        settings |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        settings |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
        settings |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": HOST, "NO_PROXY": HOST}
        stack.enter_context(mock.patch.dict(os.environ, settings))
        port = stack.enter_context(running(weed, folder))
        bucket = Bucket(port)
        delaying = multiprocessing.get_context("fork").Process(target=relay, args=(listener, port, bucket.sent))
        delaying.start()
        stack.callback(delaying.kill)
        yield bucket
