"""Runs a real program with faults in its system calls: python inject.py PROGRAM ARGUMENTS...

DLIO_INJECT holds a JSON list of faults. Each has `call` (a function of the os module) and may have `rank`,
`path` (a regular expression), `after` (calls to let through first) and `times`. Its effect is any of `sleep`
(seconds), `errno`, `signal`, `skip` (claim success and do nothing), `stretch` (after the call, sleep for that
share of the span so far), `touch` (a file that grows by a byte, so that a test knows how often the call was reached)
and `until` (a file to wait for). With `told`, the call first waits until the rank has told its parent where it is.

A fault with `function` in place of `call` names one of the package's, such as "experiments.tune.race". Its first
call then computes for `spin` seconds. It may have `rank` and `touch`.

DLIO_CONSTANTS may hold a JSON object of constants to change, such as {"mpi.tree.FAN_OUT": 2} for a deep tree of
few ranks. With DLIO_CLOCK=simulated, a job of one rank measures with the clock in simulated_clock.py.
DLIO_DEVICE may hold the arguments of mock_device.install, as a JSON list.
"""

import errno
import importlib
import itertools
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import mock_device
import simulated_clock

from dlio_benchmark.measure import clock
from dlio_benchmark.mpi.launcher import launcher_rank


def path_of(target, options):
    if isinstance(target, int):
        return os.readlink(f"/proc/self/fd/{target}")
    return f"{path_of(options['dir_fd'], {})}/{os.fsdecode(target)}" if options.get("dir_fd") else os.fsdecode(target)


def note_span_starts():
    from dlio_benchmark.measure.statscounter import Stopwatch

    started, start = [0.0], Stopwatch.__init__

    def noting(watch, *arguments):
        start(watch, *arguments)
        started[0] = watch.started

    Stopwatch.__init__ = noting
    return started


def note_heartbeats():
    from dlio_benchmark.mpi.tree import Tree

    sent, beat = threading.Event(), Tree.beat

    def noting(*arguments):
        beat(*arguments)
        sent.set()

    Tree.beat = noting
    return sent


def make_busy(fault):
    module, _, name = f"dlio_benchmark.{fault['function']}".rpartition(".")
    real = getattr(importlib.import_module(module), name)

    def busy(*arguments, **options):
        setattr(sys.modules[module], name, real)
        if "touch" in fault:
            Path(fault["touch"]).touch()
        end = time.monotonic() + fault["spin"]
        while time.monotonic() < end:
            pass
        return real(*arguments, **options)

    setattr(sys.modules[module], name, busy)


def install(fault):
    real, counter = getattr(os, fault["call"]), itertools.count()
    first = fault.get("after", 0)

    span_started = note_span_starts() if "stretch" in fault else []
    heartbeat = note_heartbeats() if fault.get("told") else None

    def faulty(target, *arguments, **options):
        if "path" in fault and not re.search(fault["path"], path_of(target, options)):
            return real(target, *arguments, **options)
        if not first <= next(counter) < first + fault.get("times", 2**62):
            return real(target, *arguments, **options)
        for _ in range(2 if heartbeat else 0):  # the first may have been on its way
            heartbeat.clear()
            heartbeat.wait()
        if "touch" in fault:
            with open(fault["touch"], "a") as file:
                file.write(".")
        while "until" in fault and not Path(fault["until"]).exists():
            time.sleep(0.01)
        if "signal" in fault:
            os.kill(os.getpid(), getattr(signal, fault["signal"]))
        clock.sleep(fault.get("sleep", 0))
        if "errno" in fault:
            code = getattr(errno, fault["errno"])
            raise OSError(code, os.strerror(code))
        if "stretch" in fault:
            result = real(target, *arguments, **options)
            clock.sleep(fault["stretch"] * (clock.clock() - span_started[0]))
            return result
        if fault.get("skip"):
            return len(arguments[0]) if fault["call"] == "pwrite" else None
        return real(target, *arguments, **options)

    setattr(os, fault["call"], faulty)


if __name__ == "__main__":
    rank = launcher_rank() or int(os.environ.get("RANK", 0))
    if os.environ.get("DLIO_CLOCK") == "simulated":
        simulated = simulated_clock.Clock()
        clock.clock, clock.sleep = simulated.now, simulated.sleep
    if "DLIO_DEVICE" in os.environ:
        mock_device.install(*json.loads(os.environ["DLIO_DEVICE"]))
    for fault in json.loads(os.environ.get("DLIO_INJECT", "[]")):
        if fault.get("rank", rank) == rank:
            (make_busy if "function" in fault else install)(fault)
    for name, value in json.loads(os.environ.get("DLIO_CONSTANTS", "{}")).items():
        module, _, constant = f"dlio_benchmark.{name}".rpartition(".")
        assert hasattr(importlib.import_module(module), constant), name
        setattr(sys.modules[module], constant, value)
    module = {"dlio_benchmark": "benchmark", "dlio": "dlio"}[sys.argv.pop(1)]
    sys.exit(importlib.import_module(f"dlio_benchmark.cli.{module}").main())
