"""The folder of an exported language model, as `from_pretrained` loads it."""

import json

from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tasks.huggingface import base_settings, hub
from jaxresume.tasks.stored_as import Naming
from jaxresume.tasks.trained import Trained

_LARGEST_FILE = 5 * 10**9


def require_whole_model(trained: Trained, embedding: str) -> None:
    """Refuse an `--only` that has chosen something other than the model's weights."""
    if embedding not in trained.shapes:
        raise Refused(
            f"The leaves that --only chose are not a whole model: they have no {embedding}. Leave "
            "out --only, or give --only params or --only ema."
        )


def write(folder: Path, trained: Trained, config: Document, naming: Naming) -> None:
    """Write the config, the weights, the tokenizer, and the tokens at which `generate` stops."""
    context = config.get("max_position_embeddings") or config["n_positions"]
    tokenizer = trained.tokenizer()
    base = base_settings.read(trained.first_model, tokenizer)
    settings = tokenizer_config(tokenizer, base.tokenizer)
    write_tokenizer(folder, tokenizer, settings | {"model_max_length": context})
    # Without a tokenizer these are written as null, or transformers would use its own defaults.
    ids = {key: base.generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    generation = base.generation
    if tokenizer:
        named = _named_ids(tokenizer, settings)
        end = tokenizer.end_of_text
        begin = named.get("bos_token", ids["bos_token_id"]) if tokenizer.json else end
        ids = {"bos_token_id": begin, "eos_token_id": end}
        inherited = [] if tokenizer.chat else base.stop_tokens
        stops = list(dict.fromkeys([*tokenizer.stop_tokens, *inherited]))
        generation = generation | {
            "bos_token_id": begin,
            "eos_token_id": stops if len(stops) > 1 else stops[0],
            "pad_token_id": named.get("pad_token", generation.get("pad_token_id", stops[0])),
        }
    write_json(folder / hub.CONFIG, config | ids)
    if generation:
        write_json(folder / hub.GENERATION_CONFIG, generation)
    trained.write_safetensors(folder / hub.WEIGHTS, naming, largest_file=_LARGEST_FILE)


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None, settings: Document) -> None:
    """Write the tokenizer's files, if it has any, with `settings` added to its config."""
    for name, content in (tokenizer.files() if tokenizer else {}).items():
        if name == hub.TOKENIZER_CONFIG:
            write_json(folder / name, json.loads(content) | settings)
        else:
            files.write(folder / name, content)


def tokenizer_config(tokenizer: Tokenizer | None, base: Document | None) -> Document:
    """The tokenizer's config, with the special tokens and the chat template of the `base` model.

    If the run's documents began with a BOS token, that token is kept.
    """
    if tokenizer is None or tokenizer.json is None:
        return {}
    own: Document = json.loads(tokenizer.files()[hub.TOKENIZER_CONFIG])
    if not base:
        return own
    begin = own["bos_token"] if tokenizer.begin else base.get("bos_token")
    return own | base | {"bos_token": begin}


def write_json(path: Path, document: Document) -> None:
    files.write(path, json.dumps(document, indent=1).encode())


def _named_ids(tokenizer: Tokenizer, config: Document) -> dict[str, int]:
    """The id of each token that the tokenizer's config names, such as `pad_token`."""
    if tokenizer.json is None:
        return {}
    ids = vocabulary(tokenizer.name, tokenizer.json)
    return {key: ids[x] for key, x in config.items() if isinstance(x, str) and x in ids}
