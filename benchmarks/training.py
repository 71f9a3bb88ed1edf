"""Loading and generating beside DLIO, on tmpfs, with compute time near zero. Both load the files that DLIO made."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import DLIO, in_folder
from benchmarks.harness import MPIRUN, OURS, Bench, Figures, overrides, run, scratch, summary_of
from dlio_benchmark.cli.compose import compose_workload
from dlio_benchmark.cli.requests import as_yaml
from dlio_benchmark.machine import proc_table

_FILES = {"retinanet_b200": 9600, "unet3d_b200": 28}


def _command(program: str, name: str, folder: Path, data: Path, generate: bool) -> list[object]:
    settings: dict[str, object] = {
        "dataset.data_folder": data,
        "dataset.num_files_train": _FILES[name],
        "train.epochs": 3,
    }
    settings |= {"train.computation_time": 0.00001, "workflow.generate_data": generate, "workflow.train": not generate}
    settings |= {
        "reader.multiprocessing_context": "fork",
        "dataset.record_length_bytes_resize": 2097152 * name.startswith("unet"),
    }
    settings |= {"output.metric.exclude_start_steps": 0}  # or prefetch would hide half of so short an epoch
    (folder / "workload").mkdir()
    (folder / "workload/bench.yaml").write_text(
        as_yaml(compose_workload([f"workload={name}", *overrides(settings)], None).workload)
    )
    return [*MPIRUN, program, f"--config-dir={folder}", "workload=bench"]


def _no_sudo(folder: Path) -> str:
    """DLIO asks sudo to drop every cache of the machine. This PATH has a sudo that declines."""
    (folder / "sudo").write_text("#!/bin/sh\nexit 1\n")
    (folder / "sudo").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def _memory_mib(folder: Path) -> float:
    """Proportional set size of the job's processes, so that forked workers share what they share."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").resolve() == folder and "mpirun" not in (process / "comm").read_text():
                total += int(proc_table(f"{process}/smaps_rollup").get("Pss", "0").split()[0])
    return total / 1024


def _load(program: str, name: str, data: Path, folder: Path) -> Figures:
    with ThreadPoolExecutor() as pool:
        running = pool.submit(summary_of, _command(program, name, folder, data, False), folder, PATH=_no_sudo(folder))
        peak = 0.0
        while not running.done():
            peak = max(peak, _memory_mib(folder))
            time.sleep(1)
    return {"samples": median(running.result()["metric"]["train_throughput_samples_per_second"]), "memory": peak}


def _generate(program: str, name: str, folder: Path) -> Figures:
    """From the making of the folder to the last file's last write, so that start-up is left out."""
    run(_command(program, name, folder, folder / "data", True), folder)
    made = float(run(["stat", "--format=%.6W", folder / "data/train"]))
    files = [path.stat() for path in (folder / "data/train").iterdir()]
    seconds = max(file.st_mtime for file in files) - made
    return {"rate": sum(file.st_size for file in files) / 2**30 / seconds}


def _race(bench: Bench, trial: Callable[..., Figures], *arguments: object) -> dict[str, list[Figures]]:
    programs = {"ours": OURS, "DLIO": DLIO}
    return bench.race(
        {
            who: in_folder(bench.tmpfs, partial(trial, program, *arguments))
            for who, program in programs.items()
            if program
        }
    )


def generation(bench: Bench) -> None:
    for name in _FILES:
        bench.ratio(f"{name} generation", _race(bench, _generate, name), "rate", "DLIO", 1.5)


def loading(bench: Bench) -> None:
    for name, least in (("retinanet_b200", 2), ("unet3d_b200", 1.5)):
        with scratch(bench.tmpfs) as source:
            run(_command(DLIO or OURS, name, source, source / "data", True), source)
            results = _race(bench, _load, name, source / "data")
        bench.ratio(f"{name} samples a second", results, "samples", "DLIO", least)
        bench.ratio(f"{name} memory", results, "memory", "DLIO", most=0.25)


SUITES = {suite.__name__: suite for suite in (generation, loading)}
