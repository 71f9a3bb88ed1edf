"""What a model's checkpoints would cost: each takes as long as the slower of the storage and the busiest host."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dlio_benchmark.analysis.rates import Bound, Limits, Rates, Speeds
from dlio_benchmark.results.schema.phases import Record
from dlio_benchmark.units import GIB, format_rate
from dlio_benchmark.waiting_cost import IntervalModel, longest_write_seconds
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.read_plan import restart_bytes_by_host

ROUNDED_UP = 1.001  # so that a needed rate is still enough when it is shown with four digits
_SAME = 1.05  # two times that are closer count as one, and a range is widened by as much for the measurement's noise


class Demand(NamedTuple):
    """The bytes that cross, in one checkpoint's write or in one restart."""

    size_bytes: int
    host_bytes: int  # of the busiest

    def seconds(self, rates: Rates) -> float:
        return max(self.size_bytes / rates.storage, self.host_bytes / rates.host)


class Time(NamedTuple):
    fastest: float
    slowest: float
    bound: Bound  # at the slow end


class BoundBy(Record):
    write: Bound | None
    read: Bound | None


class PlannedCost(Record, kw_only=True):
    """A figure is null if what it needs was not given. Where there is a range, it is of the slow end."""

    lose_fraction: float
    write_seconds: float | None
    write_seconds_range: tuple[float, float] | None
    durable_seconds: float | None
    restart_bytes: int
    read_seconds: float | None
    read_seconds_range: tuple[float, float] | None
    bound_by: BoundBy
    best_interval_seconds: float | None
    lost_fraction: float | None
    lost_fraction_range: tuple[float, float] | None
    lost_accelerator_hours_per_day: float | None
    is_lower_bound: bool  # whether the times and the loss leave out a host's limit or the restart, or are in doubt
    needed_gib_per_second: float | None
    needed_host_gib_per_second: float | None
    enough: bool | None
    answer: str | None


def demands(plan: Plan, hosts: int, shares_cache: bool) -> tuple[Demand, Demand]:
    """Of the write and of the restart. Ranks are dealt to the hosts in turn."""
    written = [sum(plan.bytes_by_rank[host::hosts]) for host in range(hosts)]
    read = restart_bytes_by_host(plan, hosts, shares_cache) if plan.has_replicas else written
    return Demand(sum(written), max(written)), Demand(sum(read), max(read))


