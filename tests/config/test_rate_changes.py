"""The schedule `wsd`, and what a change of the config does to the rate."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxresume.config import rate_changes
from jaxresume.config.curve import Curve, same_for
from jaxresume.config.load import load
from jaxresume.config.settings import by_key
from jaxresume.errors import Refused
from jaxresume.run.resume.drift import Timing
from jaxresume.training import optimizer

BASE = {
    "run_dir": "r",
    "task": {"name": "mlp"},
    "data": {"batch_size": 2},
    "train": {"steps": 100},
    "optimizer": {"learning_rate": 0.003},
}
WSD = "optimizer.schedule=wsd optimizer.cooldown_steps=20"


def compare(before, change, step, skipped=0):
    old, new = (load(BASE, keys.split()) for keys in (before, f"{before} {change}"))
    timing = Timing(step, step - skipped, old.train.steps, new.train.steps)
    return rate_changes.compare(by_key(old), by_key(new), timing)


def test_wsd_warms_up_holds_and_falls_in_a_line():
    keys = "learning_rate=1 warmup_steps=2 schedule=wsd cooldown_steps=4 final_learning_rate=0.2"
    config = load(BASE, [f"optimizer.{key}" for key in keys.split()]).optimizer
    rates = optimizer.schedule(config, last_step=8)(jnp.arange(10)).tolist()
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])


def test_a_cooldown_that_does_not_fit_leaves_the_warm_up_whole(caplog):
    config = load(BASE, [*WSD.split(), "optimizer.warmup_steps=2"]).optimizer
    rates = optimizer.schedule(config, last_step=4)(jnp.arange(4)) / 0.003
    assert rates.tolist() == pytest.approx([0.5, 1, 1, 0.5])
    optimizer.warn_of_a_short_cooldown(config, 22)
    assert not caplog.text
    optimizer.warn_of_a_short_cooldown(config, 4)
    assert "The cooldown is shortened to 2 updates" in caplog.text


@pytest.mark.parametrize(
    ("schedule", "final", "warns"),
    [("cosine", 0.03, True), ("cosine", 0.003, False), ("constant", 0.03, False)],
)
def test_a_final_rate_above_the_peak_gets_a_warning(schedule, final, warns, caplog):
    keys = [f"optimizer.schedule={schedule}", f"optimizer.final_learning_rate={final}"]
    optimizer.warn_of_a_rising_decay(load(BASE, keys).optimizer)
    assert ("0.03 is above optimizer.learning_rate 0.003" in caplog.text) == warns
    assert bool(caplog.text) == warns


def test_same_for_is_the_first_update_whose_rate_differs():
    shapes = itertools.product((0, 0.5), (6, 14), (1, 5, 9), (None, (3, 0.5), (7, 1.0)))
    curves = [Curve("wsd", 1.0, final, 6, *rest) for final, *rest in shapes]
    curves.append(Curve("constant", 1.0, 0.0, 6, 9))
    for one, other in itertools.combinations(curves, 2):
        (at,) = np.nonzero(~np.isclose(one.rate(np.arange(30)), other.rate(np.arange(30))))
        assert same_for(one, other) == (at[0] if len(at) else math.inf), (one, other)


@pytest.mark.parametrize(
    ("change", "last_free_step"),
    [
        ("train.steps=200", 81),  # The cooldown's first update still has the peak rate.
        ("train.steps=60", 41),
        ("optimizer.decay_steps=150", 81),
        ("optimizer.cooldown_steps=10", 81),
        ("optimizer.cooldown_steps=50", 51),
        ("optimizer.final_learning_rate=0.001", 81),
        ("optimizer.schedule=constant optimizer.cooldown_steps=null", 81),
    ],
)
def test_a_change_is_free_exactly_while_no_past_rate_changes(change, last_free_step):
    keys = {override.split("=")[0] for override in change.split()}
    assert compare(WSD, change, last_free_step).free == keys
    assert not compare(WSD, change, last_free_step + 1).free
    assert compare(WSD, change, last_free_step + 3, skipped=3).free == keys


def test_the_peak_is_never_free_and_does_not_bind_the_limit():
    change = compare(WSD, "train.steps=200 optimizer.learning_rate=0.001", 50)
    assert change.free == {"train.steps"}


@pytest.mark.parametrize(
    ("before", "change", "step", "jump", "way_out"),
    [
        ("", "optimizer.schedule=linear", 60, "0.003 to 0.0012 at step 61", "cooldown_steps=40."),
        ("", "optimizer.learning_rate=0.001", 9, "0.003 to 0.001", "learning_rate=0.003."),
        ("", "optimizer.warmup_steps=20", 9, "0.003 to 0.0015", "warmup_steps=0."),
        (
            "optimizer.schedule=linear",
            "train.steps=200",
            50,
            "0.00153 to 0.00225",
            "decay_steps=100",
        ),
        (WSD, "train.steps=200", 91, "0.0015 to 0.003", "checkpoint of step 80 or earlier"),
        (WSD, "train.steps=200", 100, "0.00015 to 0.003", "jaxresume fork"),
        (
            "optimizer.groups.0.match=bias",
            "optimizer.groups.0.learning_rate=0.03",
            9,
            "The rate of optimizer.groups.0.learning_rate jumps from 0.003 to 0.03",
            "optimizer.groups.0.learning_rate=null",
        ),
    ],
)
def test_a_jump_says_by_how_much_and_how_to_avoid_it(before, change, step, jump, way_out):
    said, advice = compare(before, change, step).warnings
    assert jump in said
    assert way_out in advice


def test_more_steps_after_a_cooldown_with_a_fixed_end_are_pointed_out():
    fixed = f"{WSD} optimizer.decay_steps=100"
    said, advice = compare(fixed, "train.steps=200", 100).warnings
    assert said == "The updates after the first 100 all get the rate 0."
    assert "jaxresume fork" in advice
    assert not compare(fixed, "train.steps=200", 50).warnings


def test_a_rate_that_goes_on_as_planned_is_no_jump():
    assert not compare("optimizer.schedule=cosine", "optimizer.weight_decay=0.1", 50).warnings
    assert not compare("", "optimizer.schedule=wsd optimizer.cooldown_steps=40", 60).warnings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.schedule=wsd", "needs optimizer.cooldown_steps"),
        ("optimizer.cooldown_steps=5", "no effect with optimizer.schedule constant"),
        (f"{WSD} optimizer.cooldown_from.stp=1", "Did you mean step"),
        ("optimizer.groups={match:a}", "must be a list of groups"),
        ("optimizer.groups.0.name=sgd", "optimizer.groups.0.match is missing"),
        ("optimizer.groups.0.match=[]", "optimizer.groups.0.match must name a weight"),
        ("optimizer.groups.1.match=a", "The number 0 adds a group"),
        ("optimizer.groups.match=a", "Name a group by its number"),
        ("optimizer.groups.0.match=a optimizer.groups.0.learning_rate=-1", "0.learning_rate must"),
        ("optimizer.groups.0.match=a optimizer.groups.0.clip_norm=1", "all groups share this key"),
    ],
)
def test_keys_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(Refused, match=message):
        load(BASE, overrides.split())


def test_an_override_changes_one_group_and_not_the_callers_config():
    given = {**BASE, "optimizer": {"groups": [{"match": "a", "b1": 0.5}]}}
    overrides = ["optimizer.groups.0.b1=0.1", "optimizer.groups.1.match=*norm"]
    first, second = load(given, overrides).optimizer.groups
    assert (first.match, first.b1, second.match) == (["a"], 0.1, ["*norm"])
    assert given["optimizer"] == {"groups": [{"match": "a", "b1": 0.5}]}


@pytest.mark.parametrize(
    ("parent", "change", "first_rate"),
    [
        ("optimizer.schedule=cosine", "", 0.003 * (1 + math.cos(0.49 * math.pi)) / 2),
        ("optimizer.warmup_steps=80", "", 0.003 * 50 / 80),
        (WSD, "optimizer.cooldown_steps=35", 0.003),
        ("optimizer.schedule=linear", "optimizer.learning_rate=0.002", 0.002),
        ("optimizer.schedule=linear", "train.steps=90", 0.003),  # Its cooldown begins later.
    ],
)
def test_where_a_cooldown_that_begins_at_a_resume_starts(parent, change, first_rate):
    now, _ = resumed(parent, f"{WSD} train.steps=70 {change}", 50)
    curve = Curve.of(now, None)
    assert curve.rate(50) == pytest.approx(first_rate)
    assert rate_changes.taken_over(now, now, Timing(60, 60, 70, 70)) == curve.taken_over


def resumed(before, change, step, skipped=0):
    """The settings of a launch, with the `cooldown_from` that the trainer gives it."""
    old, new = (by_key(load(BASE, keys.split())) for keys in (before, f"{before} {change}"))
    timing = Timing(step, step - skipped, old["train.steps"], new["train.steps"])
    found = rate_changes.taken_over(old, new, timing) or (None, None)
    new |= {"optimizer.cooldown_from.step": found[0], "optimizer.cooldown_from.share": found[1]}
    return new, rate_changes.compare(old, new, timing)


@pytest.mark.parametrize(
    ("before", "change", "step"),
    [
        (WSD, "train.steps=69", 50),
        (WSD, "train.steps=90", 71),
        (WSD, "optimizer.final_learning_rate=0.001", 81),
        (f"{WSD} optimizer.decay_steps=100 optimizer.warmup_steps=90", "train.steps=120", 85),
        (f"{WSD} optimizer.warmup_steps=90", "train.steps=104", 85),
    ],
)
def test_a_free_change_gives_the_schedule_of_a_run_that_began_with_it(before, change, step):
    now, said = resumed(before, change, step)
    assert Curve.of(now, None).taken_over is None
    assert (said.free, said.warnings) == ({change.split("=")[0]}, [])


@pytest.mark.parametrize(
    "change",
    [
        "train.steps=94 optimizer.cooldown_steps=4",
        "train.steps=94",
        "optimizer.final_learning_rate=0.001",
    ],
)
@pytest.mark.parametrize(
    "start", ["", "optimizer.cooldown_from.step=80 optimizer.cooldown_from.share=0.5"]
)
def test_a_cooldown_that_is_cut_short_goes_on_from_its_rate(start, change):
    now, said = resumed(f"{WSD} {start}", change, 90)
    assert Curve.of(now, None).rate(90) == pytest.approx(0.003 * 0.55 * (0.5 if start else 1))
    assert not said.warnings
    assert said.free == said.derived


def test_a_run_that_is_extended_after_its_cooldown_goes_back_to_the_peak():
    _, said = resumed(WSD, "train.steps=120", 100)
    assert "jumps from 0.00015 to 0.003" in said.warnings[0]


@pytest.mark.parametrize(
    ("before", "change"),
    [(WSD, "train.steps=70"), (f"{WSD} optimizer.decay_steps=70", "train.steps=200")],
)
def test_a_cooldown_from_that_changes_past_rates_needs_consent(before, change):
    typed = "optimizer.cooldown_from.step=50 optimizer.cooldown_from.share=0.1"
    assert compare(before, f"{change} {typed}", 50).free == {"train.steps"}


@pytest.mark.parametrize("parent", ["", "optimizer.schedule=linear"])
def test_a_cooldown_that_skipped_steps_would_cut_short_says_how_to_get_it_whole(parent):
    change = "optimizer.schedule=wsd optimizer.cooldown_steps=4 train.steps=54"
    (warning,) = resumed(parent, change, 50, skipped=3)[1].warnings
    assert "ends after 51 updates" in warning
    now, said = resumed(parent, f"{change} {warning.split('set ')[1][:-1]}", 50, skipped=3)
    first = 0.003 * (0.54 if parent else 1)
    rates = Curve.of(now, None).rate(np.arange(47, 51))
    assert rates == pytest.approx(first * np.array([1, 0.75, 0.5, 0.25]))
    assert not said.warnings
    assert not resumed(parent, f"{change} train.steps=150 optimizer.cooldown_steps=100", 50, 3)[
        1
    ].warnings


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ("lr=1", r"Did you mean optimizer.learning_rate\?"),
        ("betas=[0.9,0.95]", r"Did you mean optimizer.b1 and optimizer.b2\?"),
        ("name=muon momentum=0.9", r"Did you mean optimizer.beta\?"),
        ("momentum=0.9", "Choose from: b1, b2, "),
    ],
)
def test_an_unknown_key_of_the_optimizer_gets_a_hint_that_fits(keys, hint):
    config = load(BASE, [f"optimizer.{key}" for key in keys.split()]).optimizer
    with pytest.raises(Refused, match=hint):
        optimizer.build(config, optimizer.schedule(config, 1))
