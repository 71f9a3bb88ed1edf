"""The real libraries that `run.engine` can choose. `dlio plan` reads this table, so nothing heavy is imported here."""

from typing import NamedTuple

from dlio_benchmark.extras import require


class Engine(NamedTuple):
    packages: tuple[str, ...]
    library: str  # the class that makes its calls, as module:name in this folder
    ending: str  # of its files' names
    is_distributed: bool = False  # all ranks write one checkpoint with one index, which any other job can read


ENGINES = {
    "torch": Engine(("torch",), "libraries:TorchSave", "pt"),
    "safetensors": Engine(("torch", "safetensors"), "libraries:Safetensors", "safetensors"),
    "dcp": Engine(("torch",), "dcp:DistributedCheckpoint", "distcp", is_distributed=True),
}


def require_engine(name: str) -> None:
    if engine := ENGINES.get(name):
        require("torch", f"run.engine={name}", *engine.packages)
