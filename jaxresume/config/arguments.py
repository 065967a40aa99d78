"""Config keys as the arguments of a function: a task's, or an optimizer's."""

import difflib
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping

from pydantic import TypeAdapter, ValidationError

from jaxresume.errors import Refused, suggest

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# What other libraries call these keys.
_USUAL_NAMES = {
    "lr": ("learning_rate",),
    "min_lr": ("final_learning_rate",),
    "wd": ("weight_decay",),
    "betas": ("b1", "b2"),
    "beta1": ("b1",),
    "beta2": ("b2",),
    "momentum": ("beta",),
}


def defaults(function: Callable[..., object]) -> dict[str, object]:
    """The default arguments of `function`, as far as they are values that a config can hold."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in _BY_NAME and _is_plain(p.default)}


def bind(
    function: Callable[..., object],
    given: Mapping[str, object],
    section: str,
    *,
    supplied: Iterable[str] = (),
    other_keys: Iterable[str] = (),
) -> dict[str, object]:
    """`given`, checked against the names and the simple annotations of `function`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    named = {n: p for n, p in parameters.items() if p.kind in _BY_NAME and n not in supplied}
    for key in given:
        if key not in named and not takes_any:
            known = [*named, *other_keys]
            raise Refused(f"Unknown key {section}.{key}. {_hint(key, known, section)}")
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in given:
            raise Refused(f"{section}.{key} is missing from the config.")
    return {
        key: _checked(value, named[key], f"{section}.{key}") if key in named else value
        for key, value in given.items()
    }


def _hint(key: str, known: list[str], section: str) -> str:
    # Keys are compared without their section. With it, any two short keys would look alike.
    usual = [name for name in _USUAL_NAMES.get(key, ()) if name in known]
    if meant := usual or difflib.get_close_matches(key, known, n=1):
        return f"Did you mean {' and '.join(f'{section}.{name}' for name in meant)}?"
    return suggest(key, known)


def _checked(value: object, parameter: inspect.Parameter, key: str) -> object:
    wanted = parameter.annotation
    if not _is_simple(wanted):
        is_number = type(parameter.default) in (int, float)
        if is_number and isinstance(value, str):
            raise Refused(f"{key} must be a number, not {value!r}.")
        return value
    try:
        return TypeAdapter(wanted).validate_python(value)
    except ValidationError as error:
        problem = requirement(error.errors()[0]["msg"])
        raise Refused(f"{key} {problem}, not {value!r}.") from None


def requirement(message: str) -> str:
    """Pydantic's message about a value, worded to stand between the key and the value."""
    plain = message.removeprefix("Value error, ").partition(", unable to ")[0]
    return plain.replace("Input should", "must")


def _is_simple(annotation: object) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return annotation in (int, float, bool, str, type(None), Ellipsis)
    if origin is typing.Annotated:
        return _is_simple(parts[0])
    return origin is typing.Literal or (origin is not type and all(map(_is_simple, parts)))


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)
