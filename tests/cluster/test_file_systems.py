"""The tests of shared folders, on real file systems with two clients."""

import json
import os
import re
import subprocess
import sys

import pytest
from mounts import LAB, require
from support import TESTS

pytestmark = pytest.mark.cluster

NFS = "with-nfs", ("linux.uml", "exportfs", "insmod")
MOOSEFS = "with-moosefs", ("mfsmaster", "mfschunkserver", "mfsmount")
CEPHFS = "with-cephfs", ("ceph-mon", "ceph-mgr", "ceph-osd", "ceph-mds", "ceph-fuse")
GLUSTERFS = "with-glusterfs", ("glusterd", "gluster", "glusterfs")
CLUSTER = "with-cluster", MOOSEFS[1]

MAIN_JOB = """
cd "$(mktemp -d)" && mpirun -n 2 {as_host} dlio_benchmark workload=llama3_8b workload.run.scale=0.0001 \
    workload.checkpoint.checkpoint_folder=$LAB_SHARED/ck workload.checkpoint.time_between_checkpoints=0 "$@" &&
dlio verify $LAB_SERVER/ck; status=$?; rm -r "$PWD"; exit $status
"""


def within(lab, *command, **environment):
    script, programs = lab
    require(*programs)
    settings = [f"{name}={value}" for name, value in environment.items()]
    done = subprocess.run(
        ["env", *settings, LAB / script, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("lab", [NFS, MOOSEFS, CEPHFS, GLUSTERFS], ids=["nfs", "moosefs", "cephfs", "glusterfs"])
def test_the_main_job(lab):
    output = within(lab, "bash", "-c", MAIN_JOB.format(as_host=LAB / "as-host"))
    assert "on 2 ranks and 2 hosts" in output and len(re.findall(r"^ok ", output, re.MULTILINE)) == 10


def test_the_main_job_on_four_clients():
    script = """
    cd "$TMPDIR" && mpirun -n 4 dlio_benchmark workload=llama3_8b workload.run.scale=0.0001 \
        workload.checkpoint.checkpoint_folder=$LAB_SHARED/ck workload.checkpoint.time_between_checkpoints=0 &&
    on-host neighbour dlio verify $LAB_SHARED/ck
    """
    output = within(CLUSTER, "bash", "-c", script)
    assert "on 4 ranks and 4 hosts" in output and len(re.findall(r"^ok ", output, re.MULTILINE)) == 10


def test_a_rank_that_leads_nothing_names_a_file_at_most_eight_times(tmp_path):
    """FUSE takes the most calls, and two hosts add those of the proof."""
    traced = 'if [ $OMPI_COMM_WORLD_RANK = 3 ]; then set -- strace -f -e trace=%file -o trace "$@"; fi; exec "$@"'
    job = f"""cd {tmp_path}; mpirun -n 4 {LAB / "as-host"} sh -c '{traced}' sh dlio_benchmark workload=llama3_8b \
        workload.run.scale=0.0001 workload.run.folder=$LAB_SHARED/ck workload.checkpoint.time_between_checkpoints=0
        echo "calls: $(grep -c "\\"$LAB_SHARED" trace)"
    """
    output = within(MOOSEFS, "bash", "-ec", job)
    assert "seen by another host" in output and 40 <= int(re.findall(r"calls: (\d+)", output)[0]) <= 8 * 40


@pytest.mark.parametrize("lab", [pytest.param(NFS, marks=pytest.mark.long), MOOSEFS], ids=["nfs", "moosefs"])
def test_every_workload(lab):
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TESTS / "runtime/test_shared_folders.py"]
    assert re.search(r"^\d+ passed in", within(lab, *inner, LAB_SECONDS=1200), re.MULTILINE)


def test_glusterfs_shows_a_file_that_another_host_has_changed():
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TESTS / "runtime/test_shared_folders.py"]
    assert re.search(r"^5 passed", within(GLUSTERFS, *inner, "-k", "just_changed or bandwidth"), re.MULTILINE)


@pytest.mark.parametrize("lab", [NFS, MOOSEFS], ids=["nfs", "moosefs"])
def test_jobs_that_race(lab):
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TESTS / "ownership/test_races.py"]
    races = f"DLIO_TEST_RACES={os.environ.get('DLIO_TEST_RACES', 1)}"
    assert re.search(
        r"^3 passed, 3 deselected", within(lab, "env", races, *inner, "-k", "mounts", LAB_SECONDS=3000), re.MULTILINE
    )


def test_without_write_behind_nfs_commits_once_for_each_file():
    script = """
    commits() { awk '/mounted on/ { a = / on .mnt.a / } a && $1 == "COMMIT:" { print $2 }' /proc/self/mountstats; }
    for setting in true false; do
        before=$(commits)
        dlio_benchmark workload=llama3_8b workload.run.scale=0.0015 workload.streaming.write_behind=$setting \
            workload.checkpoint.checkpoint_folder=/mnt/a/ck workload.checkpoint.num_checkpoints_write=1 \
            workload.checkpoint.num_checkpoints_read=0 workload.checkpoint.time_between_checkpoints=0 || exit
        echo "commits: $(($(commits) - before))"
    done
    """
    pushed, lazy = map(int, re.findall(r"commits: (\d+)", within(NFS, "bash", "-c", script)))
    assert lazy + 4 <= pushed


SMALL_FILES = {
    "checkpoint": "dlio_benchmark workload=llama3_8b workload.run.scale=0.000001 hydra.run.dir=results "
    "workload.checkpoint.checkpoint_folder=$LAB_SHARED/ck workload.checkpoint.time_between_checkpoints=0",
    "ior": "dlio ior -o $LAB_SHARED/f -w -r -e -F -C -b 64k -t 64k --results results",
}


@pytest.mark.parametrize("job", SMALL_FILES)
def test_no_look_up_fetches_a_small_file_before_its_timed_read(job):
    """GlusterFS sends a file of up to 64 KiB with the answer to a look-up, so an eviction would fill its cache."""
    run = f"mpirun -n 2 {LAB / 'as-host'} {SMALL_FILES[job]}"
    output = within(GLUSTERFS, "bash", "-ec", f'cd "$(mktemp -d)"; for _ in 1 2 3 4; do {run}; done; rm -r "$PWD"')
    assert re.findall(r"^read +(\w*proved|refuted)", output, re.MULTILINE) == ["proved"] * 4


@pytest.mark.parametrize(("size", "is_evicted"), [("64KiB", False), ("65KiB", True)])
def test_the_metadata_probe_leaves_such_files_alone_too(tmp_path, size, is_evicted):
    fault = {"function": "workloads.metadata.run.make_cold", "spin": 0, "touch": str(evicted := tmp_path / "evicted")}
    job = f"""cd {tmp_path}; mpirun -n 2 {LAB / "as-host"} {sys.executable} {TESTS / "inject.py"} dlio_benchmark \
        workload=small_files workload.run.folder=$LAB_SHARED workload.run.scale=0.001 \
        workload.metadata.write_size={size} workload.metadata.read_size={size}"""
    output = within(GLUSTERFS, "bash", "-ec", job, DLIO_INJECT=json.dumps([fault]))
    assert re.search(r"^file read .* proved$", output, re.MULTILINE) and evicted.exists() == is_evicted
