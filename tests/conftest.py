import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import Finished, Runner

settings.register_profile(
    "project", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("project")

for line in Path(__file__).with_name("one-host.env").read_text().splitlines():
    if not line.startswith("#"):
        os.environ.setdefault(*line.split("=", 1))
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # or else hosts in namespaces would pass for pods on one node
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.fixture
def runner(tmp_path):
    runner = Runner(tmp_path)
    yield runner
    runner.kill_all()
    shutil.rmtree(runner.data, ignore_errors=True)


@pytest.fixture
def disk(tmp_path):
    """The test's folder, if it is on a real disk."""
    kind = subprocess.run(["stat", "-fc", "%T", tmp_path], capture_output=True, text=True).stdout.strip()
    if kind in ("tmpfs", "ramfs"):
        pytest.skip("the temporary folder is in memory; set TMPDIR to a disk")
    return tmp_path


@pytest.fixture
def tmpfs(runner):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
        runner.kill_all()  # a live job would renew its lease here


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    from namespaces import Network

    network = Network(tmp_path_factory.mktemp("network"))
    try:
        network.build()
        yield network
    finally:
        network.remove()


@pytest.fixture
def dlio(tmp_path, monkeypatch, capsys):
    """The `dlio` program, run in this process: for the commands that start no MPI."""
    from dlio_benchmark.cli.dlio import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dlio", *map(str, arguments)])
        status = main()
        return Finished(status, *capsys.readouterr(), tmp_path / "no results")

    return run


@pytest.fixture
def accept(dlio, tmp_path):
    """`dlio accept --json`, with that text as its spec."""

    def run(spec, *words):
        (tmp_path / "spec.yaml").write_text(spec)
        return dlio("accept", *words, "--spec", "spec.yaml", "--json")

    return run


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from object_store import Server

    with Server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket, with this process and its children pointed at the server on loopback, and nowhere else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_")) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    bucket = s3_server.new_bucket()
    yield bucket
    bucket.abort_uploads()  # MinIO would list them in every other bucket too
