"""Whatever the settings and the pauses, no figure passes its physical ceiling, and the bytes are the system calls'."""

import os
import re
import signal
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import Runner, processes_with, tracing, wait_until

pytestmark = pytest.mark.slow

CALL_SECONDS = 0.002  # added to each read and write
SLOW_CALLS = [{"call": call, "sleep": CALL_SECONDS} for call in ("pwrite", "preadv")]

pauses = st.lists(st.tuples(st.floats(0, 0.15), st.floats(0.05, 0.4)), max_size=2)
ranks = st.integers(1, 2)


@contextmanager
def traced_runner():
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder))
        launcher, trace = tracing(runner, "pwrite64,preadv,preadv2")

        def bytes_of(call, name):
            return sum(map(int, re.findall(rf"(?m)^{call}\w*\(\d+<[^>]*/{name}>.* = (\d+)$", trace())))

        yield runner, {"launcher": launcher, "faults": SLOW_CALLS}, bytes_of
        runner.kill_all()


def finish_with(job, pauses):
    """Once the run has begun, the last rank is suspended now and then, as on a busy host.

    These sleeps wait for nothing: they are the disturbance under which the figures must hold.
    """
    wait_until(lambda: (job.results / "unfinished.json").exists() or job.process.poll() is not None)
    for after, seconds in pauses:
        time.sleep(after)
        with suppress(ProcessLookupError, ValueError):
            pid = max(processes_with(job.token))
            os.kill(pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(pid, signal.SIGCONT)
    return job.finish().summary


def assert_possible(phase, spans, ranks):
    threads = ranks * phase["buffers"]["count"]
    assert sum(span["duration_seconds"] for span in spans) >= phase["io_calls"] * CALL_SECONDS / threads
    ceiling_gib_per_second = threads * phase["buffers"]["chunk_bytes"] / CALL_SECONDS / 2**30
    assert max(phase["aggregate_gib_per_second"], phase["rate_mean_gib_per_second"]) <= ceiling_gib_per_second


@settings(max_examples=6)
@given(ranks, st.integers(1, 3), st.sampled_from(["64KiB", "1MiB"]), st.sampled_from(["sampled", "none"]), pauses)
def test_checkpoints(ranks, threads, chunk, verify, pauses):
    keys = {"run.scale": 0.1, "streaming.threads": threads, "streaming.chunk_size": chunk, "streaming.verify": verify}
    with traced_runner() as (runner, options, bytes_of):
        section = finish_with(runner.start_checkpoints(2, 2, keys, ranks=ranks, **options), pauses)["checkpointing"]
        for name, call in (("save", "pwrite"), ("load", "preadv")):
            spans = section[name]["checkpoints"]
            assert_possible(section[name], spans, ranks)
            assert sum(span["bytes"] for span in spans) == bytes_of(call, r"[^/]*\.pt")


@settings(max_examples=6)
@given(ranks, st.sets(st.sampled_from(["-F", "-z", "-g", "-s 3", "-D 0.05"])), st.sampled_from(["16k", "256k"]), pauses)
def test_bandwidth(ranks, flags, transfer, pauses):
    with traced_runner() as (runner, options, bytes_of):
        words = ["ior", "-o", runner.data / "f", *f"-w -r -e -k -b 2m -t {transfer} {' '.join(sorted(flags))}".split()]
        section = finish_with(runner.start("dlio", words, ranks=ranks, **options), pauses)["bandwidth"]
        for name, call in (("write", "pwrite"), ("read", "preadv")):
            spans = section[name]["iterations"]
            assert_possible(section[name], spans, ranks)
            assert sum(span["bytes"] for span in spans) == bytes_of(call, r"f[.\d]*")


@settings(max_examples=6)
@given(ranks, st.sampled_from(["npz", "npy", "tfrecord"]), st.integers(0, 3), st.sampled_from([0.001, 0.1]), pauses)
@example(1, "npz", 1, 0.2, [(0.1, 1.0)])
def test_training(ranks, kind, threads, compute_seconds, pauses):
    keys = {"dataset.format": kind, "reader.read_threads": threads, "train.computation_time": compute_seconds}
    with traced_runner() as (runner, options, bytes_of):
        summary = finish_with(runner.start_training(keys, generate=True, ranks=ranks, **options), pauses)
        (epoch,) = summary["training"]["train"]["epochs"]
        assert max(epoch["samples_per_second"], epoch["wall_samples_per_second"]) <= 2 * ranks / compute_seconds
        readers = max(1, summary["training"]["read_threads"])  # asked for one, the run chooses for itself
        assert epoch["wall_samples_per_second"] <= ranks * readers / CALL_SECONDS and epoch["au_percent"] <= 100
        assert epoch["bytes"] == bytes_of("preadv", rf"img[^/]*\.{kind}")
