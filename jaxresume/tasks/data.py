"""`TaskData`, through which a task looks at its data before it builds a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.formats import TO_READ_IMAGES
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Columns, Source, TextWindows, require_within
from jaxresume.data.tokens.tokenizer import Tokenizer
from jaxresume.errors import Refused


@dataclass(frozen=True)
class TaskData:
    """The config's data, opened. A task's function gets it by an argument `data: jr.TaskData`.

    Attributes:
        task: The task's name, for messages.
        train: `data.train`, as a source of records or a mixture of sources.
        eval: `data.eval`, if there is any.
        eval_sets: `eval.sets`, by name.

    The methods look at every source. They raise `Refused` if the sources disagree, lack the
    column, or hold records that must be decoded first.

    Example:
        >>> def make_task(data: jr.TaskData, width: int = 128) -> jr.Task:
        ...     (inputs,) = data.row_shape("x")
    """

    task: str
    train: Source
    eval: Source | None
    eval_sets: Mapping[str, Source] = field(default_factory=dict)

    def row_shape(self, key: str) -> tuple[int, ...]:
        """The shape of one record's value in this column."""
        for source in self._sources():
            if isinstance(source, ImageFolder) and key == "x":
                source.require_one_size()
        shapes = {self._first(source, key).shape: source.name for source in self._sources()}
        if len(shapes) > 1:
            found = " but ".join(f"{shape} in {name}" for shape, name in shapes.items())
            raise Refused(f"A record's {key} has the shape {found}. They must be the same.")
        return tuple(next(iter(shapes)))

    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that made the tokens, or None if no source names one.

        If a source is a chat store, the result is that store's tokenizer, with its chat template.
        The `eval_sets` are checked against the result but never supply it, so adding a set cannot
        change the model.
        """
        stored = [source for source in self._sources() if isinstance(source, Columns)]
        known = [(source.name, source.tokenizer) for source in stored if source.tokenizer]
        for name, tokenizer in known:
            if tokenizer.fingerprint != known[0][1].fingerprint:
                raise Refused(
                    f"{known[0][0]} was tokenized with {known[0][1].name}, but {name} with "
                    f"{tokenizer.name}. Prepare all of them with one tokenizer."
                )
        chats = [(name, tokenizer.chat) for name, tokenizer in known if tokenizer.chat]
        for name, chat in chats:
            if chat.templates != chats[0][1].templates:
                raise Refused(
                    f"{chats[0][0]} and {name} were made with different chat templates. Prepare "
                    "all conversations with one template."
                )
        deciding = (*members_of(self.train), self.eval)
        tokenizers = [x.tokenizer for x in deciding if isinstance(x, Columns) and x.tokenizer]
        return next((one for one in tokenizers if one.chat), tokenizers[0] if tokenizers else None)

    def types(self, key: str) -> dict[str, str]:
        """For each dtype that the column has, the name of one source with that dtype."""
        return {self._first(source, key).dtype.name: source.name for source in self._sources()}

    def sources_with(self, key: str) -> list[Columns | ImageFolder]:
        """Return all the sources, after refusing any source that lacks this column."""
        for source in self._sources():
            self._first(source, key)
        return self._sources()

    def require(self, key: str, allowed: range, why: str) -> None:
        """Refuse the data if the column has a value outside `allowed`, and give `why` as reason."""
        # JAX would silently clip an index that is out of range.
        for source in self._sources():
            if (dtype := self._first(source, key).dtype).kind not in "iub":
                raise Refused(f"{key} in {source.name} must hold integers, not {dtype}.")
        for source in self._sources():
            if isinstance(source, Columns):
                source.require(key, allowed, why)
            else:
                values = source.labels if key == "y" else np.array([0, 255])
                require_within(values, allowed, f"{key} in {source.name}", why)

    def _sources(self) -> list[Columns | ImageFolder]:
        given = (*members_of(self.train), self.eval, *self.eval_sets.values())
        sources = [source for source in given if source is not None]
        of_arrays = [source for source in sources if isinstance(source, Columns | ImageFolder)]
        if len(of_arrays) < len(sources):
            raise Refused(
                f"The task {self.task} needs arrays of numbers, and these records have to be "
                "decoded first. Write a task of your own, and decode them in its transform."
            )
        return of_arrays

    def _first(self, source: Columns | ImageFolder, key: str) -> NDArray[np.generic]:
        if isinstance(source, ImageFolder):
            record = {name: value[None] for name, value in source[0].items()}
        else:
            record = source.read(np.zeros(1, np.int64))  # by the leaves' names, in any structure
        if key not in record:
            raise Refused(
                f"The task {self.task} needs an array named {key}, and {source.name} has only "
                f"{', '.join(record)}. {_how_to_get(key, source)}".rstrip()
            )
        return np.asarray(record[key][0])


def _how_to_get(key: str, source: Columns | ImageFolder) -> str:
    if isinstance(source, TextWindows):
        return f"Its files were read as text. {TO_READ_IMAGES}" if key in ("x", "y") else ""
    if key == "tokens" and source.files and all(x.path.endswith(".npy") for x in source.files):
        return (
            "Its files were read as columns, and not as shards. Name only the files of tokens, or "
            "give rows of tokens their names: {tokens: input_ids.npy, loss_mask: mask.npy}."
        )
    return ""
