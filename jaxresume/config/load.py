"""From a file or a mapping, and `key=value` overrides, to a checked `Config`."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from jaxresume.config import yaml_text
from jaxresume.config.arguments import requirement
from jaxresume.config.schema import SECTIONS, Config, CooldownFrom, LoraConfig, Member
from jaxresume.config.yaml_text import Key
from jaxresume.errors import Refused, suggest
from jaxresume.messages import log
from jaxresume.storage import inputs
from jaxresume.storage.files import PathLike

_TEXT_KEYS = ("run_dir", "init_from", "task.name", "data.train", "data.eval", "eval.prompt")
_LITERAL = frozenset(tuple(key.split(".")) for key in (*_TEXT_KEYS, "eval.sets.*"))
_GROUPS = ("optimizer", "groups")
_RAMP = ("data", "batch_ramp")
_SETS = ("eval", "sets")
_PATTERN_KEYS = ("train.freeze", "train.lora.targets", "train.lora.also_train")


def load(source: PathLike | Mapping[str, object], overrides: Sequence[str] = ()) -> Config:
    """Read a config, apply the overrides in order, and check the result."""
    places: dict[Key, str] = {}
    if isinstance(source, Mapping):
        values = _copied(source)
    else:
        name = os.fspath(source)
        values, lines = yaml_text.parse(_read(name), name, _LITERAL)
        places = {key: f"{name}, line {line}" for key, line in lines.items()}
        if not isinstance(values, dict):
            found = "is empty" if values is None else "does not consist of `key: value` lines"
            raise Refused(f"{name} {found}. A config needs run_dir, task, data and train.")
        values = _copied(values)  # Otherwise an override would also change a value's aliases.
    for override in overrides:
        places[_apply(override, values)] = "command line"
    # A section whose lines are all commented out is empty, not null.
    values = {key: {} if v is None and key in SECTIONS else v for key, v in values.items()}
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise Refused("\n".join(_explain(error, places))) from None


def key_of(override: str) -> str:
    """The dotted key that a `key=value` override sets."""
    return override.partition("=")[0].strip()


def _read(name: str) -> str:
    try:
        return yaml_text.decode(inputs.head(name, yaml_text.MAX_BYTES + 1), name)
    except OSError as error:
        raise Refused(f"Cannot read the config {name}: {error.strerror}.") from None


def _copied(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {key: _copied(value) for key, value in values.items()}
    return [*map(_copied, values)] if isinstance(values, list) else values


def _apply(override: str, values: dict[str, Any]) -> Key:
    dotted, equals, text = override.partition("=")
    key = tuple(dotted.strip().split("."))
    if not equals or not all(key):
        raise Refused(f"Cannot read the override {override!r}. Write key=value: train.epochs=5.")
    value: object = text
    is_table = text.startswith("{") and text.endswith("}")
    # YAML would take `*norm` for an alias.
    is_of_a_group = key[:2] == _GROUPS and len(key) > 2
    is_pattern = ".".join(key) in _PATTERN_KEYS or (is_of_a_group and key[3:] == ("match",))
    is_literal = yaml_text.is_among(key, _LITERAL) or (is_pattern and text.startswith("*"))
    if not is_literal or text in ("", "null") or is_table:
        value, _ = yaml_text.parse(text, f"The override {override!r}", _LITERAL, key)
    parts = key[:-1]
    if is_of_a_group:
        values, parts = _group(values, key), key[3:-1]
    for part in parts:
        if not isinstance(values.get(part), dict):
            if values.get(part) is not None:
                raise Refused(f"Cannot set {dotted}: {part} is a value, not a section.")
            values[part] = {}
        values = values[part]
    if parts == _RAMP:
        _set_batch_size(values, key[-1], value)
        return _RAMP
    if parts == _SETS and value is None:
        _remove_set(values, key[-1])
    else:
        values[key[-1]] = value
    return key


def _remove_set(sets: dict[Any, object], name: str) -> None:
    """Apply `eval.sets.NAME=null`."""
    known = {str(key): key for key in sets}  # YAML reads a name such as 2024 as a number.
    if name in known:
        del sets[known[name]]
        return
    # Not a refusal, because the launch command of a run in progress may contain this override.
    hint = f" {suggest(name, known)}" if known else ""
    log.warning(f"eval.sets.{name}=null has no effect: the config has no set of that name.{hint}")


def _set_batch_size(ramp: dict[Any, object], step: str, size: object) -> None:
    """Apply `data.batch_ramp.STEP=SIZE`. A size of None removes the step from the ramp."""
    # The steps are numbers in YAML, and text in JSON.
    known = {str(key).lstrip("0"): key for key in ramp}
    if step.lstrip("0") in known:
        del ramp[known[step.lstrip("0")]]
    elif size is None:
        steps = ", ".join(sorted(known, key=lambda text: (len(text), text)))
        has = f"It has the steps {steps}." if steps else "It is empty."
        raise Refused(f"command line: data.batch_ramp has no entry for step {step}. {has}")
    if size is not None:
        ramp[int(step) if step.isdecimal() else step] = size


def _group(values: dict[str, Any], key: Key) -> dict[str, Any]:
    """The group that an override's key names by its number. The next number adds a group."""
    section = values["optimizer"] = values.get("optimizer") or {}
    groups = (section.get("groups") or []) if isinstance(section, dict) else None
    if not isinstance(groups, list | tuple) or not all(isinstance(x, dict) for x in groups):
        raise Refused(f"Cannot set {'.'.join(key)}: optimizer.groups must be a list of groups.")
    if len(key) < 4 or key[2] not in map(str, range(len(groups) + 1)):
        raise Refused(
            f"Cannot set {'.'.join(key)}. Name a group by its number, from 0, and then its key: "
            f"optimizer.groups.0.learning_rate=0.01. The number {len(groups)} adds a group."
        )
    number = int(key[2])
    copies: list[dict[str, Any]] = [*map(dict, groups), {}]
    section["groups"] = copies[: max(len(groups), number + 1)]
    return copies[number]


