"""What the proof of ownership costs, and jobs that race for one folder."""

import os
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import LAB, OURS, Bench, Figures, overrides, run, scratch

_FILES = 100_000
_RACES = "20"
_DLIO = str(Path(OURS).with_name("dlio"))


def _cold_seconds(command: list[object], folder: Path, wanted: str = "") -> Figures:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
    run([_DLIO, "clean", folder / "empty"])  # the files are cold, and the program is not
    began = time.monotonic()
    if wanted not in (output := run(command, folder)):
        raise SystemExit(f"not every file was proved:\n{output[-500:]}")
    return {"seconds": time.monotonic() - began}


def proof(bench: Bench) -> None:
    """`dlio clean` without --yes, from its start to its end, against `head` with the names at hand."""
    if os.geteuid():
        print("proof / head: not measured, as only root can empty the kernel's caches")
        return
    for kind in ("npz", "jpeg"):
        with scratch(bench.disk) as folder:
            settings = {"dataset.data_folder": folder / "data", "dataset.format": kind, "dataset.num_files_eval": 0}
            settings |= {"dataset.num_files_train": _FILES, "dataset.num_subfolders_train": 0}
            settings |= {"dataset.record_length_bytes": 10_000, "workflow.generate_data": True, "workflow.train": False}
            run([OURS, "workload=default", *overrides(settings), "hydra.run.dir=results"], folder)
            (folder / "empty").mkdir()
            (folder / "names").write_text("\n".join(sorted(map(str, folder.glob("data/train/*")))))
            contenders = {
                "ours": partial(_cold_seconds, [_DLIO, "clean", "data"], folder, f"has {_FILES + 1:,} files"),
                "head": partial(_cold_seconds, ["sh", "-c", "xargs head -c 4096 <names >/dev/null"], folder),
            }
            results = bench.race(contenders, steady_bytes=1 << 20)
            bench.ratio(f"proving {_FILES:,} {kind} files, cold", results, "seconds", "head", most=1.5)


def races(bench: Bench) -> None:
    """On two bindfs mounts, MinIO, NFS and MooseFS. It needs what `make test-cluster` needs."""
    for tests in ("ownership/test_races.py", "cluster/test_file_systems.py::test_jobs_that_race"):
        command = [sys.executable, "-m", "pytest", "-q", LAB.parent / tests]
        print(f"{tests}, {_RACES} rounds each:", run(command, DLIO_TEST_RACES=_RACES, CI="true").splitlines()[-1])


SUITES = {"proof": proof, "races": races}
