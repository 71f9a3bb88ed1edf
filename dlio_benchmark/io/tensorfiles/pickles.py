"""Reads a pickle as plain data. Whatever it names is neither imported nor called: an inert stand-in takes its place."""

import io
import pickle
from collections.abc import Iterable
from typing import Any


class StandIn:
    """What the pickle would have made, as the name, the arguments and the state that it gave."""

    made_by = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, keywords
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, start=len(self.items)))


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[StandIn]:
        return type("StandIn", (StandIn,), {"made_by": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        return identity


def read_pickle(content: bytes) -> Any:
    return _Reader(io.BytesIO(content), encoding="bytes").load()
