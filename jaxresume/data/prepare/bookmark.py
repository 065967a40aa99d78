"""How far the work has come. A rerun continues from the last bookmark that was saved."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume.data.prepare.bad_records import NONE_SKIPPED, Skipped
from jaxresume.data.prepare.encoder import Encoded, EncodedBatch
from jaxresume.storage.documents import Document

BOOKMARK = "bookmark.json"


@dataclass(frozen=True)
class Size:
    documents: int = 0
    tokens: int = 0

    def __add__(self, other: "Size") -> "Size":
        return Size(self.documents + other.documents, self.tokens + other.tokens)

    @classmethod
    def of(cls, encoded: Encoded | None) -> "Size":
        return cls(len(encoded.lengths), len(encoded.tokens)) if encoded else cls()


@dataclass(frozen=True)
class Bookmark:
    """A position in the inputs, with the size that each split of the store has there."""

    sizes: Sequence[Size]
    sizes_before_input: Sequence[Size]
    input: int = 0
    read: int = 0  # entries of that input, the empty and the bad ones too
    refused: bool = False  # That input was bad, so it and the later ones may change.
    skipped: Skipped = NONE_SKIPPED
    skipped_before_input: Skipped = NONE_SKIPPED

    @classmethod
    def at_start(cls, splits: int) -> "Bookmark":
        return cls([Size()] * splits, [Size()] * splits)

    @property
    def total(self) -> Size:
        return sum(self.sizes, Size())

    def after(self, batch: EncodedBatch) -> "Bookmark":
        return dataclasses.replace(
            self,
            sizes=[size + Size.of(x) for size, x in zip(self.sizes, batch.splits, strict=True)],
            read=self.read + batch.entries,
            refused=False,
            skipped=self.skipped + batch.skipped,
        )

    def after_input(self) -> "Bookmark":
        sizes, skipped = self.sizes, self.skipped
        return Bookmark(sizes, sizes, self.input + 1, 0, False, skipped, skipped)

    def before_refused_input(self) -> "Bookmark":
        sizes, skipped = self.sizes_before_input, self.skipped_before_input
        return Bookmark(sizes, sizes, self.input, 0, True, skipped, skipped)

    def lacking(self, eval_fraction: float) -> str | None:
        """Why a whole store that ends here cannot be used, if it cannot."""
        if all(size.documents for size in self.sizes):
            return None
        problem = "There is no text in the input: every file, line or record is empty or left out."
        if count := self.total.documents:
            problem = (
                f"--eval-fraction {eval_fraction} leaves no document for "
                f"{'evaluation' if self.sizes[0].documents else 'training'}, out of {count:,}. "
                "Give another fraction, or more documents."
            )
        return f"{problem}\nIt {self.skipped}" if self.skipped.count else problem

    def to_document(self) -> Document:
        document = dataclasses.asdict(self)
        if not self.skipped.count:
            del document["skipped"], document["skipped_before_input"]
        return document

    @classmethod
    def from_document(cls, document: Document) -> "Bookmark":
        found = dict(document)
        for key in ("sizes", "sizes_before_input"):
            found[key] = [Size(**size) for size in found[key]]
        for key in ("skipped", "skipped_before_input"):
            found[key] = Skipped(**found.get(key, {}))
        return cls(**found)
