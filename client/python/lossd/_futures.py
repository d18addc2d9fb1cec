"""The threads behind a client's futures."""

from __future__ import annotations

import atexit
import collections
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_MOST_THREADS = 16

R = TypeVar("R")


class Workers:
    """As ThreadPoolExecutor, whose threads would keep a program alive after Ctrl-C."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            self._queue.append((future, work))
            if len(self._threads) < _MOST_THREADS:
                thread = threading.Thread(target=self._work, name="lossd", daemon=True)
                self._threads.add(thread)
                _busy.add(self)
                thread.start()
        return future

    def wait(self) -> None:
        while others := [
            t for t in self._threads.copy() - {threading.current_thread()} if t.is_alive()
        ]:
            others[0].join()

    def abandon(self) -> None:
        """Cancels what has not started. The rest is no longer waited for."""
        queued, self._queue, self._threads = self._queue, collections.deque(), set()
        _busy.discard(self)
        for future, _ in list(queued):
            future.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                try:
                    future, work = self._queue.popleft()
                except IndexError:
                    self._threads.discard(threading.current_thread())
                    if not self._threads:
                        _busy.discard(self)
                    return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)


_busy: set[Workers] = set()


def finish_at_exit() -> None:
    """Waits for every future, unless Ctrl-C is what ends the program."""
    try:
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            for workers in _busy.copy():
                workers.wait()
    finally:
        for workers in _busy.copy():
            workers.abandon()


atexit.register(finish_at_exit)
