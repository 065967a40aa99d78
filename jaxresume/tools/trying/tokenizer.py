"""The tokenizer, the chat template and the stop tokens with which a kept model writes."""

import tempfile
from dataclasses import replace

from jaxresume.data.prepare.chat_tokenizer import NoTemplate, with_chat_format
from jaxresume.data.tokens.pretrained import load_begin_of_text, load_tokenizer
from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.files import Path
from jaxresume.tasks import origins
from jaxresume.tasks.huggingface import base_settings, hub
from jaxresume.tools.trying.kept import KeptStep

_FILES = (
    *(hub.TOKENIZER, hub.TOKENIZER_CONFIG, hub.CONFIG, hub.GENERATION_CONFIG),
    *("special_tokens_map.json", "chat_template.jinja"),
)
_NAME_ONE = "Name one with --tokenizer: a model on the Hub, a folder or a tokenizer.json."


def choose(
    kept: KeptStep, of_data: Tokenizer | None, given: str | None, chat: bool
) -> tuple[Tokenizer, set[int]]:
    """Choose the tokenizer and the stop tokens. The tokenizer has a template only for a `chat`.

    The first choice is `given`, then the data's tokenizer, then that of the model that the run
    began with. The stop tokens are the same that an export to Hugging Face gets.
    """
    if of_data and of_data.chat and given is None:
        stops = {*of_data.stop_tokens}
        if chat:
            return of_data, stops
        return replace(of_data, chat=None, begin=load_begin_of_text(of_data, False)), stops
    base = None if given else _first_model(kept)
    if given:
        tokenizer = _named(given, chat)
    elif of_data and not chat:
        tokenizer = _with_usual_begin(of_data, is_pretrained=base is not None)
    elif base and base.find(hub.TOKENIZER):
        tokenizer = _of_model(base, chat)
    elif chat:
        raise Refused(
            "--chat needs a chat template. This run's data has none, and neither has a model "
            f"that it began with. Leave out --chat, or use a tokenizer that has one. {_NAME_ONE}"
        )
    else:
        raise Refused(
            "This run's data has no tokenizer to turn text into tokens and back: token shards and "
            f"arrays do not name theirs, and a token store must still be there. {_NAME_ONE}"
        )
    if of_data and (given or chat):
        _require_same_ids(tokenizer, of_data)
        tokenizer = replace(tokenizer, begin=of_data.begin or tokenizer.begin)
    inherited = base_settings.of_model(base, tokenizer).stop_tokens if base and not chat else []
    return tokenizer, {*tokenizer.stop_tokens, *inherited}


def _with_usual_begin(tokenizer: Tokenizer, is_pretrained: bool) -> Tokenizer:
    """Add the BOS token that `transformers` would add, if the model was ever trained with it."""
    usual = tokenizer.begin or load_begin_of_text(tokenizer, required=False)
    if is_pretrained or usual == tokenizer.begin:
        return replace(tokenizer, begin=usual)
    log.info("the prompt gets no BOS token, as the training data had none; transformers adds one")
    return tokenizer


def _first_model(kept: KeptStep) -> hub.ModelFiles | None:
    """The Hugging Face model that the run began with, directly or through other runs."""
    starts = origins.starts(kept.path, kept.saved)
    name = next((name for name, earlier in starts if earlier is None), None)
    try:
        if name and (hub.is_pinned(name) or hub.is_model_folder(name)):
            return hub.ModelFiles(name)
        if not name or files.exists(files.resolve(name)):
            return None
        problem = f"This run began with {name}, which is not here."
    except (Refused, ReadFailed) as error:
        problem = str(error)
    log.warning(f"{problem} So its BOS token, stop tokens and chat template are not used.")
    return None


def _of_model(model: hub.ModelFiles, chat: bool) -> Tokenizer:
    """The tokenizer of a Hugging Face model."""
    # It is loaded from a local copy, since the model may be in a bucket or pinned to a commit.
    with tempfile.TemporaryDirectory() as folder:
        for name in _FILES:
            if file := model.find(name):
                files.write(Path(folder, name), files.read(Path(file.path)) or b"")
        try:
            return replace(_named(folder, chat), name=model.name)
        except Refused as error:
            raise Refused(str(error).replace(folder, model.name)) from error


def _named(name: str, chat: bool) -> Tokenizer:
    tokenizer = load_tokenizer(name)
    if not chat:
        return replace(tokenizer, begin=load_begin_of_text(tokenizer, required=False))
    try:
        return with_chat_format(tokenizer, None, None, None)
    except NoTemplate:
        raise Refused(
            f"{name} has no chat template, as is usual for a base model. Leave out --chat, or "
            "name its instruct model with --tokenizer."
        ) from None


def _require_same_ids(tokenizer: Tokenizer, of_data: Tokenizer) -> None:
    """Refuse another vocabulary. One of the two tokenizers may have added tokens."""
    one, other = (vocabulary(x.name, x.json) if x.json else None for x in (tokenizer, of_data))
    if one and other and (one.items() <= other.items() or other.items() <= one.items()):
        return
    if one != other:
        raise Refused(
            f"The run's data was tokenized with {of_data.name}, and the ids of {tokenizer.name} "
            "mean other text. Use a tokenizer with the run's vocabulary."
        )
