"""Whether a new run's data has the tokenizer of the run that it takes its weights from."""

import os

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.checkpoint.reading import locate
from jaxresume.config.schema import DataConfig
from jaxresume.data import fingerprint
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Source
from jaxresume.data.tokens.manifest import TOKENIZER
from jaxresume.data.tokens.tokenizer import Tokenizer, from_json, vocabulary
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.resume import init_from
from jaxresume.storage import files, inputs
from jaxresume.storage.files import Path
from jaxresume.tasks import origins


def check(name: str, task: str, data: Source) -> None:
    """Refuse data from another tokenizer than the run `name` had, or only warn of it."""
    own = [x for member in members_of(data) if (x := getattr(member, "tokenizer", None))]
    own = [x for x in own if isinstance(x, Tokenizer)]
    if not own or not locate.is_ours(step := init_from.newest(name)):
        return
    with init_from.damage_refused(step):
        saved = manifest.read(step)
    before = saved.run.conditions.data
    if "sample" in before and not fingerprint.difference(before, fingerprint.fingerprint(data)):
        return
    earlier, problems = _earlier_tokenizers(step, saved)
    if not earlier:
        if problems:
            log.warning(
                f"Cannot tell whether {name} was trained with this data's tokenizer, "
                f"{own[0].name}. Check that yourself. {problems[0]}"
            )
        return
    if other := next((x for x in own if not any(_fits(x, old) for old in earlier)), None):
        problem = (
            f"The data was tokenized with {other.name}, but {name} was trained with "
            f"{earlier[0].name}, whose ids mean other text. Run jaxresume prepare with that "
            "run's tokenizer."
        )
        if task == "llama":  # Other tasks accepted such data in version 0.1.0.
            raise Refused(problem)
        log.warning(problem)


def _earlier_tokenizers(step: Path, saved: Manifest) -> tuple[list[Tokenizer], list[str]]:
    """The tokenizers of the earlier run, and an error for each that cannot be read."""
    # A checkpoint holds only a hash of its data, so they are read from the run's token stores.
    attempt = next(iter(origins.attempts(step, saved)), None)
    unknown = "The config of that run could not be read."
    if attempt is None:
        return [], [unknown]
    try:
        data = DataConfig(**attempt.config["data"])
    except (KeyError, TypeError, ValueError):  # A loop of the user's own may have written it.
        return [], [unknown]
    paths = [member.path for member in data.mixture.values()] if data.mixture else [data.train]
    names = (origins.resolve_from_start(x, step, attempt) for x in paths if isinstance(x, str))
    elsewhere = next((name for name in names if not os.path.exists(inputs.expand(name))), None)
    if elsewhere is None:
        return origins.tokenizers(step, attempt)
    # To open data that is not on this machine would download all of it.
    try:
        if content := files.read(files.resolve(elsewhere) / TOKENIZER):
            return [from_json(f"the tokenizer of {elsewhere}", content.decode(), 0)], []
    except (Refused, ReadFailed) as error:
        return [], [str(error)]
    return [], [f"There is no token store at {elsewhere}."]


def _fits(new: Tokenizer, old: Tokenizer) -> bool:
    """Whether `new` gives every token of `old` the same id. It may have more tokens."""
    if new.json is None or old.json is None:
        return new.json == old.json
    return vocabulary(old.name, old.json).items() <= vocabulary(new.name, new.json).items()
