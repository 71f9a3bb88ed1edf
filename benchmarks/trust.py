"""What the witness costs, and whether it refutes honest runs."""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.harness import LAB, MPIRUN, OURS, Bench, run, scratch
from dlio_benchmark import machine
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.trust.counters.route import over_network, route_to_folder
from dlio_benchmark.trust.observer import Observer

_DLIO = str(Path(sys.executable).with_name("dlio"))
_CHECKPOINTS = (
    "workload=llama3_8b run.scale=0.0002 checkpoint.checkpoint_folder={folder} checkpoint.time_between_checkpoints=0 "
    "checkpoint.num_checkpoints_write=2 checkpoint.num_checkpoints_read=2"
)
_TRAINING = (
    "workload=unet3d_b200 workflow.generate_data=true dataset.data_folder={folder} dataset.num_files_train=80 "
    "dataset.record_length_bytes=200000 dataset.record_length_bytes_stdev=0 reader.batch_size=1 reader.read_threads=1 "
    "train.epochs=2 train.computation_time=0.002"
)
_HONEST_JOBS = [
    _CHECKPOINTS,
    *(
        f"{_CHECKPOINTS} {change}"
        for change in (
            "run.scale=0.000002",
            "storage.storage_type=direct_fs",
            "streaming.write_behind=false",
            "streaming.chunk_size=16KiB streaming.threads=1",
            "payload.compress_ratio=2",
            "run.keep_checkpoints=1",
            "incremental.method=tree",
            "tiering.scratch_folder={scratch} checkpoint.num_checkpoints_read=0",
        )
    ),
    *(f"{_TRAINING} dataset.format={name}" for name in ("npz", "tfrecord", "hdf5")),
    "ior -o {folder}/f -w -r -e -F -b 8m -t 1m -i 2",
    "ior -o {folder}/f -w -r -e -b 4m -t 256k -s 2",
    "ior -o {folder}/f -w -r -e -F -z -b 1m -t 4k --posix.odirect",
    "ior -o {folder}/f -w -r -e -F -b 64m -t 1m -D 0.05",
    "mdtest -d {folder} -n 50 -F -w 8k -e 8k -y",
]


def _trust_of(job: str, folder: Path, launcher: list[str], tmpfs: str) -> str:
    with scratch(tmpfs) as own:
        first, *words = job.format(folder=folder, scratch=own / "scratch").split()
        if first.startswith("workload="):
            run([*launcher, OURS, first, *(f"workload.{word}" for word in words), f"hydra.run.dir={own}"], own)
        else:
            run([*launcher, _DLIO, first, *words, "--results", own], own)
        trust = json.loads((own / "summary.json").read_text())["trust"]
    print(f"    {trust['level']} {' '.join(trust['reasons'])}: {job[-60:]}", file=sys.stderr, flush=True)
    return str(trust["level"])


def honest_runs(bench: Bench) -> None:
    """On the disk, and then again inside each lab."""
    shared = os.environ.get("LAB_SHARED")
    launcher = [*MPIRUN, str(LAB / "as-host")] if shared else MPIRUN
    levels: Counter[str] = Counter()
    with scratch(bench.tmpfs if shared else bench.disk) as own:
        for number, job in enumerate(_HONEST_JOBS):
            levels[_trust_of(job, Path(shared or own) / str(number), launcher, bench.tmpfs)] += 1
    place = machine.mount_of(os.environ["LAB_MOUNTS"] + "/a" if shared else bench.disk).type
    bench.judge(
        f"share of honest runs on {place} that are not refuted",
        1 - levels["refuted"] / levels.total(),
        1,
        0,
        str(dict(levels)),
    )
    for lab in () if shared else ("with-moosefs", "with-nfs"):
        again = ["env", f"PYTHONPATH={LAB.parent.parent}", sys.executable, "-m", "benchmarks", "honest_runs"]
        print(run([LAB / lab, *again], LAB_SECONDS="900"), flush=True)


def witness_cost(bench: Bench) -> None:
    """The first and the last reading are made outside the span, so only those within it can cost it time."""
    for label, folder in (("a disk", bench.disk), ("the network", None)):
        route = route_to_folder(os.path.abspath(folder)) if folder else over_network()
        observer, cost_seconds = Observer(route, machine.usable_cpus(), writes=True), 0.0
        observer.start()
        watch = Stopwatch(1)
        while time.perf_counter() < watch.started + 5:
            time.sleep(0.02)
            began = time.thread_time()
            observer.sample()
            cost_seconds += time.thread_time() - began
        bench.judge(f"percent of one core that watching {label} takes", 100 * cost_seconds / 5, most=1)


SUITES = {suite.__name__: suite for suite in (honest_runs, witness_cost)}
