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

if config.checkpoint.every is None:  # A preemption may come with no notice.
    print("checkpoint.every=auto")
if "notice" not in config.train.model_fields_set:  # train.notice=null turns it off.
    print("train.notice=gce")
