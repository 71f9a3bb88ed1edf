"""Kinds of bucket and of port, as S3's documentation describes them."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from object_store import MINIO

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.storage import find_setup, open_storage

S3 = StorageSettings("s3")
PART_BYTES = 5 * 2**20


def opened(url):
    return open_storage(S3, url, Activity(), setup=find_setup(S3, url))


def write(storage, key, size_bytes):
    writer = storage.create(key, size_bytes, PART_BYTES)
    writer.write_at(0, np.ones(size_bytes, np.uint8))
    writer.commit(True)


def stored_versions(bucket):
    page = bucket.api.list_object_versions(Bucket=bucket.name)
    return [(each["Key"], each.get("Size")) for each in page.get("Versions", []) + page.get("DeleteMarkers", [])]


@pytest.fixture
def versioned(bucket):
    bucket.api.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    return bucket


def test_what_we_remove_or_replace_leaves_no_version(versioned):
    storage = opened(f"s3://{versioned.name}")
    for key, size_bytes in (("empty", 0), ("small", 9), ("parts", PART_BYTES)):
        write(storage, key, size_bytes)
        storage.remove(key)
    storage.put("manifest", b"old", True)
    storage.put("manifest", b"newer", True)
    storage.remove("never there")
    assert stored_versions(versioned) == [("manifest", 5)]


def test_the_versions_of_others_stay_and_stay_hidden(versioned):
    storage = opened(f"s3://{versioned.name}")
    for key in ("theirs", "under ours"):
        versioned.api.put_object(Bucket=versioned.name, Key=key, Body=b"precious")
    storage.put("under ours", b"x", True)
    storage.remove("under ours")
    storage.remove("theirs")
    assert [each for each in stored_versions(versioned) if each[1]] == [("theirs", 8), ("under ours", 8)]
    assert not versioned.objects()


@pytest.mark.slow
def test_a_job_leaves_only_its_checkpoints_in_a_versioned_bucket(runner, versioned):
    settings = {"storage.storage_type": "s3", "checkpoint.checkpoint_folder": versioned.url, "run.keep_checkpoints": 1}
    for _ in range(2):
        assert runner.checkpoints(2, 0, settings, ranks=2).status == 0
    assert sorted(stored_versions(versioned)) == sorted(versioned.objects().items())


@pytest.mark.skipif(not MINIO, reason="it needs MinIO's Object Lock")
def test_a_locked_bucket_gets_checksums_and_a_warning(bucket):
    name, rule = f"{bucket.name}-locked", {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 2}}
    bucket.api.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    bucket.api.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
    (notice,) = find_setup(S3, f"s3://{name}").notices
    assert notice.code == "object_lock" and "2 days" in notice.message
    storage, sent = opened(f"s3://{name}"), []
    storage._api.meta.events.register("before-send.s3", lambda request, **_: sent.append(request))
    write(storage, "parts", PART_BYTES)
    storage.put("small", b"x", True)
    storage.remove("parts")
    assert ["Content-MD5" in request.headers for request in sent if request.method == "PUT"] == [True, True]


class StrictStore(BaseHTTPRequestHandler):
    """It keeps to rules of AWS's that MinIO does not have, and lets no key ask about its buckets or delete versions."""

    def answer(self):
        query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body = 404, "<Error><Code>NoSuchKey</Code></Error>"
        if "session" in query:
            keys = "".join(f"<{name}>dummy</{name}>" for name in ("SessionToken", "SecretAccessKey", "AccessKeyId"))
            status, body = 200, f"<R><Credentials>{keys}<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></R>"
        elif {"versioning", "versionId"} & query.keys():
            status, body = 403, "<Error><Code>AccessDenied</Code></Error>"
        elif "list-type" in query and query["prefix"][0].endswith("/"):
            keys = "".join(f"<Contents><Key>p/{name}</Key></Contents>" for name in ("data", ".lease-1"))
            status, body = 200, f"<R><IsTruncated>false</IsTruncated>{keys}</R>"
        elif self.command in ("HEAD", "DELETE") or "Content-MD5" in self.headers:
            status, body = 200, ""
        elif self.command == "PUT" or "list-type" in query:
            message = "Content-MD5 is required with Object Lock" if self.command == "PUT" else "bad prefix"
            status, body = 400, f"<Error><Code>InvalidRequest</Code><Message>{message}</Message></Error>"
        self.send_response(status)
        for header in (("Content-Length", len(body)), ("x-amz-version-id", 7), ("x-amz-meta-writer", "dlio_benchmark")):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_HEAD = do_DELETE = answer
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass


@pytest.fixture
def strict(bucket, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StrictStore) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_a_directory_bucket_is_listed_by_whole_folders(strict):
    assert list(opened("s3://fast--use1-az4--x-s3/p").list(prefix=".lease")) == [".lease-1"]


def test_a_key_with_few_rights_learns_of_the_lock_and_of_kept_versions(strict, capsys):
    storage = opened("s3://locked/p")
    storage.put("manifest", b"x", True)
    assert "still stored and billed" in capsys.readouterr().err


def test_plain_http_to_a_tls_port_is_named(strict, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    strict.get_request = lambda: (context.wrap_socket(strict.socket.accept()[0], server_side=True), None)
    with pytest.raises(InputError, match=r"expects TLS.*https://"):
        opened("s3://bucket/p")


def test_tls_to_a_plain_port_is_named(bucket, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint.replace("http", "https"))
    with pytest.raises(InputError, match=r"does not speak TLS.*http://"):
        opened(bucket.url)
