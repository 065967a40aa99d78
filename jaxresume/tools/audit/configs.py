"""The configs that an audit trains with: the attempts' own, with what the user says has moved."""

import re
from collections.abc import Sequence

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import locate
from jaxresume.config.load import key_of
from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.resume import drift
from jaxresume.tools import recorded_config

_READING = ("format", "prefetch", "readers", "reader_processes", "cache_limit")
_MAY_BE_GIVEN = (
    *("task", "init_from", "mesh", "data.train", "data.eval", "eval.sets"),
    *(f"data.{key}" for key in _READING),
)


def require_allowed(overrides: Sequence[str]) -> None:
    for override in overrides:
        key = key_of(override)
        if not drift.covers(_MAY_BE_GIVEN, key) or re.fullmatch(r"data\.train\..+\.weight", key):
            raise Refused(
                f"Cannot use {override!r}: an audit trains with the run's own settings. It takes "
                f"key=value only for these keys, and those under them: {', '.join(_MAY_BE_GIVEN)}."
            )


def of_attempts(
    directory: RunDirectory, attempts: list[Attempt], overrides: Sequence[str]
) -> list[Config]:
    """Each attempt's config. An override of a source or a set skips attempts without it."""
    known = {name for attempt in attempts for name in attempt.eval_sets}

    def names_a_set(override: str, names: set[str]) -> bool:
        return drift.covers([f"eval.sets.{name}" for name in names], key_of(override))

    def lacks_source(attempt: Attempt, override: str) -> bool:
        source = re.match(r"\s*data\.train\.([^.=]+)\.", override)
        return bool(source and source[1] not in attempt.conditions.data.get("sources", ()))

    for override in overrides:
        if all(lacks_source(attempt, override) for attempt in attempts):
            raise Refused(f"Cannot use {override!r}: these steps read no source of that name.")
    configs = []
    for attempt in attempts:
        lacked = known.difference(attempt.eval_sets)
        own = [x for x in overrides if not (lacks_source(attempt, x) or names_a_set(x, lacked))]
        config = recorded_config.config_of(directory, attempt, own)
        if own and _weights(config) != _weights(recorded_config.config_of(directory, attempt)):
            raise Refused(
                "An audit keeps the sources and the weights of a mixture. Say where each source is "
                "now with data.train.NAME.path=PATH."
            )
        configs.append(_with_own_sets(config, attempt, overrides))
    others = [override for override in _of_sets(overrides) if not names_a_set(override, known)]
    for name in recorded_config.config_of(directory, attempts[-1], others).eval.sets:
        if name not in known:
            raise Refused(f"Cannot use eval.sets.{name}: these steps had no set of that name.")
    return configs


def _of_sets(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if drift.covers(["eval.sets"], key_of(override))]


def _with_own_sets(config: Config, attempt: Attempt, overrides: Sequence[str]) -> Config:
    """Without the sets that only other attempts had, and without those that are left out."""
    own = {} if leave_out_evaluations(config, overrides) else attempt.eval_sets
    sets = {name: data for name, data in config.eval.sets.items() if name in own}
    return config.with_evaluation_on(config.data.eval, sets)


def leave_out_evaluations(config: Config, overrides: Sequence[str]) -> bool:
    """Whether the user gave `data.eval=null`."""
    # The config alone cannot tell, since a task may bring its own evaluation data.
    return config.data.eval is None and "data.eval" in map(key_of, overrides)


def with_first_weights(config: Config, attempt: Attempt) -> tuple[Config, str]:
    """If `init_from` names a run, point it at the step that was newest when `attempt` began.

    Also returns a reason to doubt the initial weights, if that run has saved since.
    """
    try:
        steps = locate.steps(config.init_from) if config.init_from else {}
        times = {path: manifest.read(path).run.time for path in steps.values()}
    except (Refused, Damaged):
        return config, ""  # Not a jaxresume run. Loading it will report any fault.
    earlier = [path for path, time in times.items() if time <= attempt.started]
    if len(earlier) == len(times):
        return config, ""
    doubt = (
        f"{config.init_from} has saved since this run took its weights from there. Name the "
        "checkpoint that it took with init_from=PATH, or audit from a kept step."
    )
    pinned = {"init_from": str(earlier[-1])} if earlier else {}
    return config.model_copy(update=pinned), doubt


def _weights(config: Config) -> dict[str, float]:
    return {name: member.weight for name, member in config.data.mixture.items()}
