"""Result folders with chosen figures: ours, from the stored version 1 sample, and DLIO's, made from nothing."""

import json
from datetime import datetime, timedelta
from statistics import fmean

import yaml
from support import SAMPLES

GIB = 2**30
NOON = datetime(2026, 1, 5, 12)
# For a real run that must pass: other tests share its disk.
ON_A_BUSY_DISK = ("--allow", "other_traffic,unwitnessed")


def is_proved_but_for_other_tests(trust):
    return trust["level"] != "refuted" and set(trust["reasons"]) <= {"other_traffic"}


def our_run(folder, write=None, read=None, at=0, seed="seed", section=None, **changes):
    """`write` and `read` are rates in GiB/s. The run starts `at` seconds after noon and lasts 100."""
    summary = json.loads((SAMPLES / "result-v1/summary.json").read_text())
    checkpointing = summary["checkpointing"]
    checkpointing |= {"size_bytes": 10 * GIB, "mode": "full", "payload": {"seed": seed}} | (section or {})
    for phase, rates in (("save", write), ("load", read)):
        if not rates:
            del checkpointing[phase]
            continue
        durations = [10 / rate for rate in rates]
        checkpointing[phase] |= {
            "durations_seconds": durations,
            "rate_mean_gib_per_second": fmean(rates),
            "aggregate_gib_per_second": 10 / fmean(durations),
        }
    for key, offset in (("started_utc", at), ("ended_utc", at + 100)):
        summary[key] = f"{(NOON + timedelta(seconds=offset)).isoformat()}+00:00"
    for key, value in changes.items():
        summary[key] = summary[key] | value if isinstance(value, dict) else value
    folder.mkdir(parents=True)
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def dlio_run(folder, phases, at=0, ranks_kept=1, checkpoint_folder="/ckpt", fsync=True):
    """Ten checkpoints of 100 GiB in each phase, 5 s apart. Rank 0 takes 10 s for each, and rank 1 takes 20."""
    (folder / "dlio_config").mkdir(parents=True)
    metric, clock, stats = {"checkpoint_size_GB": 100.0}, NOON + timedelta(seconds=at), [{}, {}]
    for phase in ("save", "load"):
        rate, seconds = (10.0, 10.0) if phase in phases else (float("nan"), float("nan"))
        metric |= {
            f"{phase}_checkpoint_io_mean_GB_per_second": rate,
            f"{phase}_checkpoint_duration_mean_seconds": seconds,
        }
        for number in range(1, 11) if phase in phases else ():
            for rank, own in enumerate(stats):
                own[f"{phase}_ckpt{number}"] = {"start": clock.isoformat(), "duration": 10.0 * (rank + 1)}
            clock += timedelta(seconds=25)
    times = {"start": (NOON + timedelta(seconds=at)).isoformat(), "end": clock.isoformat()}
    hosts = {"num_accelerators": 2, "num_hosts": 2, "host_memory_GB": [512.0, 0.0], "host_cpu_count": [64, 0]}
    (folder / "summary.json").write_text(json.dumps({"metric": metric, **times, **hosts}))
    for rank in range(ranks_kept):
        (folder / f"{rank}_per_epoch_stats.json").write_text(json.dumps({"1": times | stats[rank]}))
    workload = {
        "model": {"name": "llama_70b"},
        "workflow": {"train": False, "checkpoint": True},
        "checkpoint": {"checkpoint_folder": checkpoint_folder, "time_between_checkpoints": 5, "fsync": fsync},
        "storage": {"storage_options": {"secret_access_key": "hunter2"}},
    }
    (folder / "dlio_config/config.yaml").write_text(yaml.safe_dump({"workload": workload}))
    return folder


IOR_TEXT = """\
IOR-4.0.0: MPI Coordinated Test of Parallel I/O
Began               : Mon Jan  5 12:00:00 2026
Command line        : ior -w -r -F -e -C -b 2m -t 1m -i 2
Options:
access              : file-per-process
segments            : 1
ordering in a file  : sequential
ordering inter file : constant task offset
nodes               : 2
tasks               : 8
Results:
access bw(MiB/s) IOPS Latency(s) block(KiB) xfer(KiB) open(s) wr/rd(s) close(s) total(s) iter
------ --------- ---- ---------- ---------- --------- ------- -------- -------- -------- ----
write  1536.00   1536 0.001      2048.00    1024.00   0.0001  0.010    0.0001   0.0104   0
WARNING: a line of the log
read   4096      4096 0.001      2048.00    1024.00   0.0001  0.003    0.0001   0.0039   0
write  1536.00   1536 0.001      2048.00    1024.00   0.0001  0.010    0.0001   0.0104   1
read   4096      4096 0.001      2048.00    1024.00   0.0001  0.003    0.0001   0.0039   1
Summary of all tests:
Finished            : Mon Jan  5 12:00:01 2026
"""

MDTEST_TEXT = """\
-- started at 01/05/2026 12:00:00 --
mdtest-4.0.0 was launched with 8 total task(s) on 2 node(s)
Command line used: mdtest '-n' '1000' '-i' '5' '-N' '1'
8 tasks, 8000 files/directories
SUMMARY rate (in ops/sec): (of 5 iterations)
   Directory creation   60000.000    60000.000    60000.000   0.000
   File creation       120000.000   120000.000   120000.000   0.000
   File stat      :    400000.000   400000.000   400000.000   0.000
   File read                0.000        0.000        0.000   0.000
SUMMARY time (in sec): (of 5 iterations)
   File creation            0.067        0.067        0.067   0.000
-- finished at 01/05/2026 12:00:09 --
"""
