"""Many direct transfers in flight from one thread, through the system calls of io_uring or of Linux AIO.

A buffer is cut into slots, each of which holds one transfer at a time. Transfers are added and collected as arrays,
so that Python runs once for each system call and not for each transfer.

No memory is shared with another CPU, so no processor needs a barrier that Python could not give. AIO copies its
events within a call, and the ring is set up so that the kernel touches it only within this thread's own calls.
"""

import ctypes
import errno
import mmap
import os
import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.measure.clock import clock

_Integers = NDArray[np.int64]

# A call for each transfer would make Python the limit, but the storage sees nothing of a group until its call ends.
_GROUPS = 8  # that fill an empty queue
_LEAST_GROUP = 2


class _CallNumbers(NamedTuple):
    io_setup: int
    io_destroy: int
    io_submit: int
    io_getevents: int
    io_uring_setup: int = 425
    io_uring_enter: int = 426


_CALL_NUMBERS = {
    "x86_64": _CallNumbers(206, 207, 209, 208),
    "aarch64": _CallNumbers(0, 1, 2, 4),
    "ppc64le": _CallNumbers(227, 228, 230, 229),
}

_long = ctypes.c_long
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = _long
if platform.machine() == "ppc64le":  # only there does a variadic call differ, and to declare one slows each call
    _syscall.argtypes = [_long]

_never_freed: list[object] = []  # queues whose transfers could not be waited for, with their buffers


def _call_numbers() -> _CallNumbers:
    if sys.platform != "linux" or sys.maxsize < 2**32 or platform.machine() not in _CALL_NUMBERS:
        raise OSError(errno.ENOSYS, "its system calls are not known for this machine")
    return _CALL_NUMBERS[platform.machine()]


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _checked(result: int) -> int:
    if result < 0:
        raise _last_error()
    return result


class Completions(NamedTuple):
    """Each array has an entry for each transfer."""

    slots: _Integers
    results: _Integers  # the bytes moved, or an errno below zero
    started: NDArray[np.float64]  # just before the call that submitted it
    ended: NDArray[np.float64]  # just after the call that showed it finished


