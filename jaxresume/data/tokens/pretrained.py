"""From what a user names as a tokenizer to the tokenizer, with its special tokens."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxresume import extras
from jaxresume.data.tokens.tokenizer import BYTES, Tokenizer, from_json, vocabulary
from jaxresume.errors import ReadFailed, Refused
from jaxresume.storage.documents import Document
from jaxresume.storage.files import reading

_END_SETTINGS = (
    ("tokenizer_config.json", "eos_token"),
    ("config.json", "eos_token_id"),
    ("special_tokens_map.json", "eos_token"),
)
_BEGIN_SETTINGS = (
    ("tokenizer_config.json", "bos_token"),
    ("config.json", "bos_token_id"),
    ("special_tokens_map.json", "bos_token"),
)
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

# The text of a file that comes with the tokenizer, or None if there is no such file.
Fetch = Callable[[str], str | None]


def load_tokenizer(name: str, end_of_text: str | None = None) -> Tokenizer:
    """`name` is "bytes", a `tokenizer.json`, a folder that holds one, or a model on the Hub."""
    if name == BYTES.name:
        if end_of_text is not None:
            raise Refused("The bytes tokenizer ends a document with 0xFF. Leave out --end-of-text.")
        return BYTES
    fetch, main = _locate(name)
    if (text := fetch(main)) is None:
        raise Refused(
            f"Found no tokenizer.json in {name}. Check the name, or write one with transformers: "
            "AutoTokenizer.from_pretrained(...).save_pretrained(folder)."
        )
    tokens = vocabulary(name, text)
    candidates = itertools.chain(_named_in(_END_SETTINGS, name, fetch, tokens), _USUAL_ENDS)
    for token in candidates if end_of_text is None else [end_of_text]:
        if token in tokens:
            return from_json(name, text, tokens[token], tokens)
    lacks = "known end-of-text token" if end_of_text is None else f"token {end_of_text!r}"
    raise Refused(f"The tokenizer {name} has no {lacks}. Name one of its own with --end-of-text.")


def load_begin_of_text(tokenizer: Tokenizer, required: bool) -> tuple[int, ...]:
    """The tokens that the tokenizer's template puts before a text.

    If it puts none there and they are `required`, the token that its settings name as BOS.
    """
    if tokenizer.json is None:
        if required:
            raise Refused("The bytes tokenizer has no BOS token. Leave out --add-bos.")
        return ()
    begin = _added_before(json.loads(tokenizer.json).get("post_processor") or {})
    if begin or not required:
        return tuple(begin)
    name = tokenizer.name
    tokens = vocabulary(name, tokenizer.json)
    for token in _named_in(_BEGIN_SETTINGS, name, _locate(name)[0], tokens):
        if token in tokens:
            return (tokens[token],)
    raise Refused(
        f"The tokenizer {name} has no BOS token. Leave out --add-bos, or name one as bos_token "
        "in a tokenizer_config.json beside it."
    )


def optional_file(name: str, file: str) -> str | None:
    """The text of a file that may come with the tokenizer or model `name`."""
    fetch, _ = _locate(name)
    try:
        return fetch(file)
    except ReadFailed:
        if Path(name).expanduser().exists():
            raise
        # Offline, the Hub's cache is all there is. transformers also treats it as complete.
        if extras.require("huggingface_hub.constants", "text", f"Reading {name}").HF_HUB_OFFLINE:
            return None
        raise


def _added_before(processor: Document) -> list[int]:
    """The ids that a `post_processor` of a tokenizer.json puts before a single text."""
    if "processors" in processor:  # Each wraps the result of the one before it.
        return [number for each in processor["processors"][::-1] for number in _added_before(each)]
    if "cls" in processor:  # BERT's and RoBERTa's
        return [processor["cls"][1]]
    pieces = itertools.takewhile(lambda piece: "SpecialToken" in piece, processor.get("single", ()))
    names = [piece["SpecialToken"]["id"] for piece in pieces]
    return [number for name in names for number in processor["special_tokens"][name]["ids"]]


def _locate(name: str) -> tuple[Fetch, str]:
    """How to get the tokenizer's files, and the name of its main file."""
    path = Path(name).expanduser()
    if path.is_file():
        return functools.partial(_from_folder, path.parent), path.name
    if path.is_dir():
        return functools.partial(_from_folder, path), "tokenizer.json"
    if name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise Refused(f"No such tokenizer file or folder: {name}.")
    return functools.partial(_from_hub, name), "tokenizer.json"


def _named_in(
    settings: Sequence[tuple[str, str]], name: str, fetch: Fetch, tokens: dict[str, int]
) -> Iterator[str]:
    """The tokens that these keys of these files name. A file is fetched only when it is needed."""
    for file, key in settings:
        try:
            value = json.loads(fetch(file) or "{}").get(key)
        except (json.JSONDecodeError, AttributeError) as error:
            way_out = "Fix it, or give --end-of-text." if settings == _END_SETTINGS else "Fix it."
            raise Refused(f"The {file} of {name} is not a JSON object. {way_out}") from error
        if isinstance(value, int):
            yield from (token for token, number in tokens.items() if number == value)
        elif value:
            yield str(value.get("content") if isinstance(value, dict) else value)


def _from_folder(folder: Path, file: str) -> str | None:
    path = folder / file
    with reading(path):
        content = path.read_bytes() if path.is_file() else None
    try:
        return None if content is None else content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Refused(f"{path} is not text. Name a Hugging Face tokenizer.json.") from None


def _from_hub(name: str, file: str) -> str | None:
    hub = extras.require("huggingface_hub", "text", f"Downloading the tokenizer {name}")
    errors = extras.require("huggingface_hub.errors", "text", "Downloading a tokenizer")
    try:
        path = Path(hub.hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError as error:
        # A mirror of the Hub reports a missing file with a bare 404.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        raise ReadFailed(
            f"Could not download {file} of {name} from the Hugging Face Hub: "
            f"{error.__cause__ or error}\nCheck the name and the connection, or name a local copy."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Refused(
            f"The tokenizer {name} is not a file, a folder, or a model that you can read on the "
            "Hugging Face Hub. Check the name; for a private or gated model, run `hf auth login`."
        ) from error
    except OSError as error:
        raise ReadFailed(f"Could not download {file} of {name}: {error}") from error
    return _from_folder(path.parent, path.name)
