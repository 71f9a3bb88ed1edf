"""The witness against ground truth. These need the machine to themselves, as other work adds to the counters."""

import json
import re
import subprocess
import sys

import pytest
from mounts import LAB, require
from test_file_systems import CEPHFS, CLUSTER, MOOSEFS, NFS, within

pytestmark = pytest.mark.cluster

JOB = """
{before}
results=$(mktemp -d)
{launcher} dlio_benchmark workload=llama3_8b workload.run.scale={scale} workload.checkpoint.checkpoint_folder={folder} \
    workload.checkpoint.time_between_checkpoints=0 workload.checkpoint.num_checkpoints_write=2 \
    workload.checkpoint.num_checkpoints_read=2 hydra.run.dir=$results {more} || exit
echo "summary: $(tr -d '\\n' < $results/summary.json)"; rm -r $results
"""

CACHING_MOUNT = """
mkdir $LAB_WORK/cached
rclone mount $LAB_SHARED $LAB_WORK/cached --config /dev/null --cache-dir $LAB_WORK/cache --vfs-cache-mode full \
    --vfs-write-back 10m >/dev/null 2>&1 &
until mountpoint -q $LAB_WORK/cached; do sleep 0.1; done
"""


def job_in(lab, folder, scale, before="", launcher="", more="", **environment):
    script = JOB.format(before=before, launcher=launcher, scale=scale, folder=folder, more=more)
    output = within(lab, "bash", "-c", script, **environment)
    section = json.loads(re.search(r"(?m)^summary: (.*)", output)[1])["checkpointing"]
    return output, section["save"], section["load"]


def assert_proved(phase, proofs=("counters",), most=1.03):
    assert phase["trust"] == {"level": "proved", "reasons": [], "proofs": list(proofs)}
    assert 0.97 <= phase["witness"]["bytes"] / sum(span["bytes"] for span in phase["checkpoints"]) <= most


def test_the_disk(runner, disk):
    subprocess.run(["sync"], check=True)
    section = runner.checkpoints(2, 2, {"model.num_layers": 20}, ranks=2).summary["checkpointing"]
    assert_proved(section["save"])
    assert_proved(section["load"])
    seen = sum(sum(span["witness_timeline"]["bytes"]) for span in section["save"]["checkpoints"])
    assert seen == pytest.approx(section["save"]["witness"]["bytes"], rel=0.001)


def test_a_default_run_on_one_disk_passes_with_no_flag(runner, disk, dlio):
    subprocess.run(["sync"], check=True)
    (disk / "spec.yaml").write_text("write: 1 MB/s\nread: 1 MB/s")
    assert dlio("accept", runner.checkpoints(2, 2).results, "--spec", "spec.yaml").status == 0


def test_an_object_store_is_proved_by_the_network(runner, bucket):
    settings = {"storage.storage_type": "s3", "checkpoint.checkpoint_folder": bucket.url}
    section = runner.checkpoints(settings=settings).summary["checkpointing"]
    for phase in (section["save"], section["load"]):
        assert_proved(phase)
        assert phase["witness"]["devices"] == ["lo"]
    assert not [key for key in bucket.objects() if "trial" in key]


@pytest.mark.parametrize("hosts", [1, 2])
def test_in_a_pod_only_another_host_can_prove(hosts):
    launcher = f"{LAB / 'in-pod'} mpirun -n {hosts} {LAB / 'as-host'}"
    output, *phases = job_in(MOOSEFS, "$LAB_SHARED/ck", 0.0003, launcher=launcher)
    assert output.count(", no count\n") == 2
    trust = [("unproved", ["unwitnessed"], []), ("proved", [], ["other_host"])][hosts - 1]
    assert [(tuple(phase["trust"].values()), phase["limit"] == "storage") for phase in phases] == [(trust, False)] * 2


def test_on_the_cluster_the_suite_passes_and_only_a_first_read_is_proved_by_its_host():
    script = """
    cd "$TMPDIR" && mpirun -n 4 dlio_benchmark workload=acceptance workload.run.folder=$LAB_SHARED/p \
        hydra.run.dir=suite workload.run.scale=0.002 workload.bandwidth.transfer_size=256k >/dev/null || exit
    printf '%s\n' 'write: 1 KB/s' 'read: 1 KB/s' 'random read: 1 IOPS' 'random write: 1 IOPS' \
        'metadata: 1 a second' >spec.yaml
    dlio accept suite --spec spec.yaml || exit
    for counts in "1 0" "0 1" "0 1"; do
        set -- $counts
        mpirun -n 4 dlio_benchmark workload=llama3_8b workload.run.scale=0.0002 workload.run.folder=$LAB_SHARED/ck \
            workload.checkpoint.num_checkpoints_write=$1 workload.checkpoint.num_checkpoints_read=$2 | grep ' proved '
    done
    on-host client1 "dlio clean --yes $LAB_SHARED && find $LAB_SHARED -type f | wc -l"
    """
    output = within(CLUSTER, "bash", "-c", script)
    lines = [line for line in output.splitlines() if re.match("(write|read) +proved", line)]
    assert ["another host" in line for line in lines] == [True, True, False] and output.endswith("\n0\n")


