"""A checkpoint's weights, with what an exporter needs to know of their run."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from jaxresume.checkpoint.export import writers
from jaxresume.checkpoint.reading import entries
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.entries import Array, Entry, Layout, Pieces
from jaxresume.checkpoint.reading.selection import Only, Selection, cast_to, names_in, select
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage.files import Path
from jaxresume.tasks import origins, recorded
from jaxresume.tasks.stored_as import Naming, StoredAs, stored_as
from jaxresume.training import lora

_METADATA = {"format": "pt"}


def model_weights(found: Contents, only: Only) -> Selection:
    """The weights that the run evaluates, unless `only` picks others."""
    stored, wanted = found.layout.arrays, names_in(only)
    has_ema = any(name.startswith("ema/") for name in stored)
    if not has_ema or wanted not in ([], ["ema"]):
        return select(found, only or "params").for_inference()
    # The average leaves out the weights that are frozen.
    chosen = select(found, "params")
    averaged = {name: f"ema/{name}" for name in chosen.sources if f"ema/{name}" in stored}
    return replace(chosen, sources=chosen.sources | averaged)


class Trained:
    """The weights that `restore --transformers` has chosen, as a family's `export` gets them.

    Attributes:
        arguments: The keys under `task` that the run was trained with, defaults included.
        shapes: The shape of each weight, by a name such as `blocks/0/qkv/kernel`. LoRA's adapters
            are not among them: each is added to its weight as that is read.
        dtypes: The type of each weight, after `--dtype`.
        lora: The run's `rank`, `alpha` and `adapters`, or None. `adapters` maps a weight's name to
            those of its two matrices, which can be read and written like weights.
        sequence_length: The run's `data.sequence_length`.
    """

    def __init__(self, chosen: Selection, dtype: np.dtype | None = None) -> None:
        self._chosen, saved = chosen, chosen.contents.manifest
        settings = saved.run.conditions.settings if saved else {}
        self._entries = {
            name: replace(entry, dtype=dtype) if dtype is not None and entry.is_float else entry
            for name, entry in chosen.layout.arrays.items()
        }
        self._read: dict[str, Entry] = {}
        self.arguments = recorded.task_keys(settings)
        self.sequence_length: int | None = settings.get("data.sequence_length")
        self.lora = recorded.lora_of(settings, self._entries)
        adapters = {x for pair in self.lora.adapters.values() for x in pair} if self.lora else ()
        self.shapes = {name: x.shape for name, x in self._entries.items() if name not in adapters}
        self.dtypes = {name: self._entries[name].dtype for name in self.shapes}

    @property
    def base_model(self) -> str | None:
        """The `init_from` that a LoRA run's frozen weights came from, if that is known."""
        found = self._chosen.contents
        return recorded.base_model(found.path, found.manifest) if found.manifest else None

    @property
    def first_model(self) -> str | None:
        """The `init_from` of this run or, if that is a run, of the first run in that chain."""
        found = self._chosen.contents
        starts = list(origins.starts(found.path, found.manifest)) if found.manifest else []
        return next((name for name, earlier in starts if earlier is None), None)

    @property
    def layout_read(self) -> Layout:
        """The weights that have been read or written so far."""
        return Layout(dict(self._read))

    def read(self, name: str) -> Array:
        """Read one whole weight, with its adapter merged in."""
        return entries.joined(self._entries[name], self._pieces_of(name))

    def write_safetensors(
        self,
        file: Path,
        rename: Naming,
        *,
        only: Collection[str] | None = None,
        largest_file: int | None = None,
    ) -> None:
        """Write the weights, holding at most one tensor of them at a time.

        Args:
            file: A new file.
            rename: From a weight's name to its tensor's name, or to a `StoredAs`.
            only: The weights to write. By default, those of `shapes`.
            largest_file: A model of more bytes is divided among several files, with an index.
        """
        forms = {name: stored_as(rename, name) for name in (self.shapes if only is None else only)}
        tensors: dict[str, Entry] = {}
        for name, form in forms.items():
            entry = self._entries[name]
            for tensor, shape in form.tensors(entry.shape).items():
                if tensor in tensors:
                    raise Refused(f"{name} and another weight would both be written as {tensor}.")
                tensors[tensor] = Entry((tensor,), shape, entry.dtype)
        pieces = (pair for name, form in forms.items() for pair in self._tensor_pieces(name, form))
        layout = Layout(tensors)
        writers.split_safetensors(file, layout, pieces, _METADATA, largest_file or layout.nbytes)

    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the run's token store, or None if the store is not in its place.

        In a mixture, a chat store is preferred, because it has the chat template. Otherwise the
        first source that has a tokenizer is used.
        """
        path, saved = self._chosen.contents.path, self._chosen.contents.manifest
        attempt = next(iter(origins.attempts(path, saved)), None) if saved else None
        if attempt is None or not attempt.config:
            log.warning(
                "The config that this checkpoint was trained with could not be read, so the "
                "export gets no tokenizer."
            )
            return None
        found, problems = origins.tokenizers(path, attempt)
        if chat := next((one for one in found if one.chat), None):
            return chat
        tokenizer = next(iter(found), None)
        for problem in problems:
            lost = "no chat template from that data" if tokenizer else "no tokenizer"
            log.warning(
                f"{problem} So the export gets {lost}. Put that data back, or export from the "
                "directory in which the run was started."
            )
        return tokenizer

    def _pieces_of(self, name: str) -> Iterator[Array]:
        """The pieces of a weight in row-major order. Its adapter is merged before the cast."""
        self._read[name] = self._entries[name]
        pieces, dtype = self._chosen.pieces_of(name), self._entries[name].dtype
        if self.lora and name in self.lora.adapters:
            pieces = self._merged(pieces, self.lora.adapters[name], self.lora.scale)
        return (x if x.dtype == dtype else cast_to(name, x, dtype) for x in pieces)

    def _merged(
        self, pieces: Iterator[Array], adapter: tuple[str, str], scale: float
    ) -> Iterator[Array]:
        """Merge an adapter into the pieces of its weight, one layer's matrix at a time."""
        stored = self._chosen.layout.arrays
        a, b = (
            entries.joined(stored[x], self._chosen.pieces_of(x)).reshape(-1, *stored[x].shape[-2:])
            for x in adapter
        )
        for layer, matrix in enumerate(_regrouped(pieces, a.shape[1] * b.shape[2])):
            wide = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
            yield np.asarray(lora.merged_weight(wide, a[layer], b[layer], scale))

    def _tensor_pieces(self, name: str, form: StoredAs) -> Pieces:
        pieces, entry = self._pieces_of(name), self._entries[name]
        if not (form.stacked or form.transposed):
            yield from ((form.name, piece) for piece in pieces)
            return
        tensors = form.tensors(entry.shape)
        wholes = _regrouped(pieces, entry.size // len(tensors))
        # `strict` also reads the weight to its end, where its digest is checked.
        for (tensor, shape), flat in zip(tensors.items(), wholes, strict=True):
            whole = flat.reshape(shape[::-1]).T if form.transposed else flat.reshape(shape)
            yield from ((tensor, whole[region]) for region in entries.regions(shape))


def _regrouped(pieces: Iterable[Array], size: int) -> Iterator[Array]:
    """The same values in the same order, as flat arrays of `size` each."""
    group, filled = None, 0
    for piece in pieces:
        rest = piece.reshape(-1)
        while rest.size:
            group = np.empty(size, rest.dtype) if group is None else group
            count = min(rest.size, size - filled)
            group[filled : filled + count], rest = rest[:count], rest[count:]
            filled += count
            if filled == size:
                yield group
                group, filled = None, 0
