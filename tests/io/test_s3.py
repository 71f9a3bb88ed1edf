import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from object_store import KEY, SECRET, Proxy, free_port
from support import overrides, settings_of, wait_until

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings, StreamingSettings
from dlio_benchmark.errors import InputError, StorageError
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.storage.s3 import Location, S3Storage, resolve
from dlio_benchmark.io.streaming import tune
from dlio_benchmark.workloads.checkpoint.plan import make_plan

MIB = 2**20
PART = r"PUT .*optim.*partNumber=2"
COMPLETE = r"POST .*optim.*uploadId"


def on_s3(bucket, **more):
    return {
        "storage.storage_type": "s3",
        "checkpoint.checkpoint_folder": bucket.url,
        "streaming.chunk_size": "5MiB",
    } | more


@pytest.mark.parametrize(
    ("root", "folder"),
    [
        ("./", "s3://bkt/a/b/"),
        ("other", "s3://bkt/a/b"),
        ("bkt", "a/b"),
        ("bkt", "bkt/a/b"),
        ("s3://bkt/a", "./b"),
        ("./", "bkt/a/b"),
    ],
)
def test_one_resolver_for_every_spelling(root, folder):
    assert resolve(root, folder) == Location("bkt", "a/b")


@pytest.mark.parametrize(
    ("name", "ranks"), [("llama3_8b", 1), ("llama3_8b", 8), ("llama3_70b", 8), ("llama3_405b", 512), ("llama3_1t", 512)]
)
def test_parts_respect_s3s_limits_for_every_model(name, ranks):
    largest = make_plan(settings_of(name)[0], ranks)[0].largest_file_bytes
    tuning = tune(StreamingSettings(), S3Storage.traits, 64, largest)
    assert (
        tuning.chunk_bytes >= 5 * MIB
        and largest / tuning.chunk_bytes <= 10_000
        and tuning.threads * tuning.thread_bytes <= 64 * MIB
    )
    with pytest.raises(InputError, match="cannot hold one chunk or part"):
        tune(StreamingSettings(memory_limit=4 * MIB), S3Storage.traits, 1, largest)
    with pytest.raises(InputError, match="needs parts of"):
        tune(StreamingSettings(chunk_size=MIB), S3Storage.traits, 1, largest)


@pytest.mark.slow
def test_a_write_only_job_and_a_later_read_with_full_verification(runner, bucket):
    write = runner.checkpoints(2, 0, on_s3(bucket), ranks=2)
    stored = {key: size for key, size in bucket.objects().items() if key.endswith(".pt")}
    assert (len(stored), sum(stored.values())) == (8, 2 * write.summary["checkpointing"]["size_bytes"])
    as_mlpstorage = {"storage.storage_root": bucket.name, "checkpoint.checkpoint_folder": f"{bucket.name}/pre fix"}
    as_mlpstorage |= {"storage.s3_force_path_style": "true", "streaming.verify": "full"}
    read = runner.checkpoints(0, 2, on_s3(bucket, **as_mlpstorage), ranks=2)
    assert read.summary["checkpointing"]["load"]["verification"] == "full" and read.summary["retries"] == 0
    assert runner.dlio("verify", bucket.url).status == 0

    key = max(stored, key=stored.get)
    bucket.api.put_object(Bucket=bucket.name, Key=key, Body=bytes(stored[key]))
    runner.checkpoints(0, 2, on_s3(bucket), ranks=2).error(1, key, "found zeros")


@pytest.mark.slow
def test_training_and_the_bandwidth_probe(runner, bucket):
    settings = {"storage.storage_type": "s3", "storage.storage_root": bucket.name, "dataset.data_folder": "data"}
    done = runner.training(settings | {"dataset.keep_files": False}, generate=True, ranks=2)
    assert done.summary["training"]["verified"] and done.summary["training"]["train"]["steps"] == 3
    settings |= {"bandwidth.block_size": "10m", "bandwidth.transfer_size": "5m", "bandwidth.iterations": 1}

    def probe(**more):
        return runner.benchmark("workload=large_reads", *overrides(settings | more))

    assert probe(**{"bandwidth.write": True}).summary["bandwidth"]["read"]["verified"]
    assert (
        probe(**{"bandwidth.transfer_size": "1m", "bandwidth.random": True}).summary["bandwidth"]["read"]["io_calls"]
        == 10
    )
    probe(**{"bandwidth.file_per_process": False}).error(2, "cannot be shared")
    probe(**{"bandwidth.write": True, "bandwidth.transfer_size": "1m"}).error(2, "5 MiB or more")
    assert bucket.objects() == {}


