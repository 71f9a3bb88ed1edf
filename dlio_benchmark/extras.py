"""Optional dependencies, which are imported only where they are used."""

from importlib.util import find_spec

from dlio_benchmark.errors import InputError


def require(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f'{purpose} needs {" and ".join(missing)}. In a clone of dlio_benchmark, run: pip install ".[{extra}]"'
        )


def require_engine(engine: str) -> None:
    modules = {"stream": [], "safetensors": ["torch", "safetensors"]}.get(engine, ["torch"])
    require("torch", f"run.engine={engine}", *modules)
