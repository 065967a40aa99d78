"""Checks of evaluation data that the user names, and that the run has never looked at."""

from collections.abc import Sequence

from jaxresume.config.load import key_of
from jaxresume.data import formats
from jaxresume.data.sources import Columns
from jaxresume.data.tokens.tokenizer import BYTES
from jaxresume.errors import Refused
from jaxresume.run.resume.drift import covers
from jaxresume.tasks import next_token
from jaxresume.tools import recorded_config
from jaxresume.tools.trying.kept import is_given
from jaxresume.tools.trying.model import Built
from jaxresume.tools.trying.task import sizes_of_weights
from jaxresume.training.task import held_out


def check(built: Built, overrides: Sequence[str]) -> None:
    """Check the newly named data as strictly as a new run would. This reads no weight."""
    config, given = built.config, [*map(key_of, overrides)]
    with built.in_launch_folder():
        has_training_data = all(map(recorded_config.is_there, config.data.paths))
    for name, source in held_out(built.task).items():
        key = f"eval.sets.{name}" if name else "data.eval"
        if key in config.evaluation_data and (covers(given, key) or is_given(overrides, key)):
            formats.require_known_format(source)
            if isinstance(source, Columns) and not has_training_data:
                _check_tokenizer(built, source)


def _check_tokenizer(built: Built, source: Columns) -> None:
    """Refuse a tokenizer of another size. Without the training data, no more can be checked."""
    size = sizes_of_weights(built.config, built.kept).get("vocab_size")
    if size is None or source.tokenizer is None or size == source.tokenizer.vocab_size:
        return
    # A vocabulary of 256 proves nothing: a run on data with no tokenizer gets that size too.
    if built.kept.attempt.config["task"].get("vocab_size") is None and size != BYTES.vocab_size:
        raise Refused(
            f"The run's tokenizer has {size:,} tokens, but {source.name} was tokenized with "
            f"{source.tokenizer.name}, which has {source.tokenizer.vocab_size:,}. Tokenize the "
            "text with `jaxresume prepare --tokenizer`, as the training data was."
        )
    # If the data that replaces the training data is not bytes, the task has warned already.
    if (
        size > BYTES.vocab_size
        and next_token.is_bytes(source)
        and next_token.is_bytes(built.task.train)
    ):
        next_token.warn_of_bytes(source, size)
