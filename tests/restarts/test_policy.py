import signal

import pytest

from jaxresume.restarts.policy import End, Exit, Restart, decide
from jaxresume.supervised import Event

LOST_PEER = Exit(75, frozenset({Event.LOST_PEER}))
NOT_JOINED = Exit(1, frozenset({Event.JOIN_TIMED_OUT}))


def killed(*checkpoints):
    return Exit(-signal.SIGKILL, checkpoints=frozenset(checkpoints))


@pytest.mark.parametrize(
    ("ended", "cause"),
    [
        (killed(), "training was killed by SIGKILL"),
        (Exit(-signal.SIGABRT), "training was killed by SIGABRT"),
        (Exit(-40), "training was killed by signal 40"),
        (Exit(1), "training exited with code 1"),
        (LOST_PEER, "another host was lost"),
    ],
)
def test_what_a_rerun_may_fix_is_started_again(ended, cause):
    said = f"{cause}; restart 1 in 1s (1 of at most 3 with no new checkpoint)"
    assert decide([ended], 3) == Restart(1, said)


@pytest.mark.parametrize(
    ("ended", "code"),
    [
        *((Exit(code), code) for code in (0, 2, 3, 75)),
        (Exit(2, LOST_PEER.events), 2),
        (Exit(-signal.SIGINT), 130),
        (NOT_JOINED, 1),
    ],
)
def test_all_else_ends_with_its_own_code(ended, code):
    assert decide([ended], 3) == End(code)


def test_hosts_that_do_not_come_back_are_left_to_the_scheduler():
    assert decide([LOST_PEER, NOT_JOINED], 3).code == 75


@pytest.mark.parametrize("crash", [killed(), Exit(-signal.SIGABRT), Exit(1), LOST_PEER])
def test_giving_up_does_not_ask_a_scheduler_to_go_on(crash):
    assert decide([crash, crash], 1).code == 1


@pytest.mark.parametrize("crash", [killed(), Exit(1), LOST_PEER])
@pytest.mark.parametrize(
    ("events", "code"),
    [
        ({Event.STOP_REQUEST}, 3),
        ({Event.STOP_SIGNAL}, 75),
        ({Event.STOP_SIGNAL, Event.STOP_REQUEST}, 3),
    ],
)
def test_a_crash_does_not_undo_a_stop(crash, events, code):
    decision = decide([Exit(crash.code, crash.events | events)], 3)
    assert decision.code == code
    assert crash.cause in decision.message


def pauses(exits, limit):
    decisions = (decide(exits[: n + 1], limit) for n in range(len(exits)))
    return [getattr(decision, "pause", None) for decision in decisions]


def test_a_new_checkpoint_resets_the_count_and_the_pause():
    exits = [killed(5), killed(5), killed(5, 10), killed(5, 10), killed(10)]
    assert pauses(exits, 2) == [1, 2, 1, 2, None]
    assert "after 2 restarts in a row" in decide(exits, 2).message


def test_the_pause_is_bounded():
    assert pauses([killed()] * 8, 7) == [1, 2, 4, 8, 16, 30, 30, None]


def test_a_lower_step_is_new_and_one_that_was_seen_before_a_failed_listing_is_not():
    assert pauses([killed(20), killed(12), killed(), killed(12, 20)], 2) == [1, 1, 2, None]
