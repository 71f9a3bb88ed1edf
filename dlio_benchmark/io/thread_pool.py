"""Threads that are started once, outside any timed span, and then run one task together."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class ThreadPool:
    """The calling thread is member 0. The others are daemons, so a stuck one cannot hold up the exit."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._errors: list[BaseException] = []
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._inboxes: list[queue.SimpleQueue[Callable[[int], None] | None]] = []
        for member in range(1, size):
            self._inboxes.append(queue.SimpleQueue())
            threading.Thread(target=self._serve, args=(member,), daemon=True).start()

    def run(self, task: Callable[[int], None]) -> None:
        """Call task(member) on every member, wait for all of them, and raise the first error."""
        self._errors.clear()
        for inbox in self._inboxes:
            inbox.put(task)
        self._attempt(task, 0)
        for _ in self._inboxes:
            self._finished.get()
        if self._errors:
            raise self._errors[0]

    def share(self, items: Iterable[T]) -> Callable[[], Iterator[T]]:
        """Deal items to whichever member asks next, and stop dealing once one member has failed."""
        source, lock, errors = iter(items), threading.Lock(), self._errors

        def take() -> Iterator[T]:
            while not errors:
                with lock:
                    try:
                        item = next(source)
                    except StopIteration:
                        return
                yield item

        return take if self.size > 1 else lambda: source

    def until_failure(self, items: Iterable[T]) -> Iterator[T]:
        """A member's own items, which end once another member has failed."""
        return itertools.takewhile(lambda _: not self._errors, items) if self.size > 1 else iter(items)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)

    def _serve(self, member: int) -> None:
        while task := self._inboxes[member - 1].get():
            self._attempt(task, member)
            self._finished.put(None)

    def _attempt(self, task: Callable[[int], None], member: int) -> None:
        try:
            task(member)
        except BaseException as error:
            self._errors.append(error)
