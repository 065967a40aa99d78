"""Read a Hugging Face model's weights straight into the shards on the devices."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxresume import dry_run
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import safetensors_file, shards
from jaxresume.checkpoint.reading.entries import Array
from jaxresume.checkpoint.reading.safetensors_file import Tensor
from jaxresume.checkpoint.reading.shards import Region
from jaxresume.data.mixture import members_of
from jaxresume.errors import Refused
from jaxresume.storage.documents import Document
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.huggingface import hub
from jaxresume.tasks.stored_as import Naming, StoredAs, stored_as
from jaxresume.training.patterns import listed

T = TypeVar("T")

_PIECE_ELEMENTS = 2**21
_READS_AT_ONCE = 8


class Pretrained:
    """A model in Hugging Face's format, for a `Family`'s `read_shape` and `load_weights`.

    Args:
        init_from: A folder, on a disk or in a bucket; or `name` or `name@revision` on the Hub.

    Attributes:
        config: What its `config.json` holds.

    Raises:
        Refused: There is no such model, or one of its files is missing or damaged.
        ReadFailed: The Hub or the storage did not answer.

    Example:
        >>> def load_weights(init_from, params, data):
        ...     names = {"kernel": jr.StoredAs("weight", transposed=True), "bias": "bias"}
        ...     return jr.Pretrained(init_from).read_weights(params, names.__getitem__)
    """

    def __init__(self, init_from: str) -> None:
        self._name, self._files = init_from, hub.ModelFiles(init_from)
        self.config: Document = self._files.config

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each stored tensor, by its name."""
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    def read_weights(
        self, params: Tree, naming: Naming, *, ignore: Collection[str] = (), by_rows: bool = False
    ) -> Tree:
        """The stored weights, in the structure, types and shardings of `params`.

        Each host reads the rows that its own devices need, a few megabytes at a time. Each array
        of `params` is deleted just before its replacement is read.

        Args:
            params: The model's initial weights.
            naming: From a weight's name, such as `blocks/0/qkv/kernel`, to its tensor's name or
                to a `StoredAs`.
            ignore: Patterns, such as `*.inv_freq`, of tensors that the model has no use for.
            by_rows: On many hosts, return each weight sharded only by the rows of its stored
                tensors. After `load_weights`, the trainer moves it to the model's sharding.
                Without this, a host that needs some columns of a tensor has to read all of it.

        Raises:
            Refused: A tensor is missing, has another shape, holds NaN, or is left over and not
                in `ignore`.
        """
        weights = leaves.named(params)
        forms = {name: stored_as(naming, name) for name in weights}
        self._require_fit([(forms[name], like) for name, like in weights.items()], ignore)
        dry_run.stop_before_weights()

        def replace(name: str, like: jax.Array) -> jax.Array:
            shape, dtype, sharding = like.shape, np.dtype(like.dtype), like.sharding
            if by_rows and jax.process_count() > 1:
                sharding = cut_between_rows(forms[name], shape, sharding)
            shards.release(like)
            reads = self._reads(forms[name], shape, dtype, shards.regions_of(shape, sharding))
            return shards.assemble(shape, dtype, sharding, _in_order(pool, reads))

        with (
            self._damage_refused(),
            ThreadPoolExecutor(_READS_AT_ONCE, "jaxresume-weights") as pool,
        ):
            return leaves.map_named(replace, params)

    def require_tokenizer(self, data: TaskData, vocab_size: int) -> None:
        """Refuse training data that was not made with the model's tokenizer."""
        # Shards and arrays name no tokenizer. `TaskData.tokenizer` checks that the others agree.
        named = (source.tokenizer for source in members_of(data.train) if source.tokenizer)
        if tokenizer := next(named, None):
            self._files.require_tokenizer(tokenizer, vocab_size)

    def require_tied(self, head: str, embedding: str) -> None:
        """If both tensors are stored, refuse them unless they are equal. Call it on every host."""
        if dry_run.current() or not {head, embedding} <= self._tensors.keys():
            return
        one, other = self._tensors[head], self._tensors[embedding]
        own_share = _cut(one, [(0, one.shape[0])])[jax.process_index() :: jax.process_count()]
        with self._damage_refused():
            equal = one.shape == other.shape and all(
                np.array_equal(one.rows(*rows), other.rows(*rows)) for rows in own_share
            )
        if not equal:
            raise Refused(
                f"The config of {self._name} has tie_word_embeddings, but its {head} differs from "
                f"its {embedding}. Set that key to false in a copy of the model, or remove {head}."
            )

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        with self._damage_refused():
            for file in self._files.weight_files():
                for name, tensor in safetensors_file.read_header(file).items():
                    if (first := found.setdefault(name, tensor)) is not tensor:
                        raise Damaged(f"{name} is in both {first.file.path} and {file.path}")
        return found

    def _require_fit(
        self, weights: list[tuple[StoredAs, jax.Array]], ignore: Collection[str]
    ) -> None:
        model, stored = self._name, self._tensors
        wanted = {
            name: (shape, like.dtype)
            for form, like in weights
            for name, shape in form.tensors(like.shape).items()
        }
        way_out = f"Its {hub.CONFIG} and its weights belong to different models."
        if missing := [name for name in wanted if name not in stored]:
            raise Refused(f"{model} lacks the weights {listed(missing)}. {way_out}")
        for name, (shape, dtype) in wanted.items():
            tensor = stored[name]
            if _is_quantized(tensor.dtype) and tensor.dtype != dtype and _is_float(dtype):
                raise Refused(
                    f"{name} of {model} is {tensor.dtype}, and quantization is not implemented. "
                    "Use a copy of the model in bfloat16, float16 or float32."
                )
            if tensor.shape != shape:
                raise Refused(
                    f"{name} of {model} has the shape {tensor.shape}, not {shape}. {way_out}"
                )
        others = (name for name in stored if name not in wanted)
        if unused := [name for name in others if not any(fnmatchcase(name, x) for x in ignore)]:
            raise Refused(
                f"{model} has weights that this model would not use: {listed(unused)}. Remove "
                "them from a copy of the model, if it computes the same without them."
            )

    def _reads(
        self, form: StoredAs, shape: tuple[int, ...], dtype: np.dtype, regions: Collection[Region]
    ) -> Iterator[Callable[[], tuple[Region, Array]]]:
        """One function for each range of rows that overlaps the `regions` of a weight."""
        row_axis = _row_axis(form, shape)
        for layer, name in enumerate(form.tensors(shape)):
            tensor = self._tensors[name]
            in_layer = [x for x in regions if not form.stacked or x[0][0] <= layer < x[0][1]]
            ranges = {region[row_axis] if tensor.shape else (0, 1) for region in in_layer}
            for rows in _cut(tensor, sorted(ranges)):
                yield functools.partial(_read_piece, name, tensor, rows, form, layer, dtype)

    @contextlib.contextmanager
    def _damage_refused(self) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            raise Refused(
                f"init_from {self._name} is damaged: {damage}. Delete that file, and download or "
                "copy it again."
            ) from damage


