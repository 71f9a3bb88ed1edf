"""Which file a stall is blamed on, when several threads are at work."""

import threading
from contextlib import nullcontext

import pytest

from dlio_benchmark.activity import Activity


@pytest.fixture
def activity():
    return Activity()


@pytest.fixture
def start_thread(activity):
    """Starts a thread that sets a file, and stays "stuck" in it, "idle" in it, or "done" with it."""
    ending = threading.Event()

    def start(path, state):
        settled = threading.Event()

        def stay():
            settled.set()
            ending.wait()

        def work_on_file():
            activity.file = path
            activity.advance()
            if state != "done":
                with activity.idle() if state == "idle" else nullcontext():
                    stay()

        def serve():
            work_on_file()
            stay()

        threading.Thread(target=serve, daemon=True).start()
        settled.wait()

    yield start
    ending.set()


def test_the_thread_that_is_stuck_is_neither_the_first_to_fall_silent_nor_the_last(activity, start_thread):
    for number, state in enumerate(["done", "idle", "stuck", "stuck", "done"]):
        start_thread(f"file {number}", state)
    assert (activity.slowest_file(), activity.file) == ("file 2", "file 4")


def test_a_file_that_an_earlier_step_set_counts_until_the_next_phase(activity, start_thread):
    start_thread("opened", "done")
    assert activity.slowest_file() == "opened"
    activity.enter("the next phase")
    assert activity.slowest_file() is None
