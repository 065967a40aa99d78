"""Given the arguments of `jaxresume train`, print whether the run saves on a timer: yes or no."""

import sys

from jaxresume.config.load import load
from jaxresume.errors import Error

config, *arguments = sys.argv[1:]
overrides = [word for word in arguments if "=" in word and not word.startswith("-")]
try:
    print("no" if load(config, overrides).checkpoint.every is None else "yes")
except Error as error:
    print(f"error: {error.full_text()}", file=sys.stderr)
    sys.exit(error.exit_code)
