"""Patterns over the names of weights, for `train.freeze`, `train.lora` and `optimizer.groups`.

A pattern matches a name if it matches whole parts of it, in a row: `q_proj`, `blocks/0` and
`mlp/*/kernel` do. `*`, `?` and `[0-3]` are the shell's, except that `*` may span several parts, or
none. Dots may stand for slashes. A pattern that begins with `params/` matches only from the start.
"""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from jaxresume.errors import Refused

_LAYER_NUMBER = re.compile(r"[][!?*,-]*\d[][\d!?*,-]*")
_MOST_LISTED = 4
_TOKEN_EMBEDDINGS = ("embed_tokens/embedding", "tokens/embedding")

# For each weight's name, its other names. It has some if several layers share it.
Spellings = Mapping[str, Collection[str]]


def matches(pattern: str, name: str) -> bool:
    parts, path = _parts(pattern), "/".join(_parts(name))
    # A part that is only `*` is tried with and without.
    options = ((f"{part}/", "") if part == "*" else (f"{part}/",) for part in parts)
    for spelling in filter(None, map("".join, itertools.product(*options))):
        from_the_start = parts[0] == "params" and fnmatchcase(f"params/{path}/", f"{spelling}*")
        if from_the_start or fnmatchcase(f"/{path}/", f"*/{spelling}*"):
            return True
    return False


def find(key: str, pattern: str, names: Spellings, stacked: Collection[str]) -> list[str]:
    """The names that a pattern of the config key `key` matches. It must match at least one.

    `stacked` holds the names of the weights that are stacked along an axis of layers.
    """
    if found := [name for name in names if any(matches(pattern, x) for x in (name, *names[name]))]:
        return found
    if pattern == "all-linear" and key == "train.lora.targets":
        raise Refused(
            f"{key}: what peft calls 'all-linear' is the default here. Leave the key out."
        )
    if _parts(pattern)[:1] == ["lm_head"] and (table := _tied_embedding(names)):
        raise Refused(
            f"{key}: this model has no lm_head of its own. Its output layer is tied to the "
            f"embedding, {table}. Write {_parts(table)[-2]!r}, which stands for both."
        )
    # Hugging Face's names begin with `model`, and those of ours do not.
    parts = [part for part in _parts(pattern) if part != "model"]
    all_layers = "/".join(part for part in parts if not _LAYER_NUMBER.fullmatch(part))
    has_number = any(map(_LAYER_NUMBER.fullmatch, parts))
    if has_number and (hit := next((x for x in stacked if matches(all_layers, x)), None)):
        raise Refused(
            f"{key}: {pattern!r} picks layers by their number, but this model's layers are "
            f"stacked: {hit} is one array that holds all of them, and it is trained or frozen as "
            f"a whole. Write {all_layers!r} for all layers."
        )
    raise Refused(
        f"{key}: {pattern!r} matches none of this model's weights. A pattern must match whole "
        f"parts of a name; * stands for any text. The nearest names: {_nearest(pattern, names)}."
    )


def _tied_embedding(names: Collection[str]) -> str | None:
    """The table of token embeddings of a built-in model that has no `lm_head`."""
    if any(matches("lm_head", name) for name in names):
        return None
    return next((name for name in _TOKEN_EMBEDDINGS if name in names), None)


def listed(names: list[str]) -> str:
    """A few of the names, for a message."""
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _nearest(pattern: str, names: Collection[str]) -> str:
    wanted = [part.strip("*") for part in _parts(pattern)]

    def likeness(name: str) -> float:
        """Each part of the pattern is compared with the part of the name that is most like it."""
        return sum(
            max(difflib.SequenceMatcher(None, one, part).ratio() for part in _parts(name))
            for one in wanted
        )

    return ", ".join(sorted(names, key=likeness, reverse=True)[:_MOST_LISTED])


def _parts(text: str) -> list[str]:
    return [part for part in re.split(r"[/.]", text) if part]
