from hypothesis import given
from hypothesis import strategies as st

from jaxresume.checkpoint.retention import Retention, Score, Stock


def kept(retention, finite, scores=None):
    stock = {
        step: Stock(frozenset({"mask"} if ok else {"mask", "w"})) for step, ok in finite.items()
    }
    scores = {step: x if isinstance(x, Score) else Score(x) for step, x in (scores or {}).items()}
    return {step: why for step, why in retention.reasons(stock, scores).items() if why}


def test_the_rules_hold_together():
    scores = {10: {"f1": 0.9}, 20: {"f1": 0.9}, 30: {"f1": None}, 50: {"f1": 0.1}}
    retention = Retention(2, 30, keep_best=1, best_metric="f1", best_mode="max")
    assert kept(retention, dict.fromkeys(range(10, 70, 10), True), scores) == {
        10: ["best"],
        30: ["milestone"],
        50: ["recent"],
        60: ["recent", "milestone"],
    }


def test_scores_compare_only_on_the_same_data_and_an_unknown_one_stays():
    losses = {1: (1, "old"), 2: (2, "old"), 4: (9, "new"), 5: (8, "new"), 6: (9, "new")}
    scores = {step: Score({"loss": loss}, data) for step, (loss, data) in losses.items()}
    steps = dict.fromkeys(range(1, 7), True)
    assert kept(Retention(1, keep_best=1), steps, {**scores, 3: Score(None)}) == {
        1: ["best"],
        3: ["score unknown"],
        5: ["best"],
        6: ["recent"],
    }


@given(st.dictionaries(st.integers(1, 99), st.booleans(), min_size=1), st.integers(1, 3))
def test_the_newest_stays_and_no_bad_state_displaces_a_good_one(finite, keep_last):
    finite = {0: True, **finite}
    staying = kept(Retention(keep_last), finite)
    good = [step for step in sorted(finite) if finite[step]]
    assert {max(finite), *good[-keep_last:]} <= set(staying)
    assert len(staying) <= 2 * keep_last
