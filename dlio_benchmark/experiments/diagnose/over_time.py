"""The same load over time: a cache that fills, and work that is not ours."""

from dataclasses import replace
from statistics import fmean, median

import numpy as np

from dlio_benchmark.experiments.diagnose.case import Case, usual
from dlio_benchmark.trust.symptoms import STEP_RATIO, RateStep, find_step
from dlio_benchmark.units import format_rate, format_seconds, format_size
from dlio_benchmark.workloads.load.types import POINTS, Idle, Loaded

_LEAST_FALL = 1.3  # less than a run's warning needs, as a second experiment must confirm it
_LEAST_SIDE_SLICES = 3
_LONGEST_PAUSE = 6  # in ordinary experiments' lengths

_OTHER_TRAFFIC_SHARE = 0.25  # of a sound host's rate
_OTHER_CPU_SHARE = 0.5
_SLOWER_RATIO = 0.85
# A request that waits behind others takes this much longer than the quickest. Busy CPUs alone add a few ms.
_QUEUE_RATIO, _LEAST_QUEUE_SECONDS = 4, 0.006
_MOST_LOOKS = 4


def slices_of(loaded: Loaded) -> int:
    """One for each file of a stream's."""
    return min(max(1, round(loaded.seconds / loaded.load.file_seconds)), POINTS - 1)


def step_in(loaded: Loaded) -> RateStep | None:
    return find_step(loaded.course(slices_of(loaded)), _LEAST_SIDE_SLICES, _LEAST_FALL)


def split_at(loaded: Loaded, step: RateStep) -> tuple[Loaded, Loaded]:
    """Before the step, and after it. The files that span it are left out."""
    slices = slices_of(loaded)
    return (
        replace(loaded, window=(0, (step.position - 1) / slices)),
        replace(loaded, window=((step.position + 1) / slices, 1)),
    )


def look_for_cache(case: Case, long_write: Loaded, step: RateStep) -> None:
    """A cache empties in a pause, so the rate rises and then falls again. Other people's load does not heed us."""
    fall_seconds = step.position * long_write.seconds / slices_of(long_write)
    before, after = (part.total for part in split_at(long_write, step))
    change = f"from {format_rate(before)} to {format_rate(after)} after {format_seconds(fall_seconds)}"
    if before > after:
        # Time to pass on, at the later rate, what half an experiment at the earlier one would leave in a cache.
        pause_seconds = min(max(before / after - 1, 1) / 2, _LONGEST_PAUSE) * case.seconds
        if _queueing(case, case.idle(pause_seconds)):
            return
        seconds = min(fall_seconds, 2 * case.seconds) + case.seconds
        file_seconds = long_write.load.file_seconds / 2
        again = case.load("after a pause", "write", case.everyone, seconds=seconds, file_seconds=file_seconds)
        course, middle = again.course(slices_of(again)), (before * after) ** 0.5
        if (opening := max(course[:3])) > middle > fmean(course[-len(course) // 4 :]):
            case.is_disturbed = True
            case.find(
                "cache",
                [],
                f"The write rate fell {change} and {format_size(before * fall_seconds)}. After a pause of "
                f"{format_seconds(pause_seconds)} it was back at {format_rate(opening)}, and then fell again.",
                "Plan with the later rate, or make the cache large enough for a whole checkpoint.",
                after / before,
            )
            return
    if max(before / after, after / before) >= STEP_RATIO:
        case.is_disturbed = True
        case.leave_open(f"The write rate went {change}, and no experiment made it do so again. Run this again.")


def look_for_other_work(case: Case, together: Loaded) -> None:
    """It must show twice while the job is idle, as the job's own data may still be on its way the first time.

    Other clients' load comes and goes, so a long wait in any look is a reason to look again.
    """
    for _ in range(_MOST_LOOKS):
        case.idle(case.seconds / 2)
        if len(case.idles) > 1 and (_blame_busy_hosts(case, together) or _blame_neighbour(case, together)):
            return
        has_waited = any(median(waits) > _LEAST_QUEUE_SECONDS for waits in map(_requests, case.idles) if waits)
        if not (has_waited or _busy_hosts(case.idles[-1], together)):
            return


def queues_seen(case: Case) -> list[tuple[float, float]]:
    return [times for idle in case.idles if (times := _queueing(case, idle))]


def _queueing(case: Case, idle: dict[int, Idle]) -> tuple[float, float] | None:
    """The usual time of a small request in that look and the least in any, if nearly all then waited in a queue."""
    if not (times := _requests(idle)):
        return None
    least = min(each for look in case.idles for each in _requests(look))
    quick = np.quantile(
        [np.quantile(seen.request_seconds, 0.25) for seen in idle.values() if seen.request_seconds], 0.25
    )
    return (median(times), least) if quick >= max(_QUEUE_RATIO * least, least + _LEAST_QUEUE_SECONDS) else None


def _requests(idle: dict[int, Idle]) -> list[float]:
    return [each for seen in idle.values() for each in seen.request_seconds]


def _busy_hosts(idle: dict[int, Idle], together: Loaded) -> set[int]:
    """Other work on a host counts only if the host is then slower than the quiet ones, or if none is quiet."""
    rates = together.rates
    least_rate = _OTHER_TRAFFIC_SHARE * usual(rates.values())
    loaded = {host for host, seen in idle.items() if seen.other_rate >= least_rate}
    computing = {host for host, seen in idle.items() if seen.cpu_share >= _OTHER_CPU_SHARE}
    if not (quiet := [rates[host] for host in idle.keys() - loaded - computing]):
        return loaded
    return {host for host in loaded | computing if rates[host] < _SLOWER_RATIO * usual(quiet)}


def _blame_busy_hosts(case: Case, together: Loaded) -> bool:
    earlier, idle = case.idles[-2:]
    if not (
        hosts := sorted(_busy_hosts(earlier, together) & _busy_hosts(idle, together), key=together.rates.__getitem__)
    ):
        return False
    worst, rate = hosts[0], together.rates[hosts[0]]
    other_rate, quiet = idle[worst].other_rate, [each for host, each in together.rates.items() if host not in hosts]
    work = f"moved {format_rate(other_rate)}"
    if other_rate < _OTHER_TRAFFIC_SHARE * usual(together.rates.values()):
        work = f"kept the CPUs {idle[worst].cpu_share:.0%} busy"
    peers = f", and its peers {format_rate(usual(quiet))}" if quiet else ""
    case.blame(
        "other_load",
        hosts,
        f"While this job was idle, other work {work} on {case.named([worst])}. It wrote {format_rate(rate)}{peers}.",
        "Find that work with top, iotop or ss, and stop it or give the job hosts of its own.",
        rate / (usual(quiet) if quiet else rate + other_rate),
    )
    return True


def _blame_neighbour(case: Case, together: Loaded) -> bool:
    if len(queues := queues_seen(case)) < 2:
        return False
    times = queues[-1]
    limits = [seen.link_limit or 0 for seen in together.hosts.values()]
    case.is_disturbed = True
    case.find(
        "other_load",
        [],
        f"While this job was idle, a small request took {format_seconds(times[0])}, though it can take "
        f"{format_seconds(times[1])}: it waited behind others. All hosts together wrote {format_rate(together.total)}.",
        "Ask the storage system which other clients are at work. Measure when they are not, or give each a limit.",
        together.total / max(sum(limits), together.total),
    )
    return True
