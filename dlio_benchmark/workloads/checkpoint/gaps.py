"""Telling from the manifests in a folder which of a run's checkpoints are missing from it."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.names import Names
from dlio_benchmark.workloads.checkpoint.plan import checkpoint_order

_MOST_NAMED = 1000  # for each run


class Gap(NamedTuple):
    name: str
    is_lost: bool  # or else it may never have been written
    detail: str


def find_gaps(found: list[Manifest], present: set[str]) -> Iterator[Gap]:
    """`found` is oldest first. A later run may have removed whatever has one of its names, or was built on that."""
    runs: dict[tuple[str, str], list[Manifest]] = {}
    for manifest in found:
        runs.setdefault((manifest.run_started_utc, manifest.recipe.seed), []).append(manifest)
    later: list[Names] = []
    for _, run in sorted(runs.items(), reverse=True):
        series, footprint = run[-1].series, encoding_of(run[-1]).footprint
        names = series.names if series else _least_names(run)
        numbers = [names.number_of(manifest.name) for manifest in run if manifest.name in names]
        if not numbers:
            continue
        first, last = min(numbers), max(numbers)
        if series and not later:
            # Unless the run got to its end, it may have made room for one more.
            first = min(first, footprint.chain_start(max(0, min(last + 2, len(names)) - series.keep)))
        absent = (name for name in map(names.__getitem__, range(first, last)) if name not in present)
        for name in islice((name for name in absent if not any(name in others for others in later)), _MOST_NAMED):
            yield Gap(name, True, "its run wrote it, and it is gone. Write the checkpoints again.")
        unwritten = len(names) - last - 1
        may_have_gone_on = series and not later and run[-1].complete and unwritten and not names.is_endless
        if may_have_gone_on and names[last + 1] not in present:
            more = f", and {unwritten - 1:,} more" if unwritten > 1 else ""
            yield Gap(names[last + 1], False, f"its run was to write it{more}. It is lost, or the run was stopped.")
        later.append(names)


def _least_names(run: list[Manifest]) -> Names:
    """What a run whose manifests give no series must have written. It saved at every multiple of some step."""
    orders = [order for manifest in run if (order := checkpoint_order(manifest.name))]
    epoch = orders[-1][0]
    steps = [order[1] for order in orders if order[0] == epoch]
    return Names(range(min(steps), max(steps) + 1, math.gcd(*steps) or 1), range(epoch, epoch + 1))