@pytest.mark.slow
def test_passing_faults_are_retried_and_counted(runner, bucket, s3_server):
    faults = [
        (PART, "503", 2),
        (PART, "reset", 1),
        (COMPLETE, "lose the answer", 1),
        (r"POST .*optim.*\?uploads", "lose the answer", 1),
    ]
    faults += [("GET .*optim", "short body", 2), ("GET .*optim", "503", 1)]
    with Proxy(s3_server, *faults) as proxy:
        done = runner.checkpoints(
            settings=on_s3(bucket, **{"streaming.verify": "full", "run.scale": 0.4}),
            env={"AWS_ENDPOINT_URL": proxy.endpoint},
        )
    assert done.summary["retries"] == 8 and "retries" in done.warnings and bucket.open_uploads() == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((PART, "500", 99), "failed 8 times: the store answered 500"),
        ((r"POST .*optim.*\?uploads", "lose the answer", 99), "broke off"),
        ((COMPLETE, "drop a part", 1), "the store kept"),
    ],
)
@pytest.mark.slow
def test_lasting_faults_fail_loudly_and_leave_no_upload_open(runner, bucket, s3_server, fault, words):
    with Proxy(s3_server, fault) as proxy:
        done = runner.checkpoints(1, 0, on_s3(bucket), ranks=2, env={"AWS_ENDPOINT_URL": proxy.endpoint})
    done.error(1, words, "optim_states.pt", "save 1 of 1")
    assert bucket.open_uploads() == [] and runner.dlio("verify", bucket.url).status == 1


@pytest.mark.slow
def test_sigterm_aborts_uploads_and_clean_clears_those_of_a_killed_job(runner, bucket, s3_server, dlio):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with Proxy(s3_server, (PART, "hold", 99)) as proxy:
            job = runner.start_checkpoints(1, 0, on_s3(bucket), env={"AWS_ENDPOINT_URL": proxy.endpoint})
            wait_until(lambda: proxy.faults[0][2] < 99)
            job.process.send_signal(number)
            assert job.finish().status != 0 and len(bucket.open_uploads()) == (number == signal.SIGKILL)
    bucket.api.create_multipart_upload(Bucket=bucket.name, Key="pre fix/db.tar.20260105")
    assert "1 open upload here. Add --yes" in dlio("clean", bucket.url).out and len(bucket.open_uploads()) == 2
    assert "Aborted 1 upload" in dlio("clean", bucket.url, "--yes").out
    assert bucket.open_uploads() == ["pre fix/db.tar.20260105"] and not [
        key for key in bucket.objects() if "lease" in key
    ]


@pytest.mark.slow
def test_one_rank_lists_and_endpoints_are_spread(runner, bucket, s3_server):
    assert runner.checkpoints(1, 0, on_s3(bucket), ranks=2).status == 0
    with Proxy(s3_server, ("^(?!.*lease).*list-type", "503", 2)) as first, Proxy(s3_server) as second:
        endpoints = {"storage.endpoint_uris": f"['{first.endpoint}','{second.endpoint}']"}
        assert runner.checkpoints(0, 1, on_s3(bucket, **endpoints), ranks=2).summary["retries"] == 2
    assert any("rank_1" in request for request in second.seen) and not any(
        "rank_1" in request for request in first.seen
    )
    assert not any("list-type" in request for request in second.seen)


