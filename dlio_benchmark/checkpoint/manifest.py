"""The small file that says how a checkpoint was made, and whether it is whole.

It is stored as `writing` before any data, and replaced by `complete` only once every rank is durable. So a
checkpoint with data and no manifest is another tool's, never one of ours that was cut off.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from dlio_benchmark import payload
from dlio_benchmark.checkpoint.plan import Plan, check_limits
from dlio_benchmark.config import fields
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import MAX_RANKS, Model, PayloadSettings
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.payload import Payload, Recipe
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.units import MIB

FILE_NAME = ".manifest.json"
FORMAT = "dlio_benchmark checkpoint"
VERSION = 1

_MAX_BYTES = 32 * MIB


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

    def encode(self) -> bytes:
        plan = self.plan
        document = {
            "format": FORMAT,
            "version": VERSION,
            "state": "complete" if self.complete else "writing",
            "name": self.name,
            "size_bytes": plan.size_bytes,
            "files": plan.file_count,
            "layout": dataclasses.asdict(plan),
            "payload": dataclasses.asdict(self.recipe),
            "hosts": self.hosts,
            "host_of_rank": self.host_of_rank,
            "local_ranks": self.local_ranks,
        }
        return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def store(storage: Storage, name: str, manifest: Manifest, durable: bool) -> None:
    storage.put(f"{name}/{FILE_NAME}", manifest.encode(), durable)


def load(storage: Storage, name: str) -> Manifest | None:
    key = f"{name}/{FILE_NAME}".lstrip("/")
    content = storage.get(key, _MAX_BYTES)
    if content is None:
        return None
    try:
        document = json.loads(content)
        if document["format"] == FORMAT and (
            document["version"] > VERSION or document["payload"]["version"] > payload.VERSION
        ):
            raise InputError("a newer release wrote this checkpoint. Upgrade dlio_benchmark.", storage.locate(key))
        return _decode(document)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        message = f"the manifest is damaged ({error!r:.100}). Write the checkpoint again."
        raise CorruptError(message, storage.locate(key)) from None


def load_whole(storage: Storage, name: str) -> Manifest | None:
    manifest = load(storage, name)
    if manifest and not manifest.complete:
        raise CorruptError(
            "this checkpoint was cut off before every rank had finished, or is still being written. Write it again.",
            storage.locate(name),
        )
    return manifest


def recipe_from(document: dict[str, Any]) -> Recipe:
    ratios = load_section(PayloadSettings, {k: document[k] for k in ("compress_ratio", "dedup_ratio")}, "", [])
    return Recipe(fields.text(document["seed"]), ratios.compress_ratio, ratios.dedup_ratio, document["version"])


def _decode(document: dict[str, Any]) -> Manifest:
    layout, count = document["layout"], fields.whole(1, MAX_RANKS)
    try:
        model, recipe = load_section(Model, layout["model"], "model.", []), recipe_from(document["payload"])
        scale, subset = fields.real(1e-12, 1)(layout["scale"]), fields.flag(layout["subset"])
        plan = check_limits(Plan(model, count(layout["ranks"]), count(layout["data_parallel"]), scale, subset))
    except InputError as error:
        raise ValueError(error.message) from None
    hosts = fields.list_of(fields.text)(document["hosts"])
    host_of_rank = fields.list_of(fields.whole(0, len(hosts) - 1))(document["host_of_rank"])
    local = document["local_ranks"] and fields.list_of(fields.whole(0, plan.ranks - 1))(document["local_ranks"])
    if (document["format"], document["size_bytes"], len(host_of_rank)) != (FORMAT, plan.size_bytes, plan.ranks):
        raise ValueError("its fields disagree")
    name, complete = fields.text(document["name"]), document["state"] == "complete"
    return Manifest(name, plan, recipe, hosts, host_of_rank, local or None, complete)
