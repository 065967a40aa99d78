"""What the schema's marks mean for a `Run`: its keywords, and the settings that it compares."""

import functools
import operator
import os
from collections.abc import Mapping
from typing import Any

from jaxresume.config import rate_changes
from jaxresume.config.schema import CONSENT, IN_STREAM, KEYS, AtResume, Config, ToRun
from jaxresume.run.resume.drift import Settings, as_json, flatten
from jaxresume.storage.documents import Document

# A run that began before one of these keys existed keeps this value. New runs get a better default.
BEFORE_THE_KEY = {
    "optimizer.layer_by_layer": False,
    "optimizer.muon_hidden_only": False,
    "train.reduction_version": 1,
}
_LIMITS = ("train.epochs", "train.steps")
_DECAY = ("decay_steps", "final_learning_rate")
_SCHEDULE = (
    "learning_rate",
    "schedule",
    "warmup_steps",
    "cooldown_steps",
    "cooldown_from",
    *_DECAY,
)


def run_keywords(config: Config) -> dict[str, Any]:
    """The keyword arguments of `Run` that come straight from config keys."""
    plain = config.model_dump()
    return {
        mark.keyword or key.split(".")[-1]: functools.reduce(
            operator.getitem, key.split("."), plain
        )
        for key, field in KEYS.items()
        for mark in field.metadata
        if isinstance(mark, ToRun)
    }


def _stored_rule(key: str) -> str | None:
    """The rule of a key that the run stores among its settings, or None for any other key."""
    field = KEYS.get(".".join(key.split(".")[:2]))
    marks = field.metadata if field else [CONSENT]  # an argument of the task or the optimizer
    (rule,) = (mark.rule for mark in marks if isinstance(mark, AtResume))
    return None if rule == "free" or IN_STREAM in marks else rule


def without_effect(recorded: Mapping[str, Any]) -> set[str]:
    """The keys of `BEFORE_THE_KEY` that have no effect on a run with the `recorded` settings."""
    names = [recorded.get("optimizer.name")]
    names += [group.get("name") for group in recorded.get("optimizer.groups") or ()]
    # No task had stacked layers before that key existed.
    may_stack = recorded.get("task.name") not in ("mlp", "resnet", "gpt")
    acts = {
        "optimizer.layer_by_layer": may_stack and "optimizer.layer_by_layer" in recorded,
        "optimizer.muon_hidden_only": any(str(name).lower() == "muon" for name in names),
        "train.reduction_version": recorded.get("train.fixed_reduction"),
    }
    return {key for key in BEFORE_THE_KEY if not acts[key]}


def optimizer_uses(key: str, own_optimizer: object) -> bool:
    """Whether `optimizer.KEY` has an effect, given the optimizer that the task may bring."""
    key = key.split(".")[0]
    takes_the_schedule = not hasattr(own_optimizer, "update")
    return own_optimizer is None or key == "clip_norm" or (takes_the_schedule and key in _SCHEDULE)


def by_key(config: Config) -> Document:
    """The config by dotted key. A group's keys have its number: `optimizer.groups.0.match`."""
    plain = config.model_dump()
    plain["optimizer"]["groups"] = dict(enumerate(plain["optimizer"]["groups"]))
    return flatten(plain)


def settings(
    config: Config,
    defaults: Mapping[str, object],
    deterministic: bool = True,
    evaluation_data: str = "",
    own_optimizer: object = None,
) -> Settings:
    """The settings that a resume compares.

    `defaults` has the default arguments of the task and of the optimizer, by section.
    """
    written = by_key(config)
    implied = flatten(defaults)
    values = {key: v for key, v in {**implied, **written}.items() if _stored_rule(key)}
    values["task.name"] = os.path.basename(config.task.name)  # The file may move.
    implied |= {key: field.default for key, field in KEYS.items() if not field.is_required()}
    implied |= BEFORE_THE_KEY

    scheduled = optimizer_uses("schedule", own_optimizer)

    def is_free(key: str) -> bool:
        if key in _LIMITS:
            return not (scheduled and config.optimizer.follows_the_limit)
        section, _, name = key.partition(".")
        if section == "optimizer" and name in _DECAY and config.optimizer.schedule == "constant":
            return True
        return section == "optimizer" and not optimizer_uses(name, own_optimizer)

    return Settings(
        values,
        is_free=is_free,
        fixed=[key for key in values if _stored_rule(key) == "never"],
        defaults=implied,
        same_on_any_device_count=config.train.fixed_reduction,
        evaluation_data=evaluation_data,
        deterministic=deterministic,
        config=as_json(config.model_dump(), "config"),
        compare_rates=rate_changes.compare if scheduled else None,
    )