_KEYS = [
    *Config.model_fields,
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
]


def _explain(error: ValidationError, places: Mapping[Key, str]) -> Iterator[str]:
    problems = error.errors()
    # A mistyped key also makes the right key missing. Only the mistyped key is reported.
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    for path, problem in {_key_at(p["loc"]): p for p in reversed(unknown or problems)}.items():
        dotted = ".".join(path)
        message = requirement(problem["msg"])
        if unknown:
            message = f"unknown key {dotted}. {_nearest(path)}"
        elif problem["type"] == "missing":
            message = f"{dotted} is missing from the config."
        elif problem["type"] == "model_type":
            message = f"{dotted} must be a section of `key: value` lines, not {problem['input']!r}."
        else:
            message = f"{dotted} {message}, not {problem['input']!r}." if path else f"{message}."
        near = (place for at, place in reversed(list(places.items())) if at[: len(path)] == path)
        place = places.get(path) or next(near, None)
        yield f"{place}: {message}" if place and path else message


def _key_at(place: tuple[int | str, ...]) -> Key:
    """The config key in an error's location, without the union branches that Pydantic adds."""
    if place[:2] in (_GROUPS, ("optimizer", "cooldown_from")):
        return tuple(map(str, place[:4]))
    if place[:2] in (("train", "lora"), ("eval", "sets")):
        return tuple(map(str, place[:3]))
    return tuple(map(str, place[:2] + place[3:5] if place[2:3] == ("mixture",) else place[:2]))


def _nearest(path: Key) -> str:
    if path[:2] == ("optimizer", "cooldown_from"):
        return suggest(path[-1], CooldownFrom.model_fields)
    if len(path) > 2:
        return suggest(path[-1], (LoraConfig if path[0] == "train" else Member).model_fields)
    if "." in path[-1] and path[-1] in _KEYS:
        section, key = path[-1].split(".")
        return f"In a file, write it as `{key}:` indented under `{section}:`."
    siblings = {key.split(".")[-1]: key for key in _KEYS if tuple(key.split(".")[:-1]) == path[:-1]}
    elsewhere = {key.split(".")[-1]: key for key in reversed(_KEYS)}
    for names, cutoff in ((siblings, 0.8), (elsewhere, 0.8), (siblings, 0.5)):
        if found := difflib.get_close_matches(path[-1], names, n=1, cutoff=cutoff):
            return f"Did you mean {names[found[0]]}?"
    return suggest(path[-1], siblings)
