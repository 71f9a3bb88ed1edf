"""What a look at a file costs on a shared mount, and that the short way still shows another host's changes."""

import re
import shutil
import subprocess
import sys

import mounts
import pytest
from support import tracing

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.io.storage import open_storage

READ_EACH = """
import sys
from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.posix import PosixStorage

storage = PosixStorage(sys.argv[1], Activity())
for key in sys.argv[2:]:
    assert storage.size(key) == storage.evict(key).size_bytes == 4
    reader = storage.open(key, 4)
    for each in [reader.for_thread() for _ in range(7)] + [reader]:
        each.close()
"""


@pytest.fixture
def hosts(tmp_path):
    with mounts.two_hosts(tmp_path) as hosts:
        yield hosts


def fill(folder, content, names=("file", ".manifest")):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).write_bytes(content)


def test_one_more_file_in_a_folder_costs_few_calls_by_name(runner, hosts):
    names = [f"file{number}" for number in range(20)]
    fill(hosts.clients[0] / "a/b", b"data", names)
    calls = []
    for count in (10, 20):
        launcher, trace = tracing(runner, "%file")
        keys = [f"a/b/{name}" for name in names[:count]]
        subprocess.run([*launcher, sys.executable, "-c", READ_EACH, hosts.clients[1], *keys], check=True)
        calls.append(len(re.findall(f'"{re.escape(str(hosts.clients[1]))}', trace())))
        for path in runner.folder.glob("trace.*"):
            path.unlink()
    assert 0 < calls[1] - calls[0] <= 8 * 10


@pytest.mark.parametrize("replaced", ["a/b", "a", ""])
def test_a_folder_that_another_host_removes_and_makes_again(hosts, replaced):
    reader = open_storage(StorageSettings(), str(hosts.clients[1]), Activity())
    for content in (b"first", b"a longer one", b"less"):
        fill(hosts.clients[0] / "a/b", content)
        assert reader.size("a/b/file") == len(content)
        shutil.rmtree(hosts.clients[0] / replaced)
    assert reader.size("a/b/file") is None


def test_a_manifest_is_read_from_the_folder_that_has_the_name_now(hosts):
    reader = open_storage(StorageSettings(), str(hosts.clients[1] / "a/b"), Activity())
    for content in (b"first", b"a longer one", b"less"):
        fill(hosts.clients[0] / "a/b", content)
        assert (reader.get(".manifest", 99), reader.size("file")) == (content, len(content))
        (hosts.clients[0] / "a").rename(hosts.clients[0] / content.decode())
