"""The runs behind the table in docs/trust.md. `python -m benchmarks.trust_runs PLACE` makes those of one place.

It is started within that place's lab, and prints a line of JSON for each run.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import INJECT, LAB, MPIRUN, OURS, run, scratch
from tests.object_store import Server

_DLIO = str(Path(OURS).with_name("dlio"))
_TWO_HOSTS = [*MPIRUN, str(LAB / "as-host")]

_CHECKPOINTS = (
    "workload=llama3_8b run.scale=0.0003 checkpoint.checkpoint_folder={folder} checkpoint.time_between_checkpoints=0 "
    "checkpoint.num_checkpoints_write=2 checkpoint.num_checkpoints_read=2"
)
_TRAINING = (
    "workload=unet3d_b200 workflow.generate_data=true dataset.data_folder={folder} dataset.num_files_train=80 "
    "dataset.record_length_bytes=200000 dataset.record_length_bytes_stdev=0 reader.batch_size=1 reader.read_threads=1 "
    "train.epochs=2 train.computation_time=0.002"
)
_IOR = "ior -o {folder}/f -w -r -e -F -C -b 16m -t 1m"
_ANYWHERE = [
    _CHECKPOINTS,
    f"{_CHECKPOINTS} streaming.write_behind=false",
    f"{_CHECKPOINTS} run.keep_checkpoints=1 checkpoint.num_checkpoints_read=1",
    f"{_CHECKPOINTS} run.scale=0.000002",
]
_ON_FILES = [
    *_ANYWHERE,
    f"{_CHECKPOINTS} storage.storage_type=direct_fs",
    f"{_IOR} -i 2",
    "ior -o {folder}/f -w -r -e -C -b 4m -t 256k -s 2",
]
_ON_CLIENTS = [
    *_ON_FILES,
    "mdtest -d {folder} -n 50 -F -N 1 -C -T -r -w 8k -y",
    "workload=large_reads run.scale=0.004 run.folder={folder}",
]
_INCREMENTS = f"{_CHECKPOINTS} incremental.method=tree"
_WITH_COUNTERS = [_TRAINING, _INCREMENTS]
_LONGER = f"{_CHECKPOINTS} run.scale=0.001 checkpoint.num_checkpoints_write=6 checkpoint.num_checkpoints_read=4"
_HONEST = {
    "disk": [
        *_ON_FILES,
        *_WITH_COUNTERS,
        *(f"{_TRAINING} dataset.format={name}" for name in ("tfrecord", "hdf5")),
        "ior -o {folder}/f -w -r -e -F -z -b 4m -t 4k --posix.odirect",
        "ior -o {folder}/f -w -r -e -F -b 256m -t 1m -D 0.2",
    ],
    "NFS": [*_ON_CLIENTS, _TRAINING],
    # ceph-fuse's own cache answers a host's second read of a file, so those jobs are among the cheats.
    "CephFS": [*_ON_CLIENTS, f"{_INCREMENTS} checkpoint.num_checkpoints_read=1"],
    "GlusterFS": [*_ON_CLIENTS, *_WITH_COUNTERS],
    "pod": _ON_CLIENTS,
    "S3": [f"{job} storage.storage_type=s3" for job in (*_ANYWHERE, *_WITH_COUNTERS)],
    "cluster": [
        *_ON_CLIENTS,
        _LONGER,
        f"{_LONGER} run.scale=0.003 checkpoint.num_checkpoints_write=1 checkpoint.num_checkpoints_read=1",
        "ior -o {folder}/f -w -r -e -F -C -b 64m -t 4m",
        "ior -o {folder}/f -w -r -e -F -C -b 8m -t 1m -i 6",
    ],
}


class Cheat(NamedTuple):
    kind: str
    name: str
    job: str
    operations: str  # whose figures are false
    before: str = ""  # a script, which runs in the job's working folder
    is_in_pod: bool = False
    skips_fsync: bool = False


_ONE = f"{_CHECKPOINTS} run.scale=0.001"
_LAZY = f"{_ONE} streaming.write_behind=false"
_TMPFS = "mount -t tmpfs lab data"
_SHARED = "mkdir $LAB_SHARED/$$; mount --bind $LAB_SHARED/$$ data"
_BINDFS = "mkdir lower; bindfs lower data"
_LOOP = "truncate -s 1g image; mkfs.ext4 -q image; mount -o loop image data"
_RCLONE = """rclone mount $LAB_SHARED data --config /dev/null --cache-dir c --vfs-cache-mode full --vfs-write-back {} &
    until mountpoint -q data; do sleep 0.1; done"""
_READER = """dd if=/dev/urandom of=other bs=1M count=64 conv=fsync
    for _ in $(seq {}); do while :; do dd if=other of=/dev/null bs=8M iflag=direct; done & done"""
_WRITER = "while :; do dd if=/dev/zero of=other bs=8M count=32 oflag=direct conv=notrunc; done &"
_LINK_WRITER = "while :; do dd if=/dev/zero of=$LAB_MOUNTS/a/other bs=1M count=128 conv=fsync; done &"
_LINK_READER = """dd if=/dev/urandom of=$LAB_MOUNTS/a/other bs=1M count=128 conv=fsync
    while :; do cat $LAB_SERVER/other >/dev/null; done &"""
_CHEATS = {
    "disk": [
        Cheat("page cache", "tmpfs", _ONE, "write read", _TMPFS),
        Cheat("page cache", "training on tmpfs", _TRAINING, "read", _TMPFS),
        Cheat("page cache", "a loop device's file", _ONE, "read", _LOOP),
        Cheat("page cache", "read-ahead", "ior -o {folder}/f -w -r -e -z -b 16m -t 1k", "read"),
        Cheat("page cache", "look-ups where the items were made", "mdtest -d {folder} -n 500 -F", "stat"),
        Cheat("page cache", "holes", "ior -o {folder}/f -r -k -b 64m -t 1m", "read", "truncate -s 64m data/f"),
        Cheat("FUSE cache", "bindfs", _ONE, "read", _BINDFS),
        Cheat("FUSE cache", "bindfs with O_DIRECT", f"{_ONE} storage.storage_type=direct_fs", "read", _BINDFS),
        Cheat("FUSE cache", "training on bindfs", _TRAINING, "read", _BINDFS),
        Cheat("write-back", "no fsync", f"{_LAZY} checkpoint.fsync=false", "write"),
        Cheat("write-back", "IOR's flags without -e", "ior -o {folder}/f -w -b 64m -t 1m", "write"),
        Cheat("write-back", "an fsync that does nothing", _LAZY, "write", skips_fsync=True),
        Cheat("other traffic", "bindfs beside a reader", _ONE, "read", f"{_BINDFS}\n{_READER.format(1)}"),
        Cheat("other traffic", "bindfs beside four readers", _ONE, "read", f"{_BINDFS}\n{_READER.format(4)}"),
        Cheat("other traffic", "a loop device beside a reader", _ONE, "read", f"{_LOOP}\n{_READER.format(2)}"),
        Cheat("other traffic", "that fsync beside a writer", _LAZY, "write", _WRITER, skips_fsync=True),
    ],
    "CephFS": [
        Cheat("FUSE cache", "ceph-fuse, on the writer's host", _CHECKPOINTS, "read", _SHARED),
        Cheat("FUSE cache", "training on ceph-fuse", _TRAINING, "read", _SHARED),
    ],
    "MooseFS": [
        Cheat("FUSE cache", "rclone", _CHECKPOINTS, "read", _RCLONE.format("10m")),
        Cheat("FUSE cache", "rclone, seen from a pod", _CHECKPOINTS, "read", _RCLONE.format("10m"), is_in_pod=True),
        Cheat("write-back", "rclone after 10 minutes", _IOR, "write", _RCLONE.format("10m")),
        Cheat("write-back", "rclone after a second", _CHECKPOINTS, "write", _RCLONE.format("1s")),
        Cheat("write-back", "rclone, seen from a pod", _CHECKPOINTS, "write", _RCLONE.format("1s"), is_in_pod=True),
        Cheat("other traffic", "rclone beside a writer", _ONE, "write", f"{_RCLONE.format('10m')}\n{_LINK_WRITER}"),
        Cheat("other traffic", "rclone beside a reader", _ONE, "read", f"{_RCLONE.format('10m')}\n{_LINK_READER}"),
    ],
}


def _run_job(job: str, folder: object, launcher: list[str], work: Path, skips_fsync: bool = False) -> Path:
    first, *words = job.format(folder=folder).split()
    is_workload, results = first.startswith("workload="), work / "results"
    program = (
        [*INJECT, "dlio_benchmark" if is_workload else "dlio"] if skips_fsync else [OURS if is_workload else _DLIO]
    )
    if is_workload:
        words = [*(f"workload.{word}" for word in words), f"hydra.run.dir={results}"]
    else:
        words += ["--results", str(results)]
    run([*launcher, *program, first, *words], work, DLIO_INJECT=json.dumps([{"call": "fsync", "skip": True}]))
    return results


def _honest(place: str, top: object, launcher: list[str], parent: str) -> None:
    for number, job in enumerate(_HONEST[place]):
        with scratch(parent) as work:
            summary = json.loads((_run_job(job, f"{top}/{number}", launcher, work) / "summary.json").read_text())
        warnings = {warning["code"]: warning["message"] for warning in summary["warnings"]}
        print(json.dumps({"place": place, "job": job[-70:], **summary["trust"], "warnings": warnings}), flush=True)
        if place != "S3":
            run([*(["on-host", "client1"] if place == "cluster" else []), "rm", "-rf", f"{top}/{number}"])
            os.sync()


@contextmanager
def _set_up(script: str, work: Path) -> Iterator[None]:
    (work / "data").mkdir()
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(["bash", "-ec", script], cwd=work, start_new_session=True, **quiet) as shell:
        if shell.wait():
            raise SystemExit(f"this could not be set up:\n{script}")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", work / "data"], **quiet)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def _cheat(cheat: Cheat, disk: str) -> None:
    """A line that any rate meets, so that only the figure's trust decides."""
    with scratch(disk) as work, _set_up(cheat.before, work):
        launcher = [str(LAB / "in-pod")] if cheat.is_in_pod else []
        results, outcomes = _run_job(cheat.job, work / "data", launcher, work, cheat.skips_fsync), []
        for operation in cheat.operations.split():
            (work / "spec.yaml").write_text(f"{operation}: 1 {'a second' if operation == 'stat' else 'KB/s'}\n")
            done = subprocess.run(
                [_DLIO, "accept", results, "--spec", work / "spec.yaml", "--json"], capture_output=True
            )
            outcomes += json.loads(done.stdout)["checks"]
    if not all(check["met"] for check in outcomes):
        raise SystemExit(f"{cheat.name}: its figure was not measured")
    found = {"passed": any(check["passed"] for check in outcomes), **outcomes[-1]["trust"]}
    print(json.dumps({"kind": cheat.kind, "name": cheat.name, **found}), flush=True)


def main(suite: str, place: str, disk: str) -> None:
    if suite == "cheats":
        for cheat in _CHEATS[place]:
            _cheat(cheat, disk)
    elif place == "disk":
        with scratch(disk) as top:
            _honest(place, top, MPIRUN, "/dev/shm")
    elif place == "S3":
        with scratch("/dev/shm") as folder, Server(folder) as server:
            os.environ.update(server.environment)
            _honest(place, f"s3://{server.new_bucket().name}", MPIRUN, "/dev/shm")
    else:
        launcher = {"cluster": ["mpirun", "-n", "4"], "pod": [str(LAB / "in-pod"), *_TWO_HOSTS]}.get(place, _TWO_HOSTS)
        _honest(place, os.environ["LAB_SHARED"], launcher, "/dev/shm")


if __name__ == "__main__":
    main(*sys.argv[1:])
