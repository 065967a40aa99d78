"""Given the arguments of `jaxresume train`, print the overrides that a run on a TPU VM lacks."""

import sys

from jaxresume.config.load import load
from jaxresume.errors import Error

path, *arguments = sys.argv[1:]
overrides = [word for word in arguments if "=" in word and not word.startswith("-")]
try:
    config = load(path, overrides)
except Error as error:
    print(f"error: {error.full_text()}", file=sys.stderr)
    sys.exit(error.exit_code)

# A key that the user has set, even to null, is left alone.
if "every" not in config.checkpoint.model_fields_set:
    print("checkpoint.every=auto")
if "notice" not in config.train.model_fields_set:
    print("train.notice=gce")
