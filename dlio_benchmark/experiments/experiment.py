"""What the experiments share. Rank 0 leads in plain, sequential code, and the other ranks do as it says.

That code has a thread of its own, as it may compose or compute for long. The main thread keeps watch meanwhile, and
makes every call that needs the other ranks.
"""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from dlio_benchmark.activity import START_UP
from dlio_benchmark.analysis.compare import CompareOptions
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.experiments.switch import Switch, SwitchCommands
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.results.folder import SUMMARY, make_numbered
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.terminal import tell
from dlio_benchmark.workloads.base import workloads_for
from dlio_benchmark.workloads.runner import Runner, run_job

T = TypeVar("T")
Kind = TypeVar("Kind", bound="Experiment")


class Experiment:
    """Every rank has one, but only rank 0 calls its public methods."""

    def __init__(self, runner: Runner) -> None:
        self.ranks = runner.group.size
        self._runner, self._group = runner, runner.group
        self._switch: Switch | None = None
        self._main = _MainThread(runner.group)

    def serve(self, lead: Callable[[], int]) -> int:
        return self._main.serve(lead)

    def check(self, request: Request, options: CompareOptions) -> None:
        """Refuse what cannot work, before any I/O."""
        self._main.call(partial(self._runner.check, [request]))
        if not (rates := rate_names(request)):
            raise InputError("this workload only generates data, so it measures nothing. Choose one that trains.")
        options.thresholds(rates)

    def run(self, request: Request, folder: Path, ranks: int | None = None) -> Run:
        """On the first so many ranks, or on all."""
        request = replace(request, result_folder=str(folder), folder_is_default=False, is_quiet=True)
        document = self._on_every_rank("_run", request, ranks or self.ranks)
        self._group.activity.enter(START_UP)  # what is refused from here on is no fault of that run's
        return Run(folder, document, folder / SUMMARY)

    def say(self, text: str) -> None:
        tell(text)

    def prepare_switch(self, commands: SwitchCommands) -> None:
        self._on_every_rank("_prepare_switch", commands)

    def switch_to(self, side: str) -> None:
        """It does nothing without commands, or if that side is in force."""
        if self._switch and self._switch.side != side:
            self._on_every_rank("_switch_to", side)

    def _on_every_rank(self, method: str, *arguments: object) -> Any:
        return self._main.call(lambda: self._group.broadcast(methodcaller(method, *arguments))(self))

    def _run(self, request: Request, ranks: int) -> object:
        if self._group.rank >= ranks:
            return None
        with self._group.narrowed(ranks):
            return self._runner.run(request)

    def _prepare_switch(self, commands: SwitchCommands) -> None:
        group = self._group
        group.activity.enter(START_UP)
        leads_host = self._runner.place.host.ranks[0] == group.rank
        if group.is_root or (commands.on_each_host and leads_host):
            self._switch = switch = group.run(lambda: Switch(commands))
            group.at_failure(switch.close)
        group.barrier()

    def _switch_to(self, side: str) -> None:
        self._group.activity.enter(f"the switch to side {side.upper()}")
        if switch := self._switch:
            self._group.run(lambda: switch.set(side))
        self._group.barrier()


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._started = seconds, time.monotonic()
        self._lap_started = self._started

    @property
    def left_seconds(self) -> float:
        return self.seconds - (time.monotonic() - self._started)

    def part(self, share: float) -> "Budget":
        """That share of what is left."""
        return Budget(share * self.left_seconds)

    def allows_another(self) -> bool:
        """Whether there is time to do again what was done since the last call."""
        lap_seconds, self._lap_started = time.monotonic() - self._lap_started, time.monotonic()
        return self.left_seconds > lap_seconds


def run_experiment(lead: Callable[[Kind], int], kind: type[Kind]) -> int:
    """`lead` runs on rank 0 alone, and gives the exit status. On failure this does not return."""

    def job(runner: Runner) -> int:
        runner.group.allow_narrowing()
        experiment = kind(runner)
        if runner.group.is_root:
            status = experiment.serve(partial(lead, experiment))
            runner.group.broadcast(None)
            return status
        while order := runner.group.broadcast(None):
            order(experiment)
        return EXIT_OK

    return run_job("dlio", job)


def rate_names(request: Request) -> list[str]:
    """Of the series that a run of it will have."""
    return [name for workload in workloads_for(request) for name in workload.rate_names()]


def results_folder(chosen: str | None, name: str) -> Path:
    if chosen:
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    folder = Path(f"hydra_log/{name}/{time.strftime('%Y-%m-%d-%H-%M-%S')}").absolute()
    with explained("making the result folder", str(folder)):
        return make_numbered(folder)


def first_free_number(*folders: Path) -> int:
    """An earlier job's runs keep their folders."""
    return next(n for n in itertools.count(1) if not any(os.path.lexists(folder / str(n)) for folder in folders))


def single_sample(request: Request) -> Request:
    """As short a run as gives one sample."""
    settings, checkpoint = request.settings, request.settings.checkpoint
    writes = 2 if settings.incremental.is_on else 1  # the first is never an increment
    is_due = checkpoint.checkpoint_after_epoch <= settings.train.epochs  # then the one epoch must take a checkpoint
    return replace(
        request,
        settings=replace(
            settings,
            checkpoint=replace(
                checkpoint,
                num_checkpoints_write=min(writes, checkpoint.num_checkpoints_write),
                num_checkpoints_read=min(1, checkpoint.num_checkpoints_read),
                time_between_checkpoints=0.0,
                checkpoint_after_epoch=1 if is_due else checkpoint.checkpoint_after_epoch,
            ),
            train=replace(settings.train, epochs=1),
            bandwidth=replace(settings.bandwidth, iterations=1),
            metadata=replace(settings.metadata, iterations=1),
            run=replace(settings.run, repeat=1, duration=None),
        ),
        probes=[replace(probe, iterations=1) for probe in request.probes],
    )


class _MainThread:
    """The two threads take turns, so they never touch the group at the same time."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._wanted = threading.Semaphore(0)
        self._call: Callable[[], Any] | None = None
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(self, body: Callable[[], T]) -> T:
        """On the main thread. It keeps watch while `body` runs, and gives that function's result or its error."""
        outcome: Future[T] = Future()

        def run_body() -> None:
            try:
                outcome.set_result(body())
            except BaseException as error:
                outcome.set_exception(error)
            self._hand_over(None)  # never answered: the watchdog reads this thread's clock, so it must not end

        thread = threading.Thread(target=run_body, daemon=True)
        thread.start()
        while True:
            self._group.wait_for_own(lambda seconds: self._wanted.acquire(timeout=seconds), computing=thread)
            if not self._call:
                return outcome.result()
            self._answers.put(self._call())

    def call(self, function: Callable[[], T]) -> T:
        """From within `body`. An error ends the job, and then this does not return."""
        answer: T = self._hand_over(function)
        return answer

    def _hand_over(self, function: Callable[[], Any] | None) -> Any:
        self._call = function
        self._wanted.release()
        return self._answers.get()