class TransferQueue(ABC):
    """It belongs to the thread that made it. Its failures are OSErrors."""

    def __init__(self, slots: Buffer, depth: int, group: int | None = None) -> None:
        """`slots` has a row for each. With a `group`, transfers are submitted that many at a time."""
        self._slots, self._depth, self._group = slots, depth, group
        self._addresses = slots.ctypes.data + slots.strides[0] * np.arange(len(slots))
        self._offsets: _Integers  # by slot: a view of the requests that the kernel reads
        self.waiting = 0  # added, and not yet submitted
        self.in_flight = 0
        self._added = np.empty(0, np.int64)  # the slots whose start is not yet in `_started`, in order
        self._submit_times: list[float] = []
        self._end_times: list[float] = []
        self._started = np.zeros(len(slots))

    @contextmanager
    def on_file(self, fd: int, writes: bool) -> Iterator[None]:
        """However it is left, the kernel is done with the slots by then. What is still waiting is dropped."""
        self._aim(fd, writes)
        try:
            yield
        finally:
            _never_freed.append(self)
            while self.in_flight:
                self.wait()
            _never_freed.remove(self)
            self.collect()
            self.waiting, self._added = 0, self._added[:0]

    def add(self, slots: _Integers, offsets: _Integers) -> None:
        """Into free slots, once none is waiting. They are submitted in this order."""
        self._offsets[slots] = offsets
        self._added, self.waiting = np.concatenate((self._added, slots)), len(slots)
        self._line_up(slots)

    def submit(self, enough: int, return_at: float, stop_at: float) -> None:
        """Submit those that wait, as others finish. None starts after `stop_at`, and no wait after `return_at`.

        Once it has submitted `enough`, it returns where it would next wait, so the caller works beside a full queue.
        """
        exchange, submit_times, end_times = self._exchange, self._submit_times, self._end_times
        depth, least, most = self._depth, self._group or 1, self._group or max(_LEAST_GROUP, self._depth // _GROUPS)
        while (waiting := self.waiting) and (began := clock()) < stop_at:
            room = depth - self.in_flight
            count = most
            if room < most or waiting < most:
                count = min(room, waiting) if room >= least else 0
            is_full, enough = room - count < least, enough - count
            returns = began >= return_at or (is_full and enough <= 0)
            submitted, finished = exchange(count, is_full and count < waiting and not returns)
            if finished:
                end_times += [clock()] * finished
            submit_times += [began] * submitted
            self.waiting = waiting - submitted
            self.in_flight += submitted - finished
            if returns:
                return

    def wait(self) -> None:
        """Until a transfer finishes or a signal comes. Some must be in flight."""
        _, finished = self._exchange(0, True)
        self._end_times += [clock()] * finished
        self.in_flight -= finished

    def collect(self) -> Completions:
        """Those that have finished since the last time. Their slots are free again."""
        submitted = len(self._submit_times)
        self._started[self._added[:submitted]] = self._submit_times
        self._added = self._added[submitted:]
        slots, results = self._take(len(self._end_times))
        completions = Completions(slots, results, self._started[slots], np.array(self._end_times))
        self._submit_times.clear()
        self._end_times.clear()
        return completions

    def _must_wait_to_submit(self) -> bool:
        """After a call has failed: whether the kernel is short of room that a transfer will free. Or it raises."""
        if (error := _last_error()).errno not in (errno.EINTR, errno.EAGAIN):
            raise error
        return error.errno == errno.EAGAIN and self.in_flight > 0

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _aim(self, fd: int, writes: bool) -> None: ...

    @abstractmethod
    def _line_up(self, slots: _Integers) -> None:
        """In place of any that were not submitted."""

    @abstractmethod
    def _exchange(self, count: int, waits: bool) -> tuple[int, int]:
        """Submit up to so many, and perhaps wait for one. Returns how many were submitted, and how many finished."""

    @abstractmethod
    def _take(self, count: int) -> tuple[_Integers, _Integers]:
        """The slots and results of all that have finished, in that order."""


def _record(size_bytes: int, **members: tuple[str, int]) -> np.dtype[np.void]:
    """A struct of the kernel's, from the type and offset of each member that is used here."""
    formats, offsets = zip(*members.values(), strict=True)
    return np.dtype({"names": list(members), "formats": formats, "offsets": offsets, "itemsize": size_bytes})


class _IoUring(TransferQueue):
    """As in linux/io_uring.h. It needs Linux 6.1, for DEFER_TASKRUN."""

    _PARAMETERS = _record(
        120,
        sq_entries=("u4", 0),
        cq_entries=("u4", 4),
        flags=("u4", 8),
        sq_head=("u4", 40),
        sq_tail=("u4", 44),
        sq_array=("u4", 64),
        cq_head=("u4", 80),
        cq_tail=("u4", 84),
        cqes=("u4", 100),
    )
    _SQE = _record(64, opcode=("u1", 0), fd=("i4", 4), off=("i8", 8), addr=("i8", 16), len=("u4", 24), data=("i8", 32))
    _CQE_BYTES, _CQE_DATA, _CQE_RES = 16, 0, 2  # the last two in 32-bit words, on a little-endian machine
    _SINGLE_ISSUER, _DEFER_TASKRUN, _GETEVENTS = 1 << 12, 1 << 13, 1
    _OP_READ, _OP_WRITE = 22, 23
    _OFF_SQES = 0x10000000
    _COUNTER_MASK = 2**32 - 1

    def __init__(self, slots: Buffer, depth: int, group: int | None = None) -> None:
        super().__init__(slots, depth, group)
        calls, parameters = _call_numbers(), np.zeros(1, self._PARAMETERS)
        parameters["flags"] = self._SINGLE_ISSUER | self._DEFER_TASKRUN
        self._enter = calls.io_uring_enter
        self._fd = _checked(_syscall(calls.io_uring_setup, len(slots), _long(parameters.ctypes.data)))
        try:
            self._map({name: int(parameters[name][0]) for name in self._PARAMETERS.names or ()})
            self._exchange(0, False)  # a filter may forbid only this call
        except OSError:
            os.close(self._fd)
            raise

    def close(self) -> None:
        os.close(self._fd)

    def _map(self, layout: dict[str, int]) -> None:
        entries = layout["sq_entries"]
        ends = layout["sq_array"] + 4 * entries, layout["cqes"] + self._CQE_BYTES * layout["cq_entries"]
        rings = mmap.mmap(self._fd, max(ends))  # one mapping holds both
        self._sq_head, self._sq_tail, self._cq_head, self._cq_tail = (
            memoryview(rings)[layout[name] :][:4].cast("I") for name in ("sq_head", "sq_tail", "cq_head", "cq_tail")
        )
        self._order = np.frombuffer(rings, np.uint32, entries, layout["sq_array"])
        self._cqes = np.frombuffer(rings, np.int32, 4 * layout["cq_entries"], layout["cqes"]).reshape(-1, 4)
        requests = mmap.mmap(self._fd, self._SQE.itemsize * entries, offset=self._OFF_SQES)
        self._sqes = np.frombuffer(requests, self._SQE, len(self._slots))
        self._sqes["addr"], self._sqes["len"] = self._addresses, self._slots.shape[1]
        self._sqes["data"], self._offsets = np.arange(len(self._slots)), self._sqes["off"]

    def _aim(self, fd: int, writes: bool) -> None:
        self._sqes["fd"], self._sqes["opcode"] = fd, self._OP_WRITE if writes else self._OP_READ

    def _line_up(self, slots: _Integers) -> None:
        head = self._sq_head[0]
        first = head % len(self._order)
        fitting = min(len(slots), len(self._order) - first)
        self._order[first : first + fitting], self._order[: len(slots) - fitting] = slots[:fitting], slots[fitting:]
        self._sq_tail[0] = (head + len(slots)) & self._COUNTER_MASK

    def _exchange(self, count: int, waits: bool) -> tuple[int, int]:
        known = len(self._end_times)  # these are still in the ring, and the kernel counts them
        submitted = _syscall(self._enter, self._fd, count, known + 1 if waits else 0, self._GETEVENTS, None, None)
        if submitted < 0:
            if self._must_wait_to_submit() and count:
                return self._exchange(0, True)
            submitted = 0
        return submitted, ((self._cq_tail[0] - self._cq_head[0]) & self._COUNTER_MASK) - known

    def _take(self, count: int) -> tuple[_Integers, _Integers]:
        head = self._cq_head[0]
        first = head % len(self._cqes)
        wrapped = max(0, first + count - len(self._cqes))
        found = np.concatenate((self._cqes[first : first + count], self._cqes[:wrapped]), dtype=np.int64)
        self._cq_head[0] = (head + count) & self._COUNTER_MASK
        return found[:, self._CQE_DATA], found[:, self._CQE_RES]


class _LinuxAio(TransferQueue):
    """As in linux/aio_abi.h."""

    _IOCB = _record(
        64, data=("i8", 0), opcode=("u2", 16), fd=("u4", 20), buf=("i8", 24), nbytes=("i8", 32), offset=("i8", 40)
    )
    _EVENT = _record(32, data=("i8", 0), res=("i8", 16))
    _CMD_PREAD, _CMD_PWRITE = 0, 1

    def __init__(self, slots: Buffer, depth: int, group: int | None = None) -> None:
        super().__init__(slots, depth, group)
        self._calls, self._context = _call_numbers(), ctypes.c_ulong()
        self._iocbs, self._events = np.zeros(len(slots), self._IOCB), np.zeros(len(slots), self._EVENT)
        self._iocbs["buf"], self._iocbs["nbytes"] = self._addresses, slots.shape[1]
        self._iocbs["data"], self._offsets = np.arange(len(slots)), self._iocbs["offset"]
        self._pointers = np.zeros(len(slots), np.int64)
        self._iocbs_address, self._events_address = self._iocbs.ctypes.data, self._events.ctypes.data
        self._next_pointer = self._pointers_address = self._pointers.ctypes.data
        _checked(_syscall(self._calls.io_setup, depth, ctypes.byref(self._context)))
        try:  # a filter may forbid only these calls
            _checked(_syscall(self._calls.io_submit, self._context, _long(0), None))
            self._exchange(0, False)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        _syscall(self._calls.io_destroy, self._context)

    def _aim(self, fd: int, writes: bool) -> None:
        self._iocbs["fd"], self._iocbs["opcode"] = fd, self._CMD_PWRITE if writes else self._CMD_PREAD

    def _line_up(self, slots: _Integers) -> None:
        self._pointers[: len(slots)] = self._iocbs_address + self._IOCB.itemsize * slots
        self._next_pointer = self._pointers_address

    def _exchange(self, count: int, waits: bool) -> tuple[int, int]:
        """It always looks for events, as some file systems finish a transfer within the call that submits it."""
        submitted = 0
        if count:
            submitted = _syscall(self._calls.io_submit, self._context, _long(count), _long(self._next_pointer))
            if submitted < 0:
                submitted, waits = 0, self._must_wait_to_submit()
            elif submitted < count:
                waits = False
            self._next_pointer += 8 * submitted
        known = len(self._end_times)
        room, place = len(self._events) - known, self._events_address + self._EVENT.itemsize * known
        finished = _syscall(self._calls.io_getevents, self._context, _long(waits), _long(room), _long(place), None)
        if finished < 0 and ctypes.get_errno() != errno.EINTR:
            self.in_flight += submitted
            raise _last_error()
        return submitted, max(finished, 0)

    def _take(self, count: int) -> tuple[_Integers, _Integers]:
        return self._events["data"][:count].copy(), self._events["res"][:count].copy()


ENGINES: dict[str, type[TransferQueue]] = {"io_uring": _IoUring, "aio": _LinuxAio}  # the better one first


def refusal_of(engine: str, slots: int, depth: int) -> str:
    """Why this process cannot have such a queue, or an empty string."""
    try:
        ENGINES[engine](np.empty((slots, 0), np.uint8), depth).close()
    except OSError as error:
        return error.strerror or str(error)
    return ""
