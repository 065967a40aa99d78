"""`python no_locks.py ERRNO COMMAND...` runs a command for which the kernel has no file locks.

Every request for one fails, as on Lustre without `-o flock` or on NFS with no lock server. A
seccomp filter does that, so it holds for compiled libraries such as TensorStore too.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

# The numbers of the system calls flock and fcntl.
CALLS = {"x86_64": (73, 72), "aarch64": (32, 25)}.get(platform.machine())
AVAILABLE = sys.platform == "linux" and CALLS is not None

_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_NUMBER, _SECOND_ARGUMENT = 0, 24
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def prefix(error):
    return [sys.executable, "-I", "-S", __file__, error]


def _take_locks_away(number):
    locks = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
    # Each is an operation, how many to skip if true and if false, and a value.
    rules = [
        (_LOAD, 0, 0, _CALL_NUMBER),
        (_IF_EQUAL, len(locks) + 3, 0, CALLS[0]),
        (_IF_EQUAL, 0, len(locks) + 1, CALLS[1]),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        *((_IF_EQUAL, len(locks) - at, 0, command) for at, command in enumerate(locks)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | number),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, program, 0, 0) == 0


if __name__ == "__main__":
    _take_locks_away(getattr(errno, sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
