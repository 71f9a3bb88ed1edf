"""bandwidth.queue_depth, through io_uring, through Linux AIO where that is forbidden, and through threads."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support import files_in, flip_bit, overrides, overwrite, tracing, wait_until

from dlio_benchmark.io.transfer_queue import refusal_of

KIB, MIB = 2**10, 2**20
FORBID = [sys.executable, Path(__file__).with_name("forbid.py")]
SUBMITTING_CALL = {"io_uring": "io_uring_enter", "aio": "io_submit"}


@pytest.fixture(params=SUBMITTING_CALL)
def engine(request, disk):
    if refusal := refusal_of(request.param, 4, 2):
        pytest.skip(f"{request.param}: {refusal}")
    return request.param


@pytest.fixture
def start(runner, engine):
    def start(flags, launcher=(), **options):
        line = f"ior -a AIO --posix.odirect --aio.max-pending=8 --aio.granularity 2 -o {runner.data}/f {flags}"
        if engine == "aio":
            launcher = [*launcher, *FORBID, "io_uring_setup"]
        return runner.start("dlio", line.split(), launcher=launcher, **options)

    return start


@pytest.fixture
def ior(start):
    return lambda flags, **options: start(flags, **options).finish()


def injecting(runner, call, fault):
    launcher, trace = tracing(runner, call)
    return [*launcher, "-e", f"inject={call}:{fault}"], trace


@pytest.mark.slow
def test_one_thread_keeps_that_many_in_flight_and_the_bytes_are_the_usual_ones(runner, ior, engine):
    launcher, trace = tracing(runner, "pwrite64,preadv,preadv2,io_submit,io_uring_enter")
    shape = "-z -k -s 3 -b 1200k -t 4k"
    done = ior(f"-w -r {shape}", ranks=2, launcher=launcher)
    section = done.summary["bandwidth"]
    assert (section["queue_depth"], section["queue_engine"]) == (8, engine) and f"through {engine}" in done.out
    submitted = re.findall(rf"{SUBMITTING_CALL[engine]}\(.* = ([1-9]\d*)$", trace(), re.M)
    assert submitted == ["2"] * 1800 and not re.search(r"(pwrite64|preadv2?)\(\d+<.*/f>", trace())
    for phase in (section["write"], section["read"]):
        seconds, buffers = phase["durations_seconds"][0], phase["buffers"]
        assert phase["io_calls"] == 1800 and phase["iterations"][0]["bytes"] == 7200 * KIB
        assert 0 < phase["mean_in_flight"] <= 8 and phase["latency_seconds"]["max"] < seconds
        assert buffers["count"] == 1 and 0 < buffers["io_seconds"] + buffers["fill_seconds"] < seconds
    assert runner.dlio("ior", "-R", "-o", runner.data / "f", *shape.split(), ranks=2).status == 0


@pytest.mark.parametrize(
    "flags",
    [
        "-r -t 4k -z",
        "-R -t 4k",
        "-r -t 256k",
        *(
            pytest.param(flags, marks=pytest.mark.slow)
            for flags in ("-r -t 8k", "-R -t 4k -z", "-r -t 256k -z", "-R -t 256k")
        ),
    ],
)
def test_wrong_data_is_found(runner, ior, flags):
    assert runner.dlio("ior", "-w", "-k", "-b", "6m", "-o", runner.data / "f").status == 0
    offset = 5 * MIB + 3 * 512
    if "-R" in flags:
        flip_bit(runner.data / "f", offset := offset + 100)
    else:
        overwrite(runner.data / "f", offset, bytes(512))
    message = ior(f"-b 6m {flags}").error(1, "wrong data")
    assert 0 <= int(re.search(r"offset (\d+)", message)[1]) - offset < 8


def test_a_short_read_is_an_error(runner, ior):
    assert ior("-w -k -b 6m -t 1m").status == 0
    os.truncate(runner.data / "f", 5 * MIB + 8 * KIB)
    ior("-r -b 6m -t 1m").error(1, f"ends at offset {5 * MIB + 8 * KIB}")


@pytest.mark.parametrize("limit_bytes", [20 * MIB, 20 * MIB + 8 * KIB], ids=["refused", "short"])
def test_a_write_that_fails_or_is_short_ends_the_job(ior, limit_bytes):
    done = ior("-w -b 21m -t 1m", launcher=["prlimit", f"--fsize={limit_bytes}"])
    done.error(1, "write", "File too large", "ulimit -f")


def test_a_deadline_leaves_the_first_so_many_and_wear_out_evens_them(runner, ior):
    section = ior("-w -R -k -F -b 100g -t 4k -D 0.05 -O stoneWallingWearOut=1", ranks=2).summary["bandwidth"]
    first, second = files_in(runner.data).values()
    assert first == second == section["write"]["iterations"][0]["bytes"] / 2 and section["read"]["verified"]


def test_a_deadline_that_has_passed_starts_one_call(ior):
    section = ior("-w -R -b 1g -t 4k -D 0.000001").summary["bandwidth"]
    assert section["write"]["io_calls"] == section["read"]["io_calls"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("error", ["EINTR", "EAGAIN"])
def test_a_call_that_is_interrupted_or_short_of_room_is_made_again(runner, ior, engine, error):
    assert ior("-w -k -b 4m -t 4k").status == 0
    launcher, trace = injecting(runner, SUBMITTING_CALL[engine], f"error={error}:when=3+7")
    assert ior("-R -b 4m -t 4k", launcher=launcher).summary["bandwidth"]["read"]["io_calls"] == 1024
    assert "INJECTED" in trace()


@pytest.mark.slow
def test_a_stuck_queue_is_reported_and_a_slow_one_is_not(runner, ior, engine):
    launcher, _ = injecting(runner, SUBMITTING_CALL[engine], "delay_enter=100ms")
    assert ior("-w -b 160k -t 4k --stall-timeout 1", launcher=launcher).status == 0
    launcher, _ = injecting(runner, SUBMITTING_CALL[engine], "delay_enter=4s:when=9")
    ior("-w -b 1m -t 4k --stall-timeout 1", launcher=launcher).error(0, "stuck", "write 1 of 1", "data/f")


@pytest.mark.slow
def test_a_signal_ends_the_writes_and_a_rerun_replaces_the_file(runner, start, ior):
    job = start("-w -z -b 100g -t 4k -D 100")
    wait_until(lambda: (runner.data / "f").exists() and (runner.data / "f").stat().st_blocks > 1000)
    job.process.send_signal(signal.SIGTERM)
    job.finish(20).error(0, "SIGTERM")
    assert ior("-w").status == 0 and not os.listdir(runner.data)


def random_reads(runner, settings=None, **options):
    keys = {"run.folder": runner.data, "run.scale": 0.001, "bandwidth.iterations": 1} | (settings or {})
    return runner.benchmark("workload=random_reads", *overrides(keys), **options)


@pytest.mark.parametrize("calls", ["io_uring_setup,io_setup", "io_uring_enter,io_getevents"])
@pytest.mark.slow
def test_where_one_rank_is_forbidden_both_threads_serve_on_all(runner, disk, calls):
    launcher = ["mpirun", "-n", 2, "--bind-to", "none", *FORBID, calls]
    done = random_reads(runner, launcher=launcher, env={"FORBID_RANK": "1"})
    section = done.summary["bandwidth"]
    assert (section["queue_engine"], section["read"]["buffers"]["count"]) == ("threads", 32)
    assert re.search("io_uring: Operation not permitted.*aio: Operation not", done.warnings["queue_by_threads"])


@pytest.mark.parametrize("settings", [{"bandwidth.direct": False}, {"storage.storage_type": "discard"}], ids=str)
def test_without_direct_io_threads_serve(runner, settings):
    done = random_reads(runner, settings | {"streaming.threads": 2})
    assert done.summary["bandwidth"]["read"]["buffers"]["count"] == 32
    assert (
        "only direct I/O" in done.warnings["queue_by_threads"] and "streaming.threads" in done.warnings["ignored_key"]
    )


def test_a_queue_must_fit_the_memory_limit(runner, engine):
    random_reads(runner, {"bandwidth.transfer_size": "4MiB"}).error(2, "136 MiB", "streaming.memory_limit")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-a aio", "--posix.odirect"),
        ("--aio.max-pending=64", "-a AIO"),
        ("-a aio --posix.odirect --aio.max-pending=1", "--aio.granularity"),
    ],
)
def test_iors_flags_that_give_no_queue_say_so(runner, flags, named):
    done = runner.dlio("ior", "-w", *flags.split())
    assert done.summary["bandwidth"]["queue_depth"] == 1 and named in done.warnings["ignored_key"]


def test_iors_directives_and_defaults(runner, disk):
    directives = "api=AIO,useO_DIRECT=1"
    runner.dlio("ior", "-O", f"{directives},--aio.max-pending=8").error(2, "a batch of 16", "--aio.granularity")
    runner.dlio("ior", "-O", f"{directives},--aio.max-pending=0").error(2, "--aio.max-pending 0")
    assert runner.dlio("ior", "-w", "-t", "1m", "-O", directives).summary["bandwidth"]["queue_depth"] == 128