def cut_between_rows(form: StoredAs, shape: tuple[int, ...], sharding: Sharding) -> Sharding:
    """Change `sharding` so that the mesh axes that split the stored columns split the rows."""
    if not isinstance(sharding, NamedSharding) or len(shape) - form.stacked != 2:
        return sharding
    cuts = [(x,) if isinstance(x, str) else tuple(x or ()) for x in sharding.spec]
    cuts += [()] * (len(shape) - len(cuts))
    rows = _row_axis(form, shape)
    (columns,) = set(range(form.stacked, len(shape))) - {rows}
    # The columns' mesh axes go last, so that one all-to-all moves them back.
    cuts[rows], cuts[columns] = cuts[rows] + cuts[columns], ()
    if shape[rows] % math.prod(sharding.mesh.shape[axis] for axis in cuts[rows]):
        return sharding
    return sharding.update(spec=PartitionSpec(*(cut or None for cut in cuts)))


def _row_axis(form: StoredAs, shape: tuple[int, ...]) -> int:
    """The axis of a weight that corresponds to the rows of its stored tensors."""
    return len(shape) - 1 if form.transposed else int(form.stacked)


def _cut(tensor: Tensor, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Split ranges of rows into smaller ranges, of about `_PIECE_ELEMENTS` values each."""
    step = max(1, _PIECE_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    return [(at, min(at + step, end)) for start, end in ranges for at in range(start, end, step)]


def _read_piece(
    name: str, tensor: Tensor, rows: tuple[int, int], form: StoredAs, layer: int, dtype: np.dtype
) -> tuple[Region, Array]:
    """Rows of a tensor, in the weight's type and order of axes, and their place in the weight."""
    values = tensor.rows(*rows)
    region = (rows, *((0, size) for size in tensor.shape[1:]))
    if not tensor.shape:
        region, values = (), values.reshape(())
    if form.transposed:
        region, values = region[::-1], values.T
    values = values.astype(dtype, order="C", copy=False)
    # The format has no checksum. This is the only damage to values that can be seen.
    if _is_float(dtype) and np.isnan(values).any():
        raise Damaged(f"{name} in {tensor.file.path} holds NaN")
    return (((layer, layer + 1), *region), values[None]) if form.stacked else (region, values)


def _in_order(pool: ThreadPoolExecutor, reads: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Yield the results of `reads` in order, with only a few of them running ahead."""
    # `pool.map` would start every read at once, and hold all the results.
    begun: collections.deque[Future[T]] = collections.deque()
    for read in reads:
        begun.append(pool.submit(read))
        if len(begun) == _READS_AT_ONCE:
            yield begun.popleft().result()
    while begun:
        yield begun.popleft().result()


def _is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _is_quantized(dtype: np.dtype) -> bool:
    return not _is_float(dtype) or dtype.itemsize == 1
