"""A real S3 server on 127.0.0.1, which is MinIO or else moto, and a proxy in front of it that injects faults."""

import contextlib
import http.client
import itertools
import os
import re
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
MINIO = shutil.which("minio", path=f"{Path(__file__).parent.parent}/.tools/bin:{os.environ['PATH']}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Bucket:
    name: str
    api: object

    @property
    def url(self):
        return f"s3://{self.name}/pre fix"

    def objects(self):
        return {entry["Key"]: entry["Size"] for entry in self.api.list_objects_v2(Bucket=self.name).get("Contents", [])}

    def open_uploads(self):
        uploads = self.api.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return sorted({upload["Key"] for upload in uploads})

    def abort_uploads(self):
        for upload in self.api.list_multipart_uploads(Bucket=self.name).get("Uploads", []):
            self.api.abort_multipart_upload(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])


class Server:
    def __init__(self, folder, tls=False):
        """With `tls`, MinIO finds its certificate in the folder's .minio/certs."""
        self._connection = (
            partial(http.client.HTTPSConnection, context=ssl._create_unverified_context())
            if tls
            else http.client.HTTPConnection
        )
        self.folder, self.port, self._names = folder, free_port(), itertools.count()
        self.endpoint = f"http{'s' * tls}://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "*",
        }

    def __enter__(self):
        if MINIO and os.environ.get("DLIO_TEST_S3") != "moto":
            command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder / "data"]
        else:
            command = [sys.executable, Path(__file__).with_name("moto_server.py"), str(self.port), KEY, SECRET]
        quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        self._process = subprocess.Popen(
            command,
            env={"HOME": str(self.folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, **quiet},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for _ in range(600):
            with (
                contextlib.suppress(OSError),
                contextlib.closing(self._connection("127.0.0.1", self.port)) as probe,
            ):
                probe.request("GET", "/minio/health/cluster")
                if probe.getresponse().status == 200:
                    return self
            time.sleep(0.1)
        self.__exit__()
        raise TimeoutError("the S3 server did not start")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder / "data", ignore_errors=True)

    def new_bucket(self):
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        api = botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=self.endpoint, **keys)
        api.create_bucket(Bucket=(name := f"bucket{next(self._names)}"))
        return Bucket(name, api)


class Proxy(ThreadingHTTPServer):
    """Each fault is [pattern for "METHOD path", effect, times]. See `_Handler` for the effects."""

    def __init__(self, server, *faults):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port, self.faults, self.seen, self.lock = (
            server.port,
            [list(fault) for fault in faults],
            [],
            threading.Lock(),
        )
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients hang up on purpose here

    def effect_for(self, request):
        with self.lock:
            self.seen.append(request)
            for fault in self.faults:
                if fault[2] and re.search(fault[0], request):
                    fault[2] -= 1
                    return fault[1]
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        effect = self.server.effect_for(f"{self.command} {self.path}")
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:  # the client died, and the server must not take this for a whole request
            return self.reset()
        if effect == "503":
            return self.answer(503, [], b"<Error><Code>SlowDown</Code></Error>")
        if effect == "500":
            return self.answer(500, [], b"<Error><Code>InternalError</Code></Error>")
        if effect == "hold":
            self.server.stopping.wait(100)
        if effect in ("reset", "hold"):
            return self.reset()
        if effect == "drop a part":
            body = re.sub(rb"<Part>.*?</Part>", b"", body, count=1)
        headers = {
            name: value for name, value in self.headers.items() if name.lower() not in ("expect", "content-length")
        }
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target_port)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            content = response.read()
        if effect == "lose the answer":
            return self.reset()
        if effect == "no start times":  # of the same length, which the headers give
            content = re.sub(rb"<Initiated>.*?</Initiated>", lambda found: b" " * len(found[0]), content)
        odd_tag = [("ETag", '"opaque-77"')] if effect == "odd tag" else []
        self.answer(
            response.status,
            [pair for pair in response.getheaders() if not odd_tag or pair[0].lower() != "etag"] + odd_tag,
            content[: len(content) // 2] if effect == "short body" else content,
        )
        self.close_connection |= effect == "short body"

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | dict(headers)).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        os.close(self.connection.detach())

    def log_message(self, *_):
        pass