def test_on_two_hosts_with_caches_of_their_own_each_read_of_the_suite_is_a_first(tmp_path):
    script = f"""cd {tmp_path}; mpirun -n 2 --bind-to none {LAB / "as-host"} dlio_benchmark workload=acceptance \
        workload.run.folder=$LAB_SHARED/p workload.run.scale=0.001"""
    reads = re.findall(
        r"(?m)^read +((?:un)?proved|refuted) .*?(on another host|$)", within(CEPHFS, "bash", "-c", script)
    )
    assert reads == [("proved", "on another host")] * 3


@pytest.mark.parametrize("tool", ["true", "dlio dedup $ck", "dlio diff $ck $ck"])
def test_a_read_after_one_of_our_tools_is_not_taken_for_the_first(tmp_path, tool):
    script = f"""cd {tmp_path}; ck=$LAB_SHARED/ck/global_epoch1_step1
    job() {{ mpirun -n 2 {LAB / "as-host"} dlio_benchmark workload=llama3_8b workload.run.scale=0.0001 \
        workload.run.folder=$LAB_SHARED/ck workload.checkpoint.num_checkpoints_{{write=$1,read=$2}}; }}
    job 1 0; {LAB / "as-host"} {tool}; job 0 1"""
    assert ("cached, on another host" in within(MOOSEFS, "bash", "-ec", script)) == (tool == "true")


def test_a_link_of_known_speed_is_the_limit():
    _, *phases = job_in(MOOSEFS, "$LAB_SHARED/ck", 0.0008, LAB_RATE="400mbit")
    for phase in phases:
        assert_proved(phase)
        assert phase["witness"]["devices"] == ["client0"]
        assert phase["limit"] == "client_link" and "0.4 Gbit/s" in phase["limit_evidence"]
        timeline = phase["checkpoints"][0]["witness_timeline"]
        assert max(timeline["bytes"]) / timeline["bin_seconds"] < 1.5 * 400e6 / 8


def test_a_client_with_its_own_cache_is_not_proved():
    require("rclone")
    _, save, load = job_in(MOOSEFS, "$LAB_WORK/cached/ck", 0.0005, before=CACHING_MOUNT)
    assert save["trust"] == load["trust"] == {"level": "unproved", "reasons": ["unwitnessed"], "proofs": []}


def test_nfs_is_proved_by_another_host_and_its_own_counters():
    _, *phases = job_in(NFS, "$LAB_SHARED/ck", 0.0002, launcher=f"mpirun -n 2 {LAB / 'as-host'}")
    for phase in phases:
        assert_proved(phase, ["other_host", "counters"])
        assert phase["witness"]["devices"] == ["nfs"]


def test_storage_that_waits_is_the_limit(runner, disk):
    done = runner.checkpoints(1, 0, faults=[{"call": "fsync", "path": "states", "sleep": 0.5}])
    assert done.summary["checkpointing"]["save"]["limit"] == "storage" and "other_cpu_load" not in done.warnings


def test_another_program_on_the_client_is_warned_of(runner, disk):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            pinned = ["taskset", "-c", "0"]
            subprocess.run(["taskset", "-pc", "0", str(other.pid)], check=True, capture_output=True)
            done = runner.checkpoints(1, 0, faults=[{"call": "fsync", "path": "states", "sleep": 0.5}], launcher=pinned)
        finally:
            other.kill()
    assert "other_cpu_load" in done.warnings


def test_other_traffic_on_the_link_is_warned_of():
    before = "(while :; do dd if=/dev/zero of=$LAB_MOUNTS/a/other bs=1M count=64 conv=fsync status=none; done) &"
    output, *_ = job_in(MOOSEFS, "$LAB_SHARED/ck", 0.0005, before=before, LAB_RATE="800mbit")
    assert "warning [other_traffic]" in output


def test_tune_finds_the_speed_of_the_link():
    script = """
    cd "$(mktemp -d)" && mpirun -n 2 --bind-to none dlio tune workload=llama3_8b workload.run.scale=0.0006 --json \
        workload.checkpoint.checkpoint_folder=$LAB_SHARED/ck --over streaming.threads=1,4 --budget 15s 2>/dev/null
    rm -r "$PWD"
    """
    found = json.loads(within(MOOSEFS, "bash", "-c", script, LAB_RATE="400mbit"))
    assert found["limit"] == "client_link" and found["saturates_at_ranks"] == 1
    assert found["scaling"][-1]["gib_per_second"] * 2**30 == pytest.approx(400e6 / 8, rel=0.12)  # headers take 5%


def test_plan_predicts_a_full_run_from_a_tenth():
    script = """
    cd "$(mktemp -d)" && keys="workload=llama3_8b workload.checkpoint.checkpoint_folder=$LAB_SHARED/ck"
    for scale in 0.0003 0.003; do
        dlio_benchmark $keys workload.run.scale=$scale hydra.run.dir=$scale \
            workload.checkpoint.time_between_checkpoints=0 \
            workload.checkpoint.num_checkpoints_write=2 workload.checkpoint.num_checkpoints_read=1 &>/dev/null
    done
    echo "[$(dlio plan $keys workload.run.scale=0.003 --ranks 1 --measured 0.0003 --json), $(cat 0.003/summary.json)]"
    rm -r "$PWD"
    """
    predicted, full = json.loads(within(MOOSEFS, "bash", "-c", script, LAB_RATE="400mbit"))
    for phase, key in (("save", "write_seconds"), ("load", "read_seconds")):
        assert predicted[key] == pytest.approx(full["metric"][f"{phase}_checkpoint_duration_mean_seconds"], rel=0.1)
