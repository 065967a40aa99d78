"""The data and the models that a saved run came from, found again from its config."""

import os
from collections.abc import Iterator

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import locate
from jaxresume.config.schema import DataConfig
from jaxresume.data import fingerprint
from jaxresume.data.files import open_source
from jaxresume.data.sources import Columns
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import ReadFailed, Refused
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.resume import init_from
from jaxresume.storage.files import Path


def attempts(step: Path, saved: Manifest) -> list[Attempt]:
    """The attempt that wrote a checkpoint, and those before it back to step 0."""
    if (run := locate.run_of(step)) is None:
        return []
    directory = RunDirectory(run)
    return list(directory.lineage(directory.attempt(saved.run.attempt)))


def starts(step: Path, saved: Manifest) -> Iterator[tuple[str | None, Manifest | None]]:
    """Follow the chain of `init_from`, from this run back to the first weights.

    Yields each `init_from` with its manifest, or with None if it is not a jaxresume checkpoint.
    """
    seen = {step}
    while lineage := attempts(step, saved):
        name = lineage[-1].config.get("init_from")
        name = name and resolve_from_start(name, step, lineage[-1])
        try:
            step = init_from.newest(name or "")
            saved = manifest.read(step)
        except (Refused, ReadFailed, Damaged):
            yield name, None
            return
        yield name, None if step in seen else saved
        if step in seen:
            return
        seen.add(step)


def tokenizers(step: Path, attempt: Attempt) -> tuple[list[Tokenizer], list[str]]:
    """The tokenizers of an attempt's training data, and an error for each unreadable source."""
    data, found, problems = DataConfig(**attempt.config["data"]), [], []
    for source in data.mixture or [None]:
        try:
            found.append(_tokenizer_of(step, attempt, data, source))
        except (Refused, ReadFailed, OSError) as error:
            problems.append(str(error))
    return [tokenizer for tokenizer in found if tokenizer], problems


def _tokenizer_of(
    step: Path, attempt: Attempt, data: DataConfig, source: str | None
) -> Tokenizer | None:
    """The tokenizer of the training data, or of the mixture member named `source`."""
    path, kind, read = data.train, data.format, attempt.conditions.data
    if source is not None:
        member = data.mixture[source]
        path, kind, read = member.path, member.format or kind, read["sources"][source]
    if path is None:
        return None  # The task brought its own data.
    meant = resolve_from_start(path, step, attempt) if isinstance(path, str) else path
    store = open_source(
        meant, data.sequence_length, data.packing, kind, image_size=data.image_size, recorded=read
    )
    if how := fingerprint.difference(read, fingerprint.fingerprint(store)):
        raise Refused(f"{meant} is not the data that this run read: {how}.")
    return store.tokenizer if isinstance(store, Columns) else None


def resolve_from_start(name: str, step: Path, attempt: Attempt) -> str:
    """Resolve `name` from the directory in which the run was started, if it exists there.

    Otherwise return `name` unchanged. A run does not record that directory, but if `run_dir` is
    relative, it is the run's full path with `run_dir` taken off the end.
    """
    run, given = str(locate.run_of(step)), os.path.normpath(attempt.config.get("run_dir") or "/")
    if os.path.isabs(given) or not run.endswith(os.sep + given):
        return name
    path = os.path.join(run.removesuffix(given), name)
    return os.path.abspath(path) if os.path.exists(path) else name
