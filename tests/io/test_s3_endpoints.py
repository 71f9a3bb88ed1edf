"""S3's requests go only where they were told to, and stores' differences do no harm. Every address is loopback."""

import shutil
import subprocess

import numpy as np
import pytest
from object_store import KEY, MINIO, SECRET, Proxy, Server
from support import files_in, overrides

from dlio_benchmark.activity import Activity
from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.storage import open_storage, s3_client
from dlio_benchmark.io.storage.s3_client import Endpoints, find_endpoints


def on_s3(folder, **more):
    return {"storage.storage_type": "s3", "checkpoint.checkpoint_folder": folder, **more}


def test_each_source_wins_over_those_after_it(bucket, monkeypatch, tmp_path):
    (tmp_path / "list").write_text("# the rack\r\nhttp://127.0.0.3 # its first\r\n\r\n")
    sources = [
        ("S3_ENDPOINT", "http://127.0.0.1", [1]),
        ("AWS_ENDPOINT_URL", "http://127.0.0.2", [2]),
        ("S3_ENDPOINT_FILE", str(tmp_path / "list"), [3]),
        ("S3_ENDPOINT_TEMPLATE", "http://127.0.0.{9...10}", [9, 10]),
        ("S3_ENDPOINT_URIS", "http://127.0.0.5, http://127.0.0.6", [5, 6]),
    ]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for count, (name, value, numbers) in enumerate(sources):
        monkeypatch.setenv(name, value)
        found = find_endpoints(StorageSettings())
        assert (found.urls, len(found.notices)) == (tuple(f"http://127.0.0.{number}" for number in numbers), count)
    assert Endpoints().or_stronger(found) == found
    assert find_endpoints(StorageSettings(storage_options={"endpoint_url": "http://[::1]"})).urls == ("http://[::1]",)


def test_the_endpoint_is_printed_and_a_disagreement_warned_of(runner, bucket, s3_server):
    variables = {"S3_ENDPOINT_TEMPLATE": s3_server.endpoint, "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    done = runner.checkpoints(settings=on_s3(bucket.url, **{"run.scale": 0.01}), env=variables)
    assert "AWS_ENDPOINT_URL" in done.warnings["endpoints_disagree"]
    assert done.err.startswith(f"S3 endpoint: {s3_server.endpoint} (from S3_ENDPOINT_TEMPLATE)")


def test_a_misspelt_option_is_refused_before_anything_goes_astray(runner, bucket):
    runner.checkpoints(settings=on_s3(bucket.url, **{"storage.storage_options.endpoint": "127.0.0.1"})).error(2)
    assert not bucket.objects()
    with pytest.raises(InputError, match="regoin"):
        keys = on_s3(bucket.url, **{"storage.storage_options.regoin": "north"})
        read_request("", ["workload=llama3_8b", *overrides(keys)], None)


@pytest.mark.parametrize(("root", "folder"), [("bucket", "gs://b/p"), ("az://b", "p")])
def test_another_kind_of_store_is_refused(bucket, root, folder):
    with pytest.raises(InputError, match="not in a store that speaks S3"):
        open_storage(StorageSettings("s3", root), folder, Activity())


def test_a_file_url_is_a_folder(runner, bucket):
    keys = {"storage.storage_root": bucket.name, "run.scale": 0.01}
    assert runner.checkpoints(settings=on_s3(f"file://{runner.data}", **keys)).status == 0
    assert files_in(runner.data) and not bucket.objects()


def test_a_minute_of_slow_down_is_ridden_out_without_listing_uploads(bucket, s3_server, monkeypatch):
    with Proxy(s3_server, (r"POST .*\?uploads", "503", 999), ("HEAD", "odd tag", 9)) as proxy:
        storage = open_storage(StorageSettings("s3", endpoint_uris=(proxy.endpoint,)), bucket.url, Activity())
        waited = []

        def wait(seconds):
            waited.append(seconds)
            proxy.faults[0][2] = int(sum(waited) < 60) * 999

        monkeypatch.setattr(s3_client.time, "sleep", wait)
        writer = storage.create_whole("object", 4096)
        writer.write_at(0, np.zeros(4096, np.uint8))
        writer.commit(True)
    assert sum(waited) >= 60 and list(bucket.objects().values()) == [4096]
    assert not any(request.startswith("GET") and "uploads" in request for request in proxy.seen)


@pytest.mark.slow
@pytest.mark.skipif(not MINIO or not shutil.which("openssl"), reason="it needs MinIO and openssl")
def test_a_store_behind_tls_needs_its_certificate(runner, bucket, tmp_path):
    (certificates := tmp_path / "store/.minio/certs").mkdir(parents=True)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", "private.key", "-out", "public.crt"], cwd=certificates, check=True)
    (tmp_path / "store/data/bucket").mkdir(parents=True)
    with Server(tmp_path / "store", tls=True) as server:
        keys = on_s3("s3://bucket/p", **{"storage.storage_options.access_key_id": KEY})
        keys["storage.storage_options.secret_access_key"] = SECRET
        runner.checkpoints(settings=keys, env=server.environment).error(2, "not trusted")
        trusting = server.environment | {"AWS_CA_BUNDLE": str(certificates / "public.crt")}
        assert runner.checkpoints(settings=keys, env=trusting).summary["checkpointing"]["load"]["verified"]
