"""Run a call that may never return, while the caller keeps watch."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start(name: str, function: Callable[[], object]) -> Future[object]:
    """On a daemon thread: Python waits at exit for the threads of an executor."""
    future: Future[object] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name=f"jaxresume-{name}", daemon=True).start()
    return future
