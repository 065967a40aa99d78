"""A checkpoint's weights, with what an exporter needs to know of their run."""

from collections.abc import Callable

import numpy as np

from jaxresume.checkpoint.export import writers
from jaxresume.checkpoint.reading import locate
from jaxresume.checkpoint.reading.entries import Array
from jaxresume.checkpoint.reading.selection import Selection
from jaxresume.config.schema import DataConfig
from jaxresume.data import fingerprint
from jaxresume.data.files import open_source
from jaxresume.data.sources import Columns
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.storage.files import Path


class Trained:
    """The weights that `restore --transformers` has chosen, as a family's `export` gets them.

    Attributes:
        arguments: The keys under `task` that the run was trained with, defaults included.
        shapes: The shape of each weight, by a name such as `blocks/0/qkv/kernel`.
    """

    def __init__(self, chosen: Selection) -> None:
        self._chosen, saved = chosen, chosen.contents.manifest
        settings = saved.run.conditions.settings if saved else {}
        self.arguments = {key[5:]: x for key, x in settings.items() if key.startswith("task.")}
        self.shapes = {name: entry.shape for name, entry in chosen.layout.arrays.items()}

    def read(self, name: str) -> Array:
        """One weight, whole."""
        flat = [piece.reshape(-1) for piece in self._chosen.pieces_of(name)]
        return np.concatenate(flat).reshape(self.shapes[name])

    def write_safetensors(self, file: Path, rename: Callable[[str], str]) -> None:
        """Write every weight under its new name, a piece at a time."""
        layout = self._chosen.layout
        moves = {entry.keys: (rename(name),) for name, entry in layout.arrays.items()}
        pieces = ((rename(name), piece) for name, piece in self._chosen.pieces())
        writers.safetensors(file, layout.moved(moves), pieces, {"format": "pt"})

    def tokenizer(self) -> Tokenizer | None:
        """That of the run's token store, if that still is where it was."""
        run, saved = locate.run_of(self._chosen.contents.path), self._chosen.contents.manifest
        attempt = RunDirectory(run).attempt(saved.run.attempt) if run and saved else None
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
        return store.tokenizer if isinstance(store, Columns) else None