@dataclass(frozen=True)
class Forecast:
    write: Demand
    restart: Demand
    ranks: int
    speeds: Speeds | None
    mtbf_seconds: float | None
    lose_fraction: float

    def cost(self) -> PlannedCost:
        speeds = self.speeds
        write = _time(self.write, speeds.write) if speeds else None
        read = _time(self.restart, speeds.read) if speeds and speeds.read else None
        is_lower_bound = bool(speeds and (speeds.is_doubtful or not (speeds.knows_host and speeds.read)))
        worst = best = enough = None
        if write and self.mtbf_seconds:
            worst, best = (
                self._model(write.slowest, read and read.slowest),
                self._model(write.fastest, read and read.fastest),
            )
            if best.least_lost_fraction > self.lose_fraction:
                enough = False
            elif worst.least_lost_fraction <= self.lose_fraction and not is_lower_bound:
                enough = True
        needed = self._needed()
        return PlannedCost(
            lose_fraction=self.lose_fraction,
            write_seconds=write.slowest if write else None,
            write_seconds_range=_range(write.fastest, write.slowest) if write else None,
            durable_seconds=write.slowest * speeds.durable_ratio if write and speeds else None,
            restart_bytes=self.restart.size_bytes,
            read_seconds=read.slowest if read else None,
            read_seconds_range=_range(read.fastest, read.slowest) if read else None,
            bound_by=BoundBy(write.bound if write else None, read.bound if read else None),
            best_interval_seconds=worst.best_interval_seconds if worst else None,
            lost_fraction=worst.least_lost_fraction if worst else None,
            lost_fraction_range=_range(best.least_lost_fraction, worst.least_lost_fraction) if worst and best else None,
            lost_accelerator_hours_per_day=worst.lost_hours_per_day(self.ranks) if worst else None,
            is_lower_bound=is_lower_bound,
            needed_gib_per_second=needed.storage / GIB if needed else None,
            needed_host_gib_per_second=needed.host / GIB if needed else None,
            enough=enough,
            answer=self._answer(enough, needed, speeds) if needed and speeds else None,
        )

    def lost_at(self, storage_rate: float, with_hosts: bool) -> float:
        """If the storage wrote at that rate, and read in the same proportion as now."""
        write, read = (limits.slowest.host if limits and with_hosts else math.inf for limits in self._limits)
        return self._model(
            self.write.seconds(Rates(storage_rate, write)),
            self.restart.seconds(Rates(storage_rate * self._read_ratio("storage"), read)),
        ).least_lost_fraction

    @property
    def _limits(self) -> tuple[Limits | None, Limits | None]:
        return (self.speeds.write, self.speeds.read) if self.speeds else (None, None)

    def _read_ratio(self, of: Bound) -> float:
        write, read = self._limits
        ratio: float = getattr(read.slowest, of) / getattr(write.slowest, of) if write and read else 1
        return 1 if math.isnan(ratio) else ratio

    def _model(self, write_seconds: float, restart_seconds: float | None) -> IntervalModel:
        durable_seconds = write_seconds * (self.speeds.durable_ratio if self.speeds else 1)
        return IntervalModel(write_seconds, self.mtbf_seconds or math.inf, restart_seconds or 0, durable_seconds)

    def _needed(self) -> Rates | None:
        """The write rates with which the two together lose no more than they may."""
        if not self.mtbf_seconds:
            return None
        ratios = (
            self.restart.size_bytes / self.write.size_bytes / self._read_ratio("storage"),
            self.restart.host_bytes / self.write.host_bytes / self._read_ratio("host"),
        )
        storage, host = (longest_write_seconds(self.mtbf_seconds, ratio, self.lose_fraction) for ratio in ratios)
        return Rates(self.write.size_bytes / storage, self.write.host_bytes / host)

    def _answer(self, enough: bool | None, needed: Rates, speeds: Speeds) -> str:
        goal, has = f"to lose at most {100 * self.lose_fraction:g}%", speeds.write.slowest
        if enough:
            return f"Enough {goal}."
        most = Rates(*map(max, zip(*speeds.write.fastest, strict=True)))
        storage = f"the storage must write {format_rate(ROUNDED_UP * needed.storage)}"
        host = f"the busiest host must write {format_rate(ROUNDED_UP * needed.host)}"
        if enough is None and speeds.is_doubtful:
            return f"Cannot tell whether it is enough {goal}, as the measurement is in doubt. See the warning."
        if enough is None:
            wanted = [storage] if has.storage < needed.storage else []
            wanted += [host] if has.host < needed.host or not speeds.knows_host else []
            remedy = (
                "Measure on more hosts, as with dlio diagnose."
                if speeds.knows_host
                else "Give --hosts and --host-bandwidth."
            )
            if not wanted:
                return f"Cannot tell whether it is enough {goal}. Measure both writes and reads with dlio diagnose."
            return f"Cannot tell whether it is enough {goal}: {' and '.join(wanted)}, which was not shown. {remedy}"
        changes = []
        if has.storage < needed.storage or most.host >= needed.host:
            changes.append(f"Get more bandwidth: {storage}.")
        if has.host < needed.host:
            changes.append(f"Spread the checkpoint over more hosts, or give them faster links: as it is, {host}.")
        if most.host < needed.host and most.storage >= needed.storage:
            changes = changes[-1:]
        if not speeds.knows_host:
            changes.append(f"Also, {host}; give --hosts and --host-bandwidth to check that.")
        return f"Not enough {goal}. {' '.join(changes)}"


def _time(demand: Demand, limits: Limits) -> Time:
    slowest, fastest = demand.seconds(limits.slowest), min(map(demand.seconds, limits.fastest))
    storage, host = demand.size_bytes / limits.slowest.storage, demand.host_bytes / limits.slowest.host
    bound: Bound = "storage" if storage > _SAME * host else "host" if host > _SAME * storage else limits.seen_bound
    return Time(slowest, slowest, bound) if slowest < _SAME * fastest else Time(fastest / _SAME, slowest * _SAME, bound)


def _range(least: float, most: float) -> tuple[float, float] | None:
    return (least, most) if least < most else None
