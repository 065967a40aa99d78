"""The folder of an exported language model, as `from_pretrained` loads it."""

import json

from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tasks.huggingface import hub
from jaxresume.tasks.stored_as import Naming
from jaxresume.tasks.trained import Trained

_LARGEST_FILE = 5 * 10**9


def write(folder: Path, trained: Trained, config: Document, naming: Naming) -> None:
    """The config, the weights, the tokenizer, and the tokens at which `generate` stops."""
    context = config.get("max_position_embeddings") or config["n_positions"]
    tokenizer = trained.tokenizer()
    write_tokenizer(folder, tokenizer, {"model_max_length": context})
    # Without a tokenizer these are written as null, or transformers would use its own defaults.
    ids = {"bos_token_id": None, "eos_token_id": None, **_special_ids(tokenizer)}
    write_json(folder / hub.CONFIG, config | ids)
    if tokenizer:
        stops = list(tokenizer.stop_tokens)
        stopping = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
        padding = {"pad_token_id": _named_ids(tokenizer).get("pad_token", stops[0])}
        write_json(folder / hub.GENERATION_CONFIG, ids | stopping | padding)
    trained.write_safetensors(folder / hub.WEIGHTS, naming, largest_file=_LARGEST_FILE)


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None, settings: Document) -> None:
    """Its files, if it has any, with `settings` added to its config."""
    for name, content in (tokenizer.files() if tokenizer else {}).items():
        if name == hub.TOKENIZER_CONFIG:
            write_json(folder / name, json.loads(content) | settings)
        else:
            files.write(folder / name, content)


def write_json(path: Path, document: Document) -> None:
    files.write(path, json.dumps(document, indent=1).encode())


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    if tokenizer is None:
        return {}
    end = tokenizer.end_of_text
    begin = _named_ids(tokenizer).get("bos_token") if tokenizer.json else end
    return {"bos_token_id": begin, "eos_token_id": end}


def _named_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """The id of each token that the tokenizer's config names, such as `pad_token`."""
    if tokenizer.json is None:
        return {}
    ids = vocabulary(tokenizer.name, tokenizer.json)
    config = json.loads(tokenizer.files()[hub.TOKENIZER_CONFIG])
    return {key: ids[x] for key, x in config.items() if isinstance(x, str) and x in ids}
