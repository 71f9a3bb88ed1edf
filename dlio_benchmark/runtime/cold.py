"""Making a read cold, by eviction or by the user's own command, and counting the evidence."""

import os
import shlex
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.secrets import redact_output
from dlio_benchmark.errors import BenchmarkError, InputError, MissingError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.terminal import tell
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import GIB, KIB, format_size

_SENT_WITH_LOOKUP_BYTES = 64 * KIB  # GlusterFS answers the look-up of a file up to this size with its content
_POLL_SECONDS = 0.01
_SHOWN_BYTES = 2**20


def is_warmed_by_lookup(file_bytes: int) -> bool:
    """Such a file is best not evicted on a host that has never had it."""
    return file_bytes <= _SENT_WITH_LOOKUP_BYTES


def make_cold(
    context: RunContext, storage: Storage, keys: Iterable[str], are_ours: bool = True, may_be_lost: bool = False
) -> Counter[str]:
    """Evict each file from this host's cache. The counts feed `cached_fraction`. Another tool's may have holes.

    A file that `may_be_lost` is left for the read to report.
    """
    counts: Counter[str] = Counter()

    def evict() -> None:
        for key in keys:
            context.activity.file = storage.locate(key)
            try:
                size_bytes, cached_bytes = storage.evict(key)
            except MissingError:
                if may_be_lost:
                    continue
                raise
            counts.update(
                probed_bytes=size_bytes, cached_bytes=cached_bytes or 0, cache_unknown_files=cached_bytes is None
            )
            if not are_ours:
                counts.update(hole_bytes=storage.hole_bytes(key))
            context.activity.advance()

    if storage.traits.client_cache:
        context.run(evict)
    return counts


def small_data(cluster: Cluster, bytes_by_host: list[int]) -> list[Notice]:
    risks = _at_risk(cluster, bytes_by_host)
    if not any(risks):
        return []
    host = risks.index(True)
    data, memory = format_size(bytes_by_host[host]), format_size(cluster.hosts[host].memory_bytes)
    return [Notice("small_data", f"A host's data is {data}, under 3 times its {memory} of RAM.")]


def report_data_size(outcome: Outcome, cluster: Cluster, bytes_by_host: list[int], is_stored: bool) -> None:
    """Under DLIO's keys, and with a warning if a cache could hold it."""
    outcome.summary.data_size_per_host_GB = fmean(bytes_by_host) / GIB
    outcome.summary.potential_caching = list(map(int, _at_risk(cluster, bytes_by_host)))
    if is_stored:
        outcome.notices += small_data(cluster, bytes_by_host)


def require_flush_command(context: RunContext) -> None:
    """Before the run, on each host."""
    words = shlex.split(context.settings.run.flush_command)
    if words and context.leads_host and not context.run(lambda: shutil.which(words[0])):
        raise InputError(
            f"run.flush_command cannot start: {context.group.host} has no such program. Correct it; no shell is used.",
            words[0],
        )


def flush_caches(context: RunContext) -> None:
    """A collective. It runs `run.flush_command` once on each host, without a shell."""
    line = context.settings.run.flush_command
    context.activity.enter("the flush command")
    if shlex.split(line) and context.leads_host:
        context.run(lambda: _run(line, context.activity))
    context.group.barrier()


def _run(line: str, activity: Activity) -> None:
    """Its output may repeat a secret, so it goes through us. A file needs no reader while the command runs."""
    with tempfile.TemporaryFile() as output:
        try:
            _spawn(shlex.split(line), output.fileno(), activity)
        finally:
            output.seek(0)
            tell(redact_output(line, output.read(_SHOWN_BYTES).decode(errors="replace")), end="")


def _spawn(words: list[str], output_fd: int, activity: Activity) -> None:
    """posix_spawn, as a fork is not safe once MPI has started. With no terminal, the command cannot prompt."""
    redirections = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, output_fd, 1),
        (os.POSIX_SPAWN_DUP2, output_fd, 2),
    ]
    try:
        pid = os.posix_spawnp(words[0], words, os.environ, file_actions=redirections, setsid=True)
    except OSError as error:
        raise BenchmarkError(f"run.flush_command cannot start: {error.strerror}. Correct it.", words[0]) from None
    while True:
        ended_pid, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended_pid:
            break
        time.sleep(_POLL_SECONDS)
        if activity.cancelled:
            os.killpg(pid, signal.SIGKILL)
    if status := os.waitstatus_to_exitcode(wait_status):
        raise BenchmarkError(f"run.flush_command exited with status {status}. Correct it.", words[0])


def _at_risk(cluster: Cluster, bytes_by_host: list[int]) -> list[bool]:
    """For each host, whether its data is so small that a cache could hold it."""
    return [size < CACHE_MARGIN * host.memory_bytes for host, size in zip(cluster.hosts, bytes_by_host, strict=True)]
