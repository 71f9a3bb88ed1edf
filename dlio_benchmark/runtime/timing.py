"""The timed span: all ranks start together, and the slowest one ends it. Every function here is a collective."""

from collections.abc import Callable
from functools import partial
from operator import add

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.measure.statscounter import Stopwatch, Tally, TimedStep
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust.counters.observer import Observer, show_counters
from dlio_benchmark.units import format_size

PAUSE = "the pause between checkpoints"


def observer_of(context: RunContext, storage: Storage, writes: bool, may_pause: bool = True) -> Observer:
    """A collective, for the spans that write to a storage or for those that read from it."""
    if (where := storage.locate()) not in context.routes:
        route = None
        if context.leads_host:
            from dlio_benchmark.trust.counters.route import route_to

            route = context.run(lambda: route_to(storage))
        show_counters(context.group, route, storage)
        context.routes[where] = route
    return Observer(context.routes[where], context.place.host.usable_cpus, writes, may_pause)


def time_span(
    context: RunContext,
    label: str,
    total: int,
    threads: int,
    *steps: TimedStep,
    show: Callable[[float], str] = format_size,
    observer: Observer | None = None,
    between: Callable[[], None] | None = None,
) -> tuple[Stopwatch, Tally]:
    """Time steps from a common start, with a barrier between each two.

    `total` is the bytes or items that all ranks will get through, and `show` puts such an amount into words. The
    `observer` reads the hosts' counters, without which a figure cannot be proved. `between` is a collective that comes
    before each of those barriers.
    """
    group = context.group

    def step_and_stop(step: TimedStep) -> None:
        step(watch)
        watch.stop()

    context.activity.enter(label)
    start_progress(context, label, total, show)
    if observer:
        observer.start()
        group.on_watch = observer.sample
    group.start_together()
    watch = Stopwatch(threads)
    for number, step in enumerate(steps):
        if number > 0:
            if between:
                between()
            group.start_together()
        context.run(partial(step_and_stop, step))
    context.activity.file = None
    group.barrier()  # adding up would take CPU time from a rank that is still at work
    if observer:
        group.on_watch = None
        observer.stop(watch)
    context.recorder.progress.stop()
    return watch, tally_of(context, watch)


def tally_of(context: RunContext, watch: Stopwatch) -> Tally:
    """Only rank 0's result covers every rank."""
    return context.group.reduce(watch.tally(context.rank, context.place.host_index), add)


def start_progress(context: RunContext, label: str, total: int, show: Callable[[float], str]) -> None:
    done_before = context.group.combine(context.activity.done, add)
    context.recorder.progress.start(label, total, done_before, show)


def pause(context: RunContext, seconds: float) -> None:
    context.activity.enter(PAUSE)
    context.group.sleep(seconds)


def wait_for(context: RunContext, seconds: float) -> None:
    """A probe's delay."""
    if seconds:
        context.activity.enter("the delay")
        context.group.sleep(seconds)
