"""Jobs that start at the same moment on one folder, from two hosts.

`make test-cluster` runs these on NFS and MooseFS too. DLIO_TEST_RACES sets the number of rounds.
"""

import os
import random
import time
from dataclasses import dataclass

import mounts
import pytest
from support import processes_with, wait_until

pytestmark = pytest.mark.slow

ROUNDS = range(int(os.environ.get("DLIO_TEST_RACES", 2)))


@dataclass
class Place:
    folders: list  # as each of two hosts names it
    settings: dict
    leases: object  # gives the names of the lease files

    def start(self, runner, host, writes, gate=None, **options):
        """With a gate, the job waits between its writes and its reads until that file exists."""
        settings = self.settings | {"checkpoint.checkpoint_folder": self.folders[host], "run.scale": 0.05}
        if gate:
            script = runner.folder / "wait"
            script.write_text('until [ -e "$1" ]; do sleep 0.1; done')
            settings["run.flush_command"] = f"'sh {script} {gate}'"
        return runner.start_checkpoints(writes, 2, settings | {"streaming.verify": "full"}, **options)


@pytest.fixture(params=["mounts", "bucket"])
def place(request, runner):
    if request.param == "bucket":
        bucket = request.getfixturevalue("bucket")
        leases = lambda: [key for key in bucket.objects() if "lease" in key]  # noqa: E731
        yield Place([bucket.url] * 2, {"storage.storage_type": "s3"}, leases)
    else:
        with mounts.two_hosts(runner.folder) as hosts:
            yield Place(hosts.clients, {}, lambda: list(hosts.stored.glob(".dlio-lease*")))


def assert_verified(job):
    assert job.finish(300).summary["checkpointing"]["load"]["verified"]


def test_of_two_writers_one_finishes_and_the_other_is_refused(runner, place):
    for number in ROUNDS:
        chance, gate = random.Random(number), runner.folder / f"gate-{number}"
        jobs = [place.start(runner, number % 2, 2, gate)]
        if number % 2:
            wait_until(place.leases, 300)
        else:
            time.sleep(chance.choice([0, 0, chance.random() / 10]))  # the offset is the race
        jobs.append(place.start(runner, 1 - number % 2, 2, gate))
        wait_until(lambda jobs=jobs: any(job.process.poll() is not None for job in jobs), 300)
        first, second = sorted(jobs, key=lambda job: job.process.poll() is not None)
        assert first is jobs[0] or not number % 2
        second.finish().error(2, "another job", f"process {first.process.pid} ", "is writing here")
        gate.touch()
        assert_verified(first)
        assert not place.leases()
    assert runner.dlio("verify", place.folders[0]).status == 0


def test_clean_never_takes_data_from_under_a_reader(runner, place):
    assert_verified(place.start(runner, 0, 2))
    for number in ROUNDS:
        gate = runner.folder / f"gate-{number}"
        reader = place.start(runner, number % 2, 0, gate)
        wait_until(place.leases, 300)
        cleaned = runner.dlio("clean", place.folders[1 - number % 2], "--yes")
        cleaned.error(2, f"process {reader.process.pid} ", "is reading here")
        gate.touch()
        assert_verified(reader)


def test_after_sigkill_another_host_waits_for_the_lease_to_end(runner, place):
    mounts.require("unshare")
    elsewhere = ["unshare", "--uts", "sh", "-c", 'hostname elsewhere && exec "$@"', "sh"]
    dead = place.start(runner, 0, 2, runner.folder / "never", launcher=elsewhere)
    wait_until(lambda: len(place.leases()) == 2, 300)
    dead.kill()
    wait_until(lambda: dead.process.poll() is not None and not processes_with(dead.token))
    job = place.start(runner, 1, 2)
    done = job.finish(300)
    assert done.summary["checkpointing"]["load"]["verified"] and not place.leases()
    assert "on host elsewhere" in done.err and "Waiting up to 20 s" in done.err
