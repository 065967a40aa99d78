"""From what a user names as a tokenizer to the tokenizer, with its end-of-text token."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxresume import extras
from jaxresume.data.tokens.tokenizer import BYTES, Tokenizer, from_json, vocabulary
from jaxresume.errors import ReadFailed, Refused
from jaxresume.storage.files import reading

_END_SETTINGS = (
    ("tokenizer_config.json", "eos_token"),
    ("config.json", "eos_token_id"),
    ("special_tokens_map.json", "eos_token"),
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
    path = Path(name).expanduser()
    fetch: Fetch
    if path.is_file():
        fetch, main = functools.partial(_from_folder, path.parent), path.name
    elif path.is_dir():
        fetch, main = functools.partial(_from_folder, path), "tokenizer.json"
    elif name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise Refused(f"No such tokenizer file or folder: {name}.")
    else:
        fetch, main = functools.partial(_from_hub, name), "tokenizer.json"
    if (text := fetch(main)) is None:
        raise Refused(
            f"Found no tokenizer.json in {name}. Check the name, or write one with transformers: "
            "AutoTokenizer.from_pretrained(...).save_pretrained(folder)."
        )
    tokens = vocabulary(name, text)
    for token in _ends(name, fetch, tokens) if end_of_text is None else [end_of_text]:
        if token in tokens:
            return from_json(name, text, tokens[token])
    lacks = "known end-of-text token" if end_of_text is None else f"token {end_of_text!r}"
    raise Refused(f"The tokenizer {name} has no {lacks}. Name one of its own with --end-of-text.")


def _ends(name: str, fetch: Fetch, tokens: dict[str, int]) -> Iterator[str]:
    """Candidates for the end-of-text token, the best first."""

    def setting(file: str, key: str) -> object:
        try:
            return json.loads(fetch(file) or "{}").get(key)
        except (json.JSONDecodeError, AttributeError) as error:
            raise Refused(
                f"The {file} of {name} is not a JSON object. Mend it, or give --end-of-text."
            ) from error

    for file, key in _END_SETTINGS:
        value = setting(file, key)
        if isinstance(value, int):
            yield from (token for token, number in tokens.items() if number == value)
        elif value:
            yield str(value.get("content") if isinstance(value, dict) else value)
    yield from _USUAL_ENDS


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
        # A mirror of the Hub says no more than 404 of a file that it lacks.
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
            f"The tokenizer {name} is no file or folder, and no model that you can read on the "
            "Hugging Face Hub. Check the name; for a private or gated model, run `hf auth login`."
        ) from error
    except OSError as error:
        raise ReadFailed(f"Could not download {file} of {name}: {error}") from error
    return _from_folder(path.parent, path.name)
