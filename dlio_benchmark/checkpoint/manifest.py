"""The small file that says how a checkpoint was made, and whether it is whole.

It is stored as `writing` before any data, and replaced by `complete` only once every rank is durable. So a
checkpoint with data and no manifest is another tool's, never one of ours that was cut off.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from dlio_benchmark.checkpoint.plan import Plan, check_limits
from dlio_benchmark.config import fields
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import MAX_RANKS, Model
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.payload import Payload, Recipe
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.storage.documents import Format, recipe_from

FILE_NAME = ".manifest.json"


@dataclass(frozen=True)
class Manifest:
    name: str
    plan: Plan
    recipe: Recipe
    hosts: tuple[str, ...]
    host_of_rank: tuple[int, ...]
    local_ranks: tuple[int, ...] | None = None  # in a node-local folder, the ranks whose files are here
    complete: bool = False

    def payload_of(self, file_name: str) -> Payload:
        return Payload(self.recipe, f"{self.name}/{file_name}")


def store(storage: Storage, name: str, manifest: Manifest, durable: bool) -> None:
    content = {
        "state": "complete" if manifest.complete else "writing",
        "name": manifest.name,
        "size_bytes": manifest.plan.size_bytes,
        "files": manifest.plan.file_count,
        "layout": dataclasses.asdict(manifest.plan),
        "payload": dataclasses.asdict(manifest.recipe),
        "hosts": manifest.hosts,
        "host_of_rank": manifest.host_of_rank,
        "local_ranks": manifest.local_ranks,
    }
    _FORMAT.store(storage, f"{name}/{FILE_NAME}", content, durable)


def load(storage: Storage, name: str) -> Manifest | None:
    return _FORMAT.load(storage, f"{name}/{FILE_NAME}".lstrip("/"))


def load_whole(storage: Storage, name: str) -> Manifest | None:
    manifest = load(storage, name)
    if manifest and not manifest.complete:
        raise CorruptError(
            "this checkpoint was cut off before every rank had finished, or is still being written. Write it again.",
            storage.locate(name),
        )
    return manifest


def _decode(document: dict[str, Any]) -> Manifest:
    layout, count = document["layout"], fields.whole(1, MAX_RANKS)
    model, recipe = load_section(Model, layout["model"], "model.", []), recipe_from(document["payload"])
    scale, subset = fields.real(1e-12, 1)(layout["scale"]), fields.flag(layout["subset"])
    plan = check_limits(Plan(model, count(layout["ranks"]), count(layout["data_parallel"]), scale, subset))
    hosts = fields.list_of(fields.text)(document["hosts"])
    host_of_rank = fields.list_of(fields.whole(0, len(hosts) - 1))(document["host_of_rank"])
    local = document["local_ranks"] and fields.list_of(fields.whole(0, plan.ranks - 1))(document["local_ranks"])
    if (document["size_bytes"], len(host_of_rank)) != (plan.size_bytes, plan.ranks):
        raise ValueError("its fields disagree")
    name, complete = fields.text(document["name"]), document["state"] == "complete"
    return Manifest(name, plan, recipe, hosts, host_of_rank, local or None, complete)


_FORMAT = Format("dlio_benchmark checkpoint", 1, _decode)
