"""The types of single config values, each with the check that refuses a wrong value.

A check's message continues a sentence: `load` puts the key before it, and the value after it.
"""

import os
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from jaxresume.data import ramp
from jaxresume.errors import Refused
from jaxresume.run import durations, set_names
from jaxresume.run.control.notices import names as notices
from jaxresume.storage import cache


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _axis(value: object) -> object:
    if isinstance(value, int | float) and value < 1 and value != -1:
        raise ValueError("must be a number of devices, or -1 for all that are left")
    return -1 if value is None else value


_Numeric = BeforeValidator(_not_a_truth_value)
Count = Annotated[int, Field(ge=1, lt=2**31), _Numeric]
Whole = Annotated[int, Field(ge=0, lt=2**31), _Numeric]
Seed = Annotated[int, Field(ge=0, lt=2**32), _Numeric]
Axis = Annotated[int, BeforeValidator(_axis), _Numeric]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False), _Numeric]
Positive = Annotated[Rate, Field(gt=0)]


def _seconds(value: durations.Duration) -> float:
    try:
        return durations.seconds(value, "it")
    except Refused:
        raise ValueError("must be a duration such as 30s, 10m or 1h30m") from None


def _interval(value: durations.Duration | None) -> float | str | None:
    try:
        return None if value is None else durations.seconds_or_auto(value, "it")
    except Refused:
        raise ValueError("must be a duration such as 30s, 10m or 1h30m, or auto") from None


def _notice(value: object) -> object:
    if value is not None and not notices.is_notice(value):
        raise ValueError(f"must be {notices.CHOICES}")
    return value


def _size(value: object) -> int | None:
    try:
        return cache.parse_limit(value, "data.cache_limit")
    except Refused:
        raise ValueError("must be a size such as 20GB or 500MiB, or 0") from None


def _sides(value: object) -> object:
    sides = value if isinstance(value, list | tuple) and len(value) == 2 else [value]
    if value is not None and not all(type(side) is int and side > 0 for side in sides):
        raise ValueError("must be a side in pixels, such as 64, or [height, width]")
    return value


def _sizes_by_step(value: object) -> dict[int, int] | None:
    return None if value is None else ramp.sizes_by_step(value) or None


Seconds = Annotated[float, BeforeValidator(_seconds)]
Interval = Annotated[float | Literal["auto"] | None, BeforeValidator(_interval)]
Notice = Annotated[str | None, BeforeValidator(_notice)]
ByteSize = Annotated[int | None, BeforeValidator(_size)]
ImageSize = Annotated[int | tuple[int, int] | None, BeforeValidator(_sides)]
BatchRamp = Annotated[dict[int, int] | None, BeforeValidator(_sizes_by_step)]


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def kind_of_data(value: object) -> str:
    """`mixture` if `value` maps names to sections, and `source` for a path or for columns."""
    members = value.values() if isinstance(value, dict) else ()
    return "mixture" if any(isinstance(x, dict | BaseModel) for x in members) else "source"


def not_a_list_of_paths(value: object) -> object:
    if isinstance(value, list | tuple):
        raise ValueError(
            "must be one path (for several files, their folder or a glob: train_*.bin)"
        )
    return value


def _one_set(value: object) -> object:
    if isinstance(value, list) or kind_of_data(value) == "mixture":
        raise ValueError(
            "must be one set of records (several go under eval.sets, each with its name): a path, "
            "a glob, or its columns as {x: ..., y: ...}"
        )
    return value


def _set_name(value: object) -> object:
    name = str(value) if type(value) is int else value
    if not set_names.is_name(name):
        raise ValueError(f"must have {set_names.RULE}")
    return name


def _named_sets(value: object) -> object:
    """Drop the sets whose value is null."""
    if value is not None and not isinstance(value, dict):
        raise ValueError("must give each set a name, as in {code: PATH, web: PATH}")
    return {name: data for name, data in (value or {}).items() if data is not None}


PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Source = PathText | dict[str, PathText]
Format = Literal["auto", "bytes", "uint16", "uint32", "images"]
EvalSource = Annotated[Source | None, BeforeValidator(_one_set)]
NamedSets = Annotated[
    dict[Annotated[str, BeforeValidator(_set_name)], Annotated[Source, BeforeValidator(_one_set)]],
    BeforeValidator(_named_sets),
]


def _patterns(value: object) -> object:
    listed = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(listed, list | tuple) or not all(isinstance(x, str) for x in listed):
        raise ValueError("must be a pattern over the names of weights, or a list of them")
    return listed


def _lora_targets(patterns: list[str]) -> list[str]:
    if not patterns:
        raise ValueError("must name a weight, or be left out for every projection")
    return patterns


def _group_patterns(patterns: list[str]) -> list[str]:
    if not patterns:
        raise ValueError("must name a weight")
    return patterns


def list_of_groups(value: object) -> object:
    if not isinstance(value, list | tuple | None):
        raise ValueError("must be a list of groups, such as [{match: bias, weight_decay: 0}]")
    return value or []


Patterns = Annotated[list[str], BeforeValidator(_patterns)]
LoraTargets = Annotated[Patterns, AfterValidator(_lora_targets)]
GroupPatterns = Annotated[Patterns, AfterValidator(_group_patterns)]
