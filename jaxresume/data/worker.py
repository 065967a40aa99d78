"""A function that runs in a process of its own, which cannot outlive this one.

The pools of Grain and of the standard library outlive a killed parent, and die of a SIGTERM that
is sent to the whole job, just when the run needs one more batch to save.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import IO, Any

import cloudpickle

from jaxresume.errors import Error, Refused

_START = """
import signal, sys
for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU"):
    signal.signal(signal.Signals[name], signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from jaxresume.data.worker import serve
serve()
"""


class Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        try:
            self._unsent: bytes | None = cloudpickle.dumps(function)
        except Exception as error:
            raise Refused(
                f"The source or the transform cannot be sent to a reader process: {error}. "
                "Open files and connections on first use, or read in threads."
            ) from error
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            start_new_session=True,
        )
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, _end, self._process)

    def __call__(self, argument: Any) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        with self._lock:
            try:
                for message in filter(None, (self._unsent, cloudpickle.dumps(argument))):
                    _send(requests, message)
                self._unsent = None
                result, failure = pickle.loads(pickle.load(answers))
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                code = self._process.wait()
                raise Error(f"A reader process ended with code {code} while reading.") from None
        if failure:
            raise failure
        return result


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a transform prints must not fall among the answers.
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """The pipe closes however the parent dies, also while a record is being worked on."""
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    function = pickle.loads(inbox.get())
    while True:
        try:
            answer = cloudpickle.dumps((function(pickle.loads(inbox.get())), None))
        except Exception as error:
            answer = cloudpickle.dumps((None, _portable(error)))
        _send(answers, answer)


def _portable(error: Exception) -> Exception:
    """A version of `error` that can be pickled, with its traceback as text."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"In a reader process:\n{trace}")
    if not isinstance(copy, Error):
        copy.add_note(f"In a reader process:\n{trace}")
    return copy
