"""The weights of a `gpt` run as a folder that Hugging Face's `transformers` loads."""

import json
from typing import Any

from jaxresume.checkpoint.export import writers
from jaxresume.checkpoint.reading import locate
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.selection import Selection
from jaxresume.config.schema import DataConfig
from jaxresume.data import fingerprint
from jaxresume.data.files import open_source
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage import files
from jaxresume.storage.files import Path
from jaxresume.tasks import gpt2

FILES = (gpt2.CONFIG, gpt2.WEIGHTS, gpt2.TOKENIZER, "tokenizer_config.json")


def weights_of(contents: Contents) -> str:
    """The subtree that the run's evaluations used."""
    return "ema" if any(name.startswith("ema/") for name in contents.layout.arrays) else "params"


def write(folder: Path, chosen: Selection) -> None:
    saved, arrays = chosen.contents.manifest, chosen.layout.arrays
    settings = saved.run["conditions"]["settings"] if saved else {}
    if settings.get("task.name") != "gpt" or "tokens/embedding" not in arrays:
        raise Refused("Only the params or the ema of the task gpt make a transformers model.")
    (vocab_size, _), (context, _) = (
        arrays[f"{n}/embedding"].shape for n in ("tokens", "positions")
    )
    shape = {key: settings[f"task.{key}"] for key in gpt2.SHAPE}
    shape |= {"vocab_size": vocab_size, "context": context}
    tokenizer = _tokenizer(chosen.contents)
    config = {
        "architectures": ["GPT2LMHeadModel"],
        **gpt2.FIXED,
        **{gpt2.SHAPE[key]: value for key, value in shape.items()},
        **dict.fromkeys(["embd_pdrop", "resid_pdrop"], settings["task.dropout"]),
        "attn_pdrop": 0.0,
        **dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer and tokenizer.end_of_text),
    }
    documents: dict[str, Any] = {gpt2.CONFIG: config}
    if tokenizer and tokenizer.json:
        end = tokenizer.decode([tokenizer.end_of_text])
        documents[gpt2.TOKENIZER] = json.loads(tokenizer.json)
        documents["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "bos_token": end,
            "eos_token": end,
        }
    files.make_folder(folder)
    for name, document in documents.items():
        files.write(folder / name, json.dumps(document, indent=1).encode())
    moves = {entry.keys: (gpt2.their_name(name),) for name, entry in arrays.items()}
    pieces = ((gpt2.their_name(name), piece) for name, piece in chosen.pieces())
    writers.safetensors(folder / gpt2.WEIGHTS, chosen.layout.moved(moves), pieces, {"format": "pt"})


def _tokenizer(contents: Contents) -> Tokenizer | None:
    """That of the run's token store, if that still is where it was."""
    run, saved = locate.run_of(contents.path), contents.manifest
    attempt = RunDirectory(run).attempt(saved.run["attempt"]) if run and saved else None
    try:
        if attempt is None or not attempt.config:
            raise Refused("The config that this checkpoint was trained with is not at hand.")
        data = DataConfig(**attempt.config["data"])
        store, read = (
            open_source(data.paths[0], data.sequence_length, data.packing, data.first_format),
            attempt.conditions.data,
        )
        read = read["sources"][next(iter(data.mixture))] if data.mixture else read
        if how := fingerprint.difference(read, fingerprint.fingerprint(store)):
            raise Refused(f"{data.paths[0]} is not the data that this run read: {how}.")
    except (Refused, ReadFailed) as error:
        log.warning(f"{error} So the folder gets no tokenizer.")
        return None
    found: Tokenizer | None = store.tokenizer
    return found
