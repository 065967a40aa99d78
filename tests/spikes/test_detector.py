"""The pure parts: what is a spike, which batches go, and which checkpoints stay."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxresume as jr
from jaxresume.checkpoint.facts import SpikeWatch
from jaxresume.checkpoint.retention import Retention, Score, Stock
from jaxresume.run.directory.recoveries import Recoveries, Spike
from jaxresume.run.recovery import decisions, detector
from jaxresume.run.recovery.policy import OnSpike, as_policy

DEFAULTS = OnSpike()


def first_spike(losses, policy=DEFAULTS, examples=()):
    watch, sizes = SpikeWatch(1, []), dict(examples)
    for step, loss in enumerate(losses, 1):
        watch, spike = detector.after_loss(watch, policy, step, loss, sizes.get(step, 64))
        if spike:
            return spike.step
    return None


def noise(seed, count=300):
    return np.random.default_rng(seed).normal(size=count)


@pytest.mark.parametrize("seed", range(8))
def test_noise_on_a_flat_or_a_falling_loss_is_no_spike(seed):
    assert first_spike((3 + 0.1 * noise(seed)).tolist()) is None
    assert first_spike((2 + 8 / np.arange(1, 301) ** 0.5 + 0.05 * noise(seed)).tolist()) is None


@pytest.mark.parametrize(
    "losses",
    [
        [2.5] * 150 + [2.5001],
        [0.0] * 150 + [1e-9],
        [-3.0] * 150 + [-2.999],
        [0.9**n for n in range(400)],
        [1 + n / 100 for n in range(300)],
    ],
)
def test_a_loss_with_no_noise_has_no_spike_in_its_last_digits(losses):
    assert first_spike(losses) is None
    assert first_spike([*losses, losses[-1] + 10]) == len(losses) + 1


@given(st.integers(0, 999), st.floats(0.1, 1000), st.floats(-10, 10), st.integers(100, 130))
def test_the_threshold_counts_deviations_at_any_scale(seed, scale, level, count):
    losses = scale * (level + noise(seed, count).clip(-2.5, 2.5))
    middle = np.median(losses[-100:])
    deviation = 1.4826 * np.median(abs(losses[-100:] - middle))
    assert detector.ceiling(losses[-100:].tolist(), DEFAULTS) == pytest.approx(
        middle + 6 * deviation, abs=1e-9 * scale
    )


@given(st.lists(st.floats(-9, 9) | st.sampled_from([0.0, 1.0]), min_size=8, max_size=20))
def test_a_spike_is_exactly_what_passes_the_ceiling(losses):
    watch, ceiling = SpikeWatch(1, [], losses, 64), detector.ceiling(losses, DEFAULTS)
    assert detector.after_loss(watch, DEFAULTS, 50, ceiling, 64)[1] is None
    assert detector.after_loss(watch, DEFAULTS, 50, float(np.nextafter(ceiling, np.inf)), 64)[1]


def test_only_the_window_counts_and_a_fall_is_no_spike():
    calm = (1 + 0.01 * noise(0, 40)).tolist()
    assert first_spike([*range(200, 100, -1), *calm, 2.0], OnSpike(window=40)) == 141
    assert first_spike([*range(200, 100, -1), *calm, 2.0], OnSpike(window=200)) is None
    assert first_spike([*calm, -100.0]) is None


def test_a_few_losses_are_judged_with_caution():
    assert first_spike([1.0, 1.1, 0.9, 1e6]) is None
    assert first_spike([0.9, 1.1] * 4 + [3.0]) is None
    assert first_spike([0.9, 1.1] * 4 + [6.0]) == 9
    assert first_spike([0.9, 1.1] * 16 + [3.0]) == 33
    assert first_spike([1.0, None]) == 2


def test_a_short_batch_may_be_noisier():
    losses = [0.9, 1.1] * 20 + [3.0]
    assert first_spike(losses, examples={41: 4}) is None
    assert first_spike([*losses[:-1], 9.0], examples={41: 4}) == 41


def test_skipped_steps_count_only_in_a_long_row():
    watch = SpikeWatch(1, [], [1.0] * 10)
    assert detector.after_skipped(watch, 30, 4, 5)[1] is None
    assert detector.after_skipped(watch, 30, 25, None)[1] is None
    after, spike = detector.after_skipped(watch, 30, 5, 5)
    assert (spike.step, spike.found_at, after.losses) == (26, 30, watch.losses)


@given(st.lists(st.integers(2, 40), max_size=6), st.integers(0, 9), st.integers(0, 9))
def test_gaps_are_the_same_as_deleting_from_a_list(spikes, before, after):
    policy = OnSpike(skip_before=before, skip_after=after, limit=9)
    batches, known = list(range(400)), Recoveries()
    for step in spikes:
        spike = Spike(step, step, "spike", 9.0, 1.0, 0)
        known = decisions.start_checking(known, spike, 1, policy, 1, step)
        known = decisions.skip(known, spike, 1, policy, 1)
        del batches[max(2, step - before) - 1 : step + after]
    taken = itertools.accumulate(1 + known.gaps.get(step, 0) for step in range(1, 101))
    assert [count - 1 for count in taken] == batches[:100]
    assert Recoveries.from_json(known.to_json()) == known


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(0, 25))
def test_an_old_enough_checkpoint_stays_and_few_others_do(intervals, skip_before):
    reach = tuple(detector.reach(OnSpike(skip_before=skip_before, limit=2), 5))
    stock = {}
    for step in itertools.accumulate(intervals, initial=1):
        stock[step] = Stock(reach=reach, earliest=1)
        stock = {at: stock[at] for at, why in Retention(1).reasons(stock, {}).items() if why}
        assert len(stock) <= 5
        assert min(stock) <= max(1, step - reach[1])
        nearest = max(at for at in stock if at <= max(1, step - skip_before))
        assert step - nearest <= 2 * (skip_before + max(intervals))


def test_the_best_at_a_point_of_return_stays():
    stock = dict.fromkeys([10, 20, 30, 40], Stock(reach=(5,), earliest=1))
    scores = {step: Score({"loss": loss}) for step, loss in {10: 2, 20: 4, 30: 3, 40: 1}.items()}
    assert Retention(1, keep_best=1).reasons(stock, scores) == {
        10: ["on_spike"],
        20: [],
        30: ["on_spike"],
        40: ["recent", "best"],
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (True, "must be a mapping"),
        ({"treshold": 3}, "Did you mean threshold"),
        ({"threshold": 0}, "above 0"),
        ({"threshold": float("nan")}, "above 0"),
        ({"window": 1}, "window must be a whole number of 2"),
        ({"skip_before": -1}, "skip_before must be"),
        ({"limit": 1.5}, "limit must be"),
    ],
)
def test_a_bad_policy_is_refused(given, message):
    assert as_policy({}) == OnSpike(6, 100, 20, 20, 5)
    with pytest.raises(jr.Refused, match=message):
        as_policy(given)
