"""The files of a Hugging Face model, in a folder or on the Hub."""

import os
import re
from pathlib import Path

from jaxresume import extras
from jaxresume.data.tokens.tokenizer import Tokenizer, vocabulary
from jaxresume.errors import ReadFailed, Refused

FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
CONFIG, WEIGHTS, TOKENIZER, TOKENIZER_CONFIG = FILES


def is_model(name: str) -> bool:
    """Whether `name` is a model's folder, or a name on the Hub that is no mistyped path."""
    name = os.path.expanduser(name)
    if ":" in name:
        return False
    if os.path.exists(name):
        return os.path.isfile(os.path.join(name, CONFIG))
    on_the_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return bool(on_the_hub) and not os.path.isdir(os.path.dirname(name))


def require_tokenizer(name: str, tokenizer: Tokenizer, vocab_size: int) -> None:
    if own := find(name, TOKENIZER):
        theirs = vocabulary(name, own.read_text("utf-8"))
        fits = tokenizer.json is not None and vocabulary(name, tokenizer.json) == theirs
    else:
        fits = vocab_size // 2 < tokenizer.vocab_size <= vocab_size  # It may be padded.
    if not fits:
        raise Refused(
            f"The data was tokenized with {tokenizer.name}, which is not the tokenizer of {name}. "
            f"Run jaxresume prepare with --tokenizer {name}."
        )


def require(name: str, file: str) -> Path:
    if (found := find(name, file)) is None:
        raise Refused(f"{name} has no {file}. Save the model again with save_pretrained().")
    return found


def find(name: str, file: str) -> Path | None:
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    hub = extras.require("huggingface_hub", "text", f"init_from {name}, which is no folder,")
    try:
        return Path(hub.hf_hub_download(name, file))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        raise Refused(f"init_from {name} is neither a path here nor a model on the Hub.") from None
    except (OSError, hub.errors.HfHubHTTPError) as error:
        raise ReadFailed(
            f"init_from {name} is no path here, and could not be fetched from the Hub: {error}"
        ) from error
