"""The small file that says how a checkpoint was made, and whether it is whole.

It is stored as `writing` before any data, and replaced by `complete` only once every rank is durable. So a
checkpoint with data and no manifest is another tool's, never one of ours that was cut off.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlio_benchmark.config import fields
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import MAX_RANKS, Model, RunSettings
from dlio_benchmark.config.strategy import IncrementalSettings
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import Format, recipe_from
from dlio_benchmark.workloads.checkpoint.footprint import footprint_of
from dlio_benchmark.workloads.checkpoint.names import ENDLESS
from dlio_benchmark.workloads.checkpoint.plan import Plan, check_limits, checkpoint_order

FILE_NAME = ".manifest.json"


@dataclass(frozen=True)
class ChainLink:
    """The encoding of a checkpoint that is not full, and its place in its chain."""

    settings: IncrementalSettings
    number: int  # among the run's checkpoints, from 0
    earlier: tuple[str, ...]  # the checkpoints that it builds on, from the full one on


@dataclass(frozen=True)
class Manifest:
    name: str
    plan: Plan
    recipe: Recipe
    hosts: tuple[str, ...]
    host_of_rank: tuple[int, ...]
    local_ranks: tuple[int, ...] | None = None  # in a node-local folder, the ranks whose files are here
    complete: bool = False
    run_started_utc: str = ""
    link: ChainLink | None = None
    drains_to: str | None = None  # in scratch, the checkpoint folder that this belongs to

    @property
    def method(self) -> str:
        return self.link.settings.method if self.link else "full"

    @property
    def chain(self) -> tuple[str, ...]:
        """The checkpoints that a restart from this one reads, oldest first."""
        return (*self.link.earlier, self.name) if self.link else (self.name,)

    @property
    def ranks_here(self) -> Sequence[int]:
        """The ranks whose files belong in this manifest's folder."""
        return self.local_ranks or range(self.plan.ranks)

    def payload_of(self, file_name: str) -> Payload:
        return Payload(self.recipe, f"{self.name}/{file_name}")


def store(storage: Storage, name: str, manifest: Manifest, durable: bool) -> None:
    content = {
        "state": "complete" if manifest.complete else "writing",
        "name": manifest.name,
        "size_bytes": manifest.plan.size_bytes,
        "files": manifest.plan.file_count,
        "layout": _layout_of(manifest.plan),
        "payload": dataclasses.asdict(manifest.recipe),
        "hosts": manifest.hosts,
        "host_of_rank": manifest.host_of_rank,
        "local_ranks": manifest.local_ranks,
        "run_started_utc": manifest.run_started_utc,
        "drains_to": manifest.drains_to,
        "incremental": manifest.link and dataclasses.asdict(manifest.link),
    }
    _FORMAT.store(storage, f"{name}/{FILE_NAME}", content, durable, version=2 if manifest.plan.is_by_tensor else 1)


def _layout_of(plan: Plan) -> dict[str, Any]:
    """Version 2 adds the engine, the experts and the list of tensors."""
    layout = dataclasses.asdict(plan)
    if not plan.is_by_tensor:
        model = layout["model"]
        del layout["engine"], model["tensors"], model["parallelism"]["expert"], model["transformer"]["num_experts"]
    return layout


def load(storage: Storage, name: str) -> Manifest | None:
    return _FORMAT.load(storage, f"{name}/{FILE_NAME}".lstrip("/"))


def require_whole(manifest: Manifest, where: str) -> None:
    if not manifest.complete:
        message = "this checkpoint was cut off before every rank had finished, or is still being written."
        raise CorruptError(f"{message} Write it again.", where)


def _decode(document: dict[str, Any]) -> Manifest:
    layout, count = document["layout"], fields.whole(1, MAX_RANKS)
    model, recipe = load_section(Model, layout["model"], "model.", []), recipe_from(document["payload"])
    scale, subset = fields.real(1e-12, 1)(layout["scale"]), fields.flag(layout["subset"])
    engine = load_section(RunSettings, {"engine": layout.get("engine")}, "run.", []).engine
    plan = check_limits(Plan(model, count(layout["ranks"]), count(layout["data_parallel"]), scale, subset, engine))
    hosts = fields.list_of(fields.text)(document["hosts"])
    host_of_rank = fields.list_of(fields.whole(0, len(hosts) - 1))(document["host_of_rank"])
    local = document["local_ranks"] and fields.list_of(fields.whole(0, plan.ranks - 1))(document["local_ranks"])
    if (document["size_bytes"], len(host_of_rank)) != (plan.size_bytes, plan.ranks):
        raise ValueError("its fields disagree")
    name, complete = fields.text(document["name"]), document["state"] == "complete"
    started, link = fields.text(document.get("run_started_utc", "")), document.get("incremental")
    found = Manifest(name, plan, recipe, hosts, host_of_rank, local or None, complete, started)
    drains_to = document.get("drains_to") and fields.text(document["drains_to"])
    return dataclasses.replace(found, link=_link(link) if link else None, drains_to=drains_to)


def _link(document: dict[str, Any]) -> ChainLink:
    settings = load_section(IncrementalSettings, document["settings"], "incremental.", [])
    number, earlier = (
        fields.whole(0, ENDLESS)(document["number"]),
        fields.list_of(fields.text)(document["earlier"]),
    )
    chain_length = number - footprint_of(settings).chain_start(number)
    if not settings.is_on or len(earlier) != chain_length or not all(map(checkpoint_order, earlier)):
        raise ValueError("its chain is not one")
    return ChainLink(settings, number, earlier)


_FORMAT = Format("dlio_benchmark checkpoint", 2, _decode)
