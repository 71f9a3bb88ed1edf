"""The kernel's queues, on real files. A pipe stands for a transfer that takes as long as the test likes."""

import math
import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until

from dlio_benchmark.io import buffers
from dlio_benchmark.io.transfer_queue import ENGINES, refusal_of
from dlio_benchmark.measure.clock import clock

BLOCK, BLOCKS = 4096, 300


def open_queue(engine, count, depth, group=None):
    if refusal := refusal_of(engine, count, depth):
        pytest.skip(f"{engine}: {refusal}")
    slots = buffers.allocate(1, count * BLOCK)[0].reshape(count, BLOCK)
    return ENGINES[engine](slots, depth, group), slots


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


@pytest.mark.parametrize("engine", ENGINES)
@given(depth=st.integers(2, 40), batch=st.integers(1, 50), grouped=st.booleans(), seed=st.integers(0, 99))
def test_each_transfer_ends_once_in_its_own_slot_within_the_depth(disk, engine, depth, batch, grouped, seed):
    random, path = np.random.default_rng(seed), disk / "blocks"
    if not path.exists():
        np.arange(BLOCKS).repeat(BLOCK // 8).tofile(path)
    queue, slots = open_queue(engine, depth + batch, depth, int(random.integers(1, depth + 1)) if grouped else None)
    order, free, block_of, seen, times = random.permutation(BLOCKS), list(range(len(slots))), {}, [], []

    def collect():
        done = queue.collect()
        assert done.results.tolist() == [BLOCK] * len(done.slots)
        for slot in done.slots.tolist():
            seen.append(block_of.pop(slot))
            assert (slots[slot].view(np.int64) == seen[-1]).all()
            free.append(slot)
        times.extend(zip(done.started, done.ended, strict=True))

    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    with queue.on_file(fd, writes=False):
        for blocks in np.split(order, range(batch, BLOCKS, batch)):
            taken = [free.pop() for _ in blocks]
            block_of.update(zip(taken, blocks.tolist(), strict=True))
            queue.add(np.array(taken), blocks * BLOCK)
            while queue.waiting:
                queue.submit(int(random.integers(batch + 1)), math.inf, math.inf)
                collect()
        while queue.in_flight:
            queue.wait()
        collect()
    os.close(fd)
    queue.close()
    started, ended = np.transpose(times)
    assert sorted(seen) == list(range(BLOCKS)) and (started < ended).all()
    assert max(((started <= moment) & (moment < ended)).sum() for moment in started) <= depth


def test_a_transfer_is_timed_from_its_own_start_to_its_own_end(pipe):
    queue, _ = open_queue("io_uring", 3, 2)
    with queue.on_file(pipe[0], writes=False):
        moments = [clock()]
        queue.add(np.arange(3), np.zeros(3, np.int64))
        queue.submit(0, math.inf, math.inf)
        assert (queue.in_flight, queue.waiting) == (2, 1)
        for _ in range(3):
            moments.append(clock())
            os.write(pipe[1], bytes(BLOCK))
            queue.wait()
            queue.submit(0, math.inf, math.inf)
        done = queue.collect()
    assert np.searchsorted(moments, done.ended).tolist() == [2, 3, 4]
    assert np.searchsorted(moments, done.started[np.argsort(done.slots)]).tolist() == [1, 1, 2]
    queue.close()


def test_a_failure_leaves_only_when_the_kernel_is_done_with_the_slots(pipe):
    queue, slots = open_queue("io_uring", 4, 2)
    has_failed = threading.Event()

    def feed_late():
        wait_until(has_failed.is_set)
        os.write(pipe[1], b"x" * 2 * BLOCK)

    threading.Thread(target=feed_late).start()
    with pytest.raises(KeyError), queue.on_file(pipe[0], writes=False):
        queue.add(np.arange(4), np.zeros(4, np.int64))
        queue.submit(0, math.inf, math.inf)
        has_failed.set()
        raise KeyError
    assert slots.tobytes() == b"x" * 2 * BLOCK + bytes(2 * BLOCK)

    os.write(pipe[1], b"y" * BLOCK)
    with queue.on_file(pipe[0], writes=False):  # those that were dropped do not come back
        queue.add(np.array([0]), np.array([0]))
        queue.submit(0, math.inf, math.inf)
    assert bytes(slots[:, 0]) == b"yx\0\0"
    queue.close()


def test_an_unknown_machine_makes_no_call(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "mips64")
    assert all("not known for this machine" in refusal_of(engine, 4, 2) for engine in ENGINES)
