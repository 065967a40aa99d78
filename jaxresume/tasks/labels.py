"""A classifier's labels `y`: whole numbers of any type, or one-hot rows."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.sources import Columns, require_within
from jaxresume.errors import Refused


def as_indices(y: jax.Array) -> jax.Array:
    """The class of each record in a batch."""
    if math.prod(y.shape[1:]) > 1:
        return y.reshape(len(y), -1).argmax(-1)
    return y.reshape(-1).astype(jnp.int32)


def classes_in(source: Columns | ImageFolder) -> int:
    """The classes of a folder, the width of one-hot rows, or else the largest label + 1."""
    if isinstance(source, ImageFolder):
        return len(source.classes)
    column = source.stored["y"]
    if (width := math.prod(column.shape[1:])) > 1:
        return width
    return int(_checked_indices(column[:], source.name).max()) + 1


def require_classes(source: Columns | ImageFolder, classes: int) -> None:
    """Refuse a label outside `range(classes)`, which JAX would silently clip."""
    if isinstance(source, ImageFolder):
        _require_in_range(source.name, classes, source.labels)
    else:
        source.require_that("y", functools.partial(_require_in_range, source.name, classes))


def _require_in_range(name: str, classes: int, y: np.ndarray) -> None:
    why = f"there are {classes} classes (task.classes)"
    require_within(_checked_indices(y, name), range(classes), f"y in {name}", why)


def _checked_indices(y: np.ndarray, name: str) -> np.ndarray:
    rows = y.reshape(len(y), -1)
    if y.dtype.kind not in "biuf" or rows.size == 0:
        found = y.dtype if rows.size else "empty rows"
        raise Refused(f"y in {name} must hold integers, not {found}. Number the classes from 0.")
    if rows.shape[1] > 1:
        is_one_hot = ((rows == 1).sum(axis=1) == 1) & ((rows != 0).sum(axis=1) == 1)
        if not is_one_hot.all():
            row = np.array2string(rows[is_one_hot.argmin()], threshold=10)
            raise Refused(
                f"y in {name} must hold one label or a one-hot row for each record, not {row}. "
                "Take its argmax; soft labels and several labels need a task of your own."
            )
        indices: np.ndarray = rows.argmax(axis=1)
        return indices
    if y.dtype.kind == "f" and not (is_whole := np.isfinite(y) & (y == np.floor(y))).all():
        raise Refused(
            f"y in {name} must hold integers or whole floats, not {y[~is_whole][0]}. This task "
            "sorts records into classes; to predict a quantity, write a task of your own."
        )
    return rows
