"""Reads a pickle as plain data. Whatever it names is neither imported nor called: an inert stand-in takes its place."""

import io
import pickle
import pickletools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dlio_benchmark.config import limits

_MOST_KEYWORDS = 100  # each call copies them
_CLASS_STEPS = 50  # each name makes a class
_BYTES_A_STEP = 256  # of a long number or string, which takes time to hash
_SPARE_INDICES = 1000  # picklers number their memo without gaps


class StandIn:
    """What the pickle would have made, as the name, the arguments and the state that it gave."""

    made_by = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        if len(keywords) > _MOST_KEYWORDS:
            raise ValueError("a call has too many keywords")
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


def read_pickle(content: bytes, path: Path, steps: limits.Limit = limits.PICKLE_STEPS) -> Any:
    try:
        _check_limits(content, path, steps)
    except LookupError:
        raise ValueError("its pickle is cut short, or is no pickle") from None
    return _Reader(io.BytesIO(content), encoding="bytes").load()


class _Opcode(NamedTuple):
    name: str
    steps: int
    argument_bytes: int  # or one of pickletools' negative codes, for those that vary
    takes_mark: bool
    taken: int  # from the stack, below any mark
    given: int


def _described(opcode: pickletools.OpcodeInfo) -> _Opcode:
    before, after = opcode.stack_before, opcode.stack_after
    takes_mark = pickletools.markobject in before
    taken = before.index(pickletools.markobject) if takes_mark else len(before)
    steps = _CLASS_STEPS if opcode.name in ("GLOBAL", "STACK_GLOBAL", "INST") else 1
    return _Opcode(opcode.name, steps, opcode.arg.n if opcode.arg else 0, takes_mark, taken, len(after))


_OPCODES = {ord(opcode.code): _described(opcode) for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_PUTS, _GETS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}, {"GET", "BINGET", "LONG_BINGET"}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}
# A persistent id stands for itself here, and the others change their first operand in place.
_LEAVE_FIRST = {"BINPERSID", "BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "READONLY_BUFFER"}


def _check_limits(content: bytes, path: Path, limit: limits.Limit) -> None:
    """Follow the opcodes without building anything, as the unpickler cannot be stopped once it has started.

    It hashes a tuple through every reference in it, with no check of the depth, and it sizes its memo by the largest
    index. So each value is stood for by the steps and the levels that hashing it would take. pickletools.genops
    is not used, as it would decode every argument.
    """
    most = limit.most
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[int, tuple[int, int]] = {}
    steps, end, plain = 0, 0, (1, 0)
    while steps <= most:
        name, cost, size, takes_mark, taken, given = _OPCODES[content[end]]
        steps += cost
        start = end = end + 1
        if size >= 0:
            end += size
        elif size == pickletools.UP_TO_NEWLINE:
            for _ in range(2 if name in ("GLOBAL", "INST") else 1):
                end = content.index(b"\n", end) + 1
        else:
            start += _LENGTH_BYTES[size]
            end = start + int.from_bytes(content[end:start], "little")
        if name in _PUTS or name in _GETS:
            index = (
                int.from_bytes(content[start:end], "little")
                if size > 0
                else int(content[start:end])
                if size
                else len(memo)
            )
            if name in _GETS:
                stack.append(memo[index])
                steps += stack[-1][0]
            elif index > _SPARE_INDICES + len(memo):
                raise ValueError("a memo index is out of range")
            else:
                memo[index] = stack[-1]
        elif takes_mark or taken:
            if name == "STOP":
                return
            takes_mark = takes_mark or (name == "POP" and marks[-1:] == [len(stack)])
            taken = 0 if name == "POP" and takes_mark else taken
            first = (marks.pop() if takes_mark else len(stack)) - taken
            if name == "DUP":
                stack.append(stack[-1])
                steps += stack[-1][0]
            elif name in _TUPLES and (parts := stack[first:]):
                weights, levels = zip(*parts, strict=True)
                stack[first:] = [(1 + sum(weights), 1 + max(levels))]
                limits.PICKLE_LEVELS.check(stack[-1][1], path)
            elif name in _LEAVE_FIRST:
                del stack[first + 1 :]
            else:
                stack[first:] = [plain] * given
        elif name == "MARK":
            marks.append(len(stack))
        elif given:
            stack.append(plain if size >= 0 else (1 + (end - start) // _BYTES_A_STEP, 0))
    limit.check(steps, path)
