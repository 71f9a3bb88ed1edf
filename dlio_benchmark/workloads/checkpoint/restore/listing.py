"""What a folder holds, and whether a job can read it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan


@dataclass(frozen=True)
class RestorePoint:
    name: str
    manifest: Manifest | None  # None for a checkpoint that DLIO wrote
    from_scratch: bool = False  # for this rank
    host_bound: bool = False  # if some rank's part can be read only on its own host


class Problem(NamedTuple):
    message: str
    file: str | None


@dataclass
class Listing:
    """One folder's checkpoints by name, as one host sees them. One that has no manifest is in neither table."""

    manifests: dict[str, Manifest] = field(default_factory=dict)
    unusable: dict[str, Problem] = field(default_factory=dict)

    @property
    def complete(self) -> set[str]:
        return {name for name, manifest in self.manifests.items() if manifest.complete}


def look_at(storage: Storage, names: Iterable[str], activity: Activity) -> Listing:
    listing = Listing()
    for name in names:
        try:
            if manifest := manifests.load(storage, name):
                listing.manifests[name] = manifest
            elif any(file.endswith(".delta") for file in storage.list(name)):
                message = "this increment's manifest is missing. Restore it, or write the checkpoints again."
                listing.unusable[name] = Problem(message, storage.locate(f"{name}/{manifests.FILE_NAME}"))
        except CorruptError as error:
            listing.unusable[name] = Problem(error.message, error.file)
        activity.advance()
    return listing


def reads_wanted(settings: Settings) -> int:
    """How many different checkpoints."""
    reads = settings.checkpoint.num_checkpoints_read
    return min(reads, settings.run.keep_checkpoints or reads)


def too_few(settings: Settings, found: int, where: str) -> InputError:
    return InputError(
        f"{counted(settings.checkpoint.num_checkpoints_read, 'read')} asked for, but the folder holds "
        f"{counted(found, 'checkpoint')}. Write more first, lower checkpoint.num_checkpoints_read, or go round "
        "them with run.keep_checkpoints.",
        where,
    )


def require_alike(settings: Settings, found: Manifest, name: str, plan: Plan, where: str) -> None:
    if found.name != name:
        raise CorruptError(f"it holds {found.name}. It was copied or renamed; write it again.", where)
    if found.method != settings.incremental.method:
        raise InputError(f"it was written with incremental.method={found.method}. Read it as it was written.", where)
    if found.plan.engine != plan.engine:
        raise InputError(f"it was written with run.engine={found.plan.engine}. Read it as it was written.", where)
    if not found.plan.has_same_files(plan) and not _can_be_resharded(found.plan, plan):
        written, asked = flatten(asdict(found.plan)), flatten(asdict(plan))
        changes = "; ".join(
            f"{key} was {written[key]!s:.60}, and is now {asked[key]!s:.60}"
            for key in asked
            if written[key] != asked[key]
        )
        raise InputError(
            f"it was written with another model or rank count ({changes}). Read it as it was written.", where
        )


def _can_be_resharded(written: Plan, asked: Plan) -> bool:
    same_ways = replace(written.model, parallelism=asked.model.parallelism)
    return asked.engine == "dcp" and not written.subset and (same_ways, written.scale) == (asked.model, asked.scale)
