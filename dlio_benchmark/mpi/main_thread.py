"""Lets long, sequential code run on a thread of its own, and still make the calls that only the main thread may."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dlio_benchmark.mpi.group import Group

T = TypeVar("T")


class MainThread:
    """The two threads take turns, so they never touch the group at the same time."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._wanted = threading.Semaphore(0)
        self._call: Callable[[], Any] | None = None
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(self, body: Callable[[], T]) -> T:
        """On the main thread. It keeps watch while `body` runs, and gives that function's result or its error."""
        outcome: Future[T] = Future()

        def run_body() -> None:
            try:
                outcome.set_result(body())
            except BaseException as error:
                outcome.set_exception(error)
            self._hand_over(None)  # never answered: the watchdog reads this thread's clock, so it must not end

        thread = threading.Thread(target=run_body, daemon=True)
        thread.start()
        while True:
            self._group.wait_for_own(lambda seconds: self._wanted.acquire(timeout=seconds), computing=thread)
            if not self._call:
                return outcome.result()
            self._answers.put(self._call())

    def call(self, function: Callable[[], T]) -> T:
        """From within `body`. An error ends the job, and then this does not return."""
        answer: T = self._hand_over(function)
        return answer

    def _hand_over(self, function: Callable[[], Any] | None) -> Any:
        self._call = function
        self._wanted.release()
        return self._answers.get()
