"""Optional dependencies and features, which are imported only where they are used."""

import resource
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dlio_benchmark.errors import InputError

_LEAST_ADDRESS_MIB = 512


def require(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f'{purpose} needs {" and ".join(missing)}. In a clone of dlio_benchmark, run: pip install ".[{extra}]"'
        )
    if "scipy" in modules or "matplotlib" in modules:
        _require_address_space(purpose)


def _require_address_space(purpose: str) -> None:
    """With too little, the BLAS library that they load tries for its buffers for ever."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if 0 <= limit_bytes < _LEAST_ADDRESS_MIB << 20:
        raise InputError(f"{purpose} needs {_LEAST_ADDRESS_MIB} MiB of address space. Raise ulimit -v.")


def load_named(package: str, name: str) -> Any:
    """`name` is module:attribute within that package. A table of such names loads only what a run asks for."""
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"{package}.{module}"), attribute)
