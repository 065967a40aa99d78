"""A mistake in an exchange between hosts shows on one host, and is named on many."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxresume as jr
from jaxresume import hosts
from tests.support.hosts import start_script


def test_an_exchange_inside_another_fails_on_one_host_too():
    with pytest.raises(RuntimeError, match="'inner' is made inside 'outer'"):
        hosts.on_first("outer", lambda: hosts.gather("inner", 1))
    assert hosts.gather("the next one", 1) == [1]


def test_a_background_thread_makes_no_exchange_but_a_programs_own_thread_may():
    with ThreadPoolExecutor(1, "jaxresume-save") as ours, ThreadPoolExecutor(1) as theirs:
        assert theirs.submit(hosts.gather, "digests", 1).result() == [1]
        with pytest.raises(RuntimeError, match="'digests' is made on jaxresume-save"):
            ours.submit(hosts.gather, "digests", 1).result()


@pytest.mark.process
def test_hosts_that_are_out_of_step_name_both_sides(processes, loopback_only):
    for host in start_script(processes, loopback_only, 2, "tests.hosts.test_exchanges").ends(1):
        assert "host 0 is at 'saving', and host 1 is at 'pruning'" in host.err


if __name__ == "__main__":
    jr.connect(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    hosts.gather("saving" if hosts.is_first() else "pruning", None)
