import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxresume.run.directory.goodput import PARTS, Goodput, Times, add_up, timeline

KILLED = Times(100, first_step=110, last_kept_step=150, last_seen=170, saving=[(150, 152)])


def resumed(at):
    saving = [(at + 20, at + 21), (at + 42, at + 45)]
    return Times(at, first_step=at + 5, last_kept_step=None, last_seen=at + 45, saving=saving)


def test_each_second_has_one_cause():
    spent = add_up(timeline([KILLED, resumed(200)]))
    assert spent == Goodput(
        wall=145, useful=76, startup=15, saves=6, repeated=18, downtime=30, fraction=76 / 145
    )


def test_a_machine_whose_clock_is_behind_loses_only_the_downtime():
    spent = add_up(timeline([KILLED, resumed(-5000)]))
    assert (spent.wall, spent.useful, spent.downtime) == (115, 76, 0)


def test_an_attempt_without_a_step_is_all_start_up():
    assert add_up(timeline([Times(0, None, None, 7, [])])) == Goodput(7, 0, 7, 0, 0, 0, 0)
    assert add_up(timeline([])).fraction is None


moments = st.floats(0, 1000)
maybe = st.none() | moments


@given(
    st.lists(
        st.builds(Times, moments, maybe, maybe, moments, st.lists(st.tuples(moments, moments)))
    )
)
def test_whatever_the_clocks_say_the_parts_fill_the_wall_time(attempts):
    spans = timeline(attempts)
    spent = add_up(spans)
    assert all(a.end == b.start for a, b in itertools.pairwise(spans))
    assert min(getattr(spent, part) for part in PARTS) >= 0
    assert spent.wall == pytest.approx(spans[-1].end if spans else 0)
    if attempts:
        assert spent.wall >= attempts[-1].last_seen - attempts[0].launched - 1e-6
