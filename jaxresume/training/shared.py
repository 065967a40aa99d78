"""The other names of a weight that several layers share. The state has it under only one."""

from collections.abc import Iterable, Iterator

from flax import nnx
from flax.typing import PathParts


def other_names(model: nnx.Module, weights: Iterable[PathParts]) -> dict[str, list[str]]:
    """For each of these weights, its other names: it may be shared, or lie in a shared layer."""
    # A layer's reference to one that it lies in would give names without end.
    places = {
        first: [other for other in others if other[: len(first)] != first]
        for first, *others in nnx.find_duplicates(model)
    }

    def others_of(path: PathParts) -> Iterator[PathParts]:
        for depth in range(1, len(path) + 1):
            for place in places.get(path[:depth], ()):
                yield (other := (*place, *path[depth:]))
                yield from others_of(other)

    return {_name(path): [*map(_name, others_of(path))] for path in weights}


def _name(path: PathParts) -> str:
    return "/".join(map(str, path))
