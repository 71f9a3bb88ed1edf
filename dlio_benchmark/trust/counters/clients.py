"""The counters that NFS's and Lustre's clients keep of what they exchange with their servers."""

import re

from dlio_benchmark.machine import Mount, unescaped
from dlio_benchmark.trust.counters.base import Counters, Reading, proc_path, sys_path, text_of

# Places in the `bytes:` line, as the kernel's linux/nfs_iostat.h orders them. The first four count the cache too.
_SERVER_READ_BYTES, _SERVER_WRITTEN_BYTES = 4, 5


def nfs_counters(mount: Mount, device_number: int) -> Counters | None:
    def read() -> dict[str, Reading]:
        for entry in reversed(
            text_of(proc_path("self/mountstats")).split("device ")
        ):  # the last mount hides the others
            point = re.match(r"\S+ mounted on (\S+) with fstype nfs", entry)
            if point and unescaped(point[1]) == mount.point and (line := re.search(r"\bbytes:(.*)", entry)):
                counts = list(map(int, line[1].split()))
                requests = sum(map(int, re.findall(r"\bREAD(?:_PLUS)?: (\d+)", entry)))
                return {"nfs": Reading(counts[_SERVER_READ_BYTES], counts[_SERVER_WRITTEN_BYTES], requests)}
        return {}

    return Counters(read, counts_requests=True, device_number=device_number) if read() else None


def lustre_counters(mount: Mount) -> Counters | None:
    """Those of the RPCs to each target. The ones under `llite` count system calls, and so the cache too.

    A line reads `NAME COUNT samples [bytes] MIN MAX SUM`. Newer clients keep the files where only root can read them.
    """
    name = mount.source.rpartition(":/")[2].partition("/")[0]
    for top in (proc_path("fs/lustre"), sys_path("kernel/debug/lustre")):
        try:
            files = [*top.glob(f"osc/{name}-OST*/stats"), *top.glob(f"mdc/{name}-MDT*/stats")]
        except OSError:
            continue
        if any("osc" in file.parts and text_of(file) for file in files):
            break
    else:
        return None

    def read() -> dict[str, Reading]:
        text = "\n".join(map(text_of, files))
        reads = re.findall(r"(?m)^read_bytes +(\d+) samples \S+ \d+ \d+ (\d+)", text)
        writes = re.findall(r"(?m)^write_bytes +\d+ samples \S+ \d+ \d+ (\d+)", text)
        read_bytes, requests = sum(int(total) for _, total in reads), sum(int(count) for count, _ in reads)
        return {"lustre": Reading(read_bytes, sum(map(int, writes)), requests)}

    return Counters(read, counts_requests=True)
