"""Name the file when a mapped file is cut short in the middle of a read.

The kernel answers that read with SIGBUS, and no exception can be raised from there. A handler
from Python's `signal` module would never run, because the read is tried again for ever. So this
one is installed through the C library, and runs on the thread that was reading.
"""

import ctypes
import functools
import os
import signal
import weakref

from jaxresume.data.changes.file import WatchedFile
from jaxresume.errors import Error

_SIGACTION_BYTES = 256  # more than `struct sigaction` takes on any platform

_mapped: weakref.WeakSet[WatchedFile] = weakref.WeakSet()


def explain_for(file: WatchedFile) -> None:
    _mapped.add(file)
    _install()


@functools.cache
def _install() -> object:
    """Install the handler once. It is returned so that the cache keeps it alive."""
    libc = ctypes.CDLL(None)
    previous = ctypes.create_string_buffer(_SIGACTION_BYTES)

    def handle(number: int) -> None:
        passed_on = True
        try:
            # If the same content has been written back, the read works at its next try.
            passed_on = all(file.verified == file.check() for file in list(_mapped))
        except Error as error:
            os.write(2, f"error: {error}\n".encode(errors="backslashreplace"))
            os._exit(error.exit_code)
        finally:
            if passed_on:
                libc.sigaction(number, previous, None)
                libc["raise"](number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    libc.sigaction(signal.SIGBUS, None, previous)
    libc.signal(signal.SIGBUS, handler)
    return handler
