"""Real mounts for tests: two hosts' views of one folder, a bucket's limits, and a disk that is soon full."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import TESTS, wait_until

LAB = TESTS / "lab"


def require(*programs):
    """These mounts need root too. CI has both, so there a lack is a failure."""
    lacking = [program for program in programs if not shutil.which(program)] + ["root"] * (os.geteuid() != 0)
    if lacking:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {' and '.join(lacking)}")


@contextmanager
def mounted(command, point):
    point.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen([str(word) for word in command], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: os.path.ismount(point) or process.poll())
        if not os.path.ismount(point):
            pytest.skip(f"this machine cannot mount that: {process.stderr.read()}")
        try:
            yield point
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)
            process.kill()


def small_tmpfs(point, options):
    require("mount")
    return mounted(["mount", "-t", "tmpfs", "-o", options, "none", point], point)


def bucket_mount(backing, point, *flags):
    require("fusermount3")
    backing.mkdir(exist_ok=True)
    return mounted([sys.executable, LAB / "bucket_mount.py", backing, point, *flags], point)


@dataclass
class TwoHosts:
    """Ranks alternate between host-a and host-b, and each host has its own client with its own caches."""

    folder: Path  # as the ranks name it
    stored: Path  # the same folder, with no cache in between
    clients: list[Path]  # the same folder, through each host's client
    environment: dict[str, str]

    def options(self, ranks=2):
        launcher = ["mpirun", "-n", ranks, "--bind-to", "none", LAB / "as-host"]
        return {"launcher": launcher, "env": self.environment}


@contextmanager
def two_hosts(scratch):
    """On the lab's file system if a script of tests/lab is running this, and else on bindfs with long-lived caches."""
    with ExitStack() as mounts:
        names = ("LAB_MOUNTS", "LAB_SHARED", "LAB_SERVER")
        if "LAB_SERVER" in os.environ:
            clients, shared, server = (Path(os.environ[name]) for name in names)
        else:
            require("bindfs", "unshare")
            clients, shared, server = (scratch / name for name in names)
            shared.mkdir()
            server.mkdir()
            for point in (clients / "a", clients / "b"):
                caching = "negative_timeout=30,entry_timeout=30,attr_timeout=30"
                mounts.enter_context(mounted(["bindfs", "-f", "-o", caching, server, point], point))
        name, environment = os.urandom(4).hex(), {"LAB_MOUNTS": str(clients), "LAB_SHARED": str(shared)}
        yield TwoHosts(shared / name, server / name, [clients / host / name for host in "ab"], environment)
        shutil.rmtree(server / name, ignore_errors=True)
