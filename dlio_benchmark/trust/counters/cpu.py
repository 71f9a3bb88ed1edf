"""The time that a host's CPUs have spent. The format of /proc/stat is in Documentation/filesystems/proc.rst."""

import os
from collections.abc import Set
from typing import NamedTuple

from dlio_benchmark.trust.counters.base import proc_path, text_of


class CpuTimes(NamedTuple):
    program_seconds: float  # in programs' own code, of this job or any other
    busy_seconds: float  # also in the kernel, and taken by a hypervisor
    all_seconds: float


def cpu_times(cpus: Set[int]) -> CpuTimes:
    program = idle = total = 0
    for line in text_of(proc_path("stat")).splitlines():
        name, _, rest = line.partition(" ")
        if not name.startswith("cpu"):
            break
        if name[3:].isdigit() and int(name[3:]) in cpus:
            ticks = list(map(int, rest.split()[:8]))  # the guests' time that follows is counted in the first two
            program, idle, total = program + ticks[0] + ticks[1], idle + ticks[3] + ticks[4], total + sum(ticks)
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    return CpuTimes(program / ticks_per_second, (total - idle) / ticks_per_second, total / ticks_per_second)
