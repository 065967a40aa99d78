"""The `jaxresume` command with the faults of tests/support/faults.py, each of which strikes once.

The first argument is a folder in which that is noted, so that a restart knows of it.
"""

import json
import sys
from pathlib import Path

from jaxresume.cli.main import main
from tests.support import faults

if __name__ == "__main__":
    folder, planned = Path(sys.argv.pop(1)), json.loads(sys.argv.pop(1))
    act = faults.act

    def act_once(numbered):
        number, action = numbered
        if not (folder / f"struck-{number}").exists():
            (folder / f"struck-{number}").touch()
            act(action)

    faults.act = act_once
    for number, (point, match, action) in enumerate(planned):
        faults.install(point, match, (number, action))
    main()
