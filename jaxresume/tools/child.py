"""Run a part of a tool in a new interpreter, and pass on what goes wrong there."""

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jaxresume import library_logs, messages
from jaxresume.errors import Error, Refused

Ended = subprocess.CompletedProcess[str]

_LIBRARY_WARNING = re.compile(r"^warning: [a-z_]+: .*|^\S+:\d+: \w*Warning: .*", re.MULTILINE)
_repeated: set[str] = set()  # A drill launches the same program many times.


def run(module: str, arguments: Mapping[str, Any], environment: Mapping[str, str]) -> Ended:
    """Run `module`, which must call `serve`, and log the libraries' warnings from it."""
    ended = subprocess.run(
        [sys.executable, "-m", module],
        input=json.dumps(arguments),
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        errors="replace",
    )
    for warning in _LIBRARY_WARNING.findall(ended.stderr):
        if warning not in _repeated:
            _repeated.add(warning)
            messages.log.warning(warning.removeprefix("warning: "))
    return ended


def failure(ended: Ended, what: str) -> Error:
    said = ended.stderr.strip()
    if ended.returncode == Refused.exit_code:
        return Refused(f"\n{said}".rpartition("\nerror: ")[2])
    return Error(f"{what} ended with code {ended.returncode}:\n{said[-4000:]}")


def serve(function: Callable[..., None]) -> None:
    messages.show_with(logging.StreamHandler())
    library_logs.show_warnings()
    try:
        function(**json.load(sys.stdin))
    except Error as error:
        messages.log.error(error.full_text())
        sys.exit(error.exit_code)