@pytest.mark.slow
def test_listings_are_paged_and_an_error_is_never_an_empty_list(bucket, s3_server, monkeypatch):
    storage = open_storage(StorageSettings("s3"), bucket.url, Activity())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: storage.put(f"many/{number}", b"", False), range(1005)))
    assert sorted(map(int, storage.list("many"))) == list(range(1005))
    monkeypatch.setattr("dlio_benchmark.io.storage.s3_client._FIRST_PAUSE_SECONDS", 0)
    with (
        Proxy(s3_server, ("list-type", "503", 99)) as proxy,
        pytest.raises(StorageError, match="listing failed 32 times"),
    ):
        list(open_storage(StorageSettings("s3", endpoint_uris=(proxy.endpoint,)), bucket.url, Activity()).list())


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        ({"checkpoint.checkpoint_folder": "s3://no-such-bucket/x"}, {}, "no such bucket"),
        ({}, {"AWS_ACCESS_KEY_ID": "another-key-id"}, "does not know this access key"),
        (
            {"storage.storage_options.access_key_id": KEY, "storage.storage_options.secret_access_key": "hunter2"},
            {},
            "secret key is wrong",
        ),
        ({}, {"AWS_ENDPOINT_URL": f"http://me:hunter2@127.0.0.1:{free_port()}"}, "cannot be reached"),
        ({}, {"AWS_ENDPOINT_URL": "me:hunter2@127.0.0.1:1"}, "https://HOST:PORT"),
        ({}, {"AWS_ACCESS_KEY_ID": f"{KEY}\r"}, "white space"),
    ],
    ids=["bucket", "key", "secret", "endpoint", "scheme", "line end"],
)
@pytest.mark.slow
def test_a_wrong_setting_is_named_at_once_and_no_secret_with_it(runner, bucket, settings, env, words):
    started = time.monotonic()
    done = runner.checkpoints(settings=on_s3(bucket, **settings), env=env)
    done.error(2, words)
    assert time.monotonic() - started < 60 and not any(
        secret in done.err for secret in ("hunter2", SECRET, "another-key-id")
    )


@pytest.mark.slow
def test_an_abort_that_fails_is_told(runner, bucket, s3_server):
    with Proxy(s3_server, (PART, "hold", 99), ("DELETE .*uploadId", "503", 99)) as proxy:
        job = runner.start_checkpoints(1, 0, on_s3(bucket), env={"AWS_ENDPOINT_URL": proxy.endpoint})
        wait_until(lambda: proxy.faults[0][2] < 99)
        job.process.terminate()
        job.finish().error(1, "SIGTERM", "dlio clean")


def test_a_web_server_is_not_taken_for_an_empty_store(bucket, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = StorageSettings("s3", endpoint_uris=(f"http://127.0.0.1:{server.server_port}",))
        with pytest.raises(InputError, match="Check the endpoint"):
            open_storage(settings, bucket.url, Activity())
        server.shutdown()


@pytest.mark.slow
def test_others_objects_and_uploads_under_our_names_are_left_alone(runner, bucket, s3_server, dlio):
    weights = "pre fix/global_epoch1_step1/zero_pp_rank_0_mp_rank_0_model_states.pt"
    bucket.api.put_object(Bucket=bucket.name, Key=weights, Body=b"REAL")
    runner.checkpoints(1, 0, on_s3(bucket)).error(2, weights, "run.replace_unmarked")
    assert bucket.objects() == {weights: 4}

    with Proxy(s3_server, (PART, "hold", 99)) as proxy:
        replacing = on_s3(bucket, **{"run.replace_unmarked": True, "streaming.threads": 1})
        job = runner.start_checkpoints(1, 0, replacing, env={"AWS_ENDPOINT_URL": proxy.endpoint})
        wait_until(lambda: proxy.faults[0][2] < 99)
        job.kill()
        job.finish()
    theirs = [weights, "pre fix/global_epoch3_step9/a.pt", "pre fix/train/imagenet_00001_of_01024.tfrecord"]
    for key in theirs:
        upload = {"Bucket": bucket.name, "Key": key}
        upload_id = bucket.api.create_multipart_upload(**upload)["UploadId"]
        bucket.api.upload_part(**upload, UploadId=upload_id, PartNumber=1, Body=b"REAL" * 100)
    assert len(bucket.open_uploads()) == 4
    assert runner.checkpoints(1, 0, on_s3(bucket, **{"run.scale": 0.01})).status == 0  # which aborts its own
    assert "Aborted 0" in dlio("clean", bucket.url, "--yes").out and bucket.open_uploads() == sorted(theirs)


@pytest.mark.slow
def test_an_empty_upload_of_unknown_age_is_left_alone(runner, bucket, s3_server):
    """SeaweedFS does not say when an upload began."""
    with Proxy(s3_server, (r"PUT .*optim.*partNumber", "hold", 99)) as proxy:
        job = runner.start_checkpoints(1, 0, on_s3(bucket), env={"AWS_ENDPOINT_URL": proxy.endpoint})
        wait_until(lambda: proxy.faults[0][2] < 99)
        job.kill()
        job.finish()
    with Proxy(s3_server, (r"GET .*\?uploads", "no start times", 99)) as proxy:
        env = {"AWS_ENDPOINT_URL": proxy.endpoint}
        assert "Aborted 0" in runner.dlio("clean", bucket.url, "--yes", env=env).out and len(bucket.open_uploads()) == 1
        assert runner.checkpoints(1, 0, on_s3(bucket), env=env).status == 0
