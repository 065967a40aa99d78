"""Run a call that may never return on another thread, so that the caller can stop waiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start(name: str, function: Callable[[], object]) -> Future[object]:
    """Call `function` on a new daemon thread, and return a future for its result."""
    # An executor is not used, because Python waits for an executor's threads at exit.
    future: Future[object] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name=f"jaxresume-{name}", daemon=True).start()
    return future
