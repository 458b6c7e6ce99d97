"""A real Ray cluster of two nodes on the loopback address."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import tokenway as tw
from tests.jobs.prepare.test_faults import write_chats
from tests.jobs.prepare.test_prepare import files_of
from tests.jobs.prepare.test_urls import assert_same_store, texts
from tests.s3_server import KEY, SECRET

CLUSTER = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
node = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1"}
node |= {"object_store_memory": 80 << 20, "include_dashboard": False}
cluster.add_node(**node), cluster.add_node(**node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # Short, since it holds Ray's sockets.
        # Without this file Ray asks the cloud providers' metadata services where it is, even with reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        only_loopback = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        env = os.environ | only_loopback | {"HOME": home, "RAY_TMPDIR": home}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as process:
            address = next(line.split()[1] for line in process.stdout if line.startswith("address"))
            assert address.startswith("127.0.0.1:")
            yield process, address, env


def test_a_worker_dies_and_the_bytes_are_a_local_runs(cluster, tmp_path, smollm):
    process, address, env = cluster
    path = write_chats(tmp_path / "chats.jsonl", 15_000)
    local = tw.prepare(path, tmp_path / "local", smollm)
    tokenizer = local.tokenizer_path
    local = tw.prepare(path, tmp_path / "again", str(tokenizer))
    command = [
        sys.executable,
        "-m",
        "tokenway",
        "prepare",
        "chats.jsonl",
        "--tokenizer",
        tokenizer,
        "--ray",
        address,
        "--no-fast",
    ]
    job = subprocess.Popen([*command, "--out", "ray"], env=env, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    nodes, is_killed = set(), False
    while job.poll() is None:
        busy = [child for child in process.children(recursive=True) if "ray::_run" in title(child)]
        nodes |= {child.ppid() for child in busy}
        if busy and not is_killed and any(tmp_path.glob("ray/.*/*.done")):
            busy[0].kill()
            is_killed = True
        time.sleep(0.02)
    assert job.returncode == 0, job.stderr.read()
    assert is_killed and len(nodes) == 2
    expected = files_of(local.path)
    expected["tokenway.json"] = expected["tokenway.json"].replace(str(path).encode(), b"chats.jsonl")
    assert files_of(tmp_path / "ray") == expected

    path.write_text(path.read_text() + "oops\n")
    failed = subprocess.run([*command[:-1], "--out", "bad"], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert "error: chats.jsonl:15001: this line is not valid JSON" in failed.stderr and "Traceback" not in failed.stderr


def test_nodes_share_nothing_but_the_bucket(cluster, s3, tmp_path, toy):
    """The credentials reach the workers with their tasks, and a compressed input through the bucket."""
    _, address, env = cluster
    contents = gzip.compress(texts(9000), 0)
    (tmp_path / "a.jsonl.gz").write_bytes(contents)
    options = json.dumps({"endpoint_url": s3.endpoint, "key": KEY, "secret": SECRET})
    arguments = ["--out", f"{s3.url}/store", "--tokenizer", toy.name, "--ray", address, "--storage-options", options]
    command = [sys.executable, "-m", "tokenway", "prepare", s3.put("a.jsonl.gz", contents), *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert s3.sent(r"partial/.*/\d+$") > len(contents) / 2
    assert_same_store(s3, "store", tw.prepare(tmp_path / "a.jsonl.gz", tmp_path / "store", toy), tmp_path)


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
