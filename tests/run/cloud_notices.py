"""The clouds' notices, against mocks. test_notices.py runs these where there is only loopback."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import threading
import time

import pytest

import jaxresume as jr
from jaxresume.run.control.notices import metadata
from jaxresume.run.control.notices.listener import listening
from jaxresume.run.control.notices.source import NoAnswer
from jaxresume.run.directory.attempts import RunDirectory
from tests.support.loops import loop, make_stream
from tests.support.metadata import CLOUDS, VARIABLES, is_isolated
from tests.support.runs import ending, steps

each_cloud = pytest.mark.parametrize("name", CLOUDS)


@pytest.fixture(autouse=True)
def start(monkeypatch):
    """Starts a cloud's mock. The others' addresses, and every proxy's, are a closed port."""
    assert is_isolated(), "run these through test_notices.py"
    for variable in (*VARIABLES.values(), "http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    with contextlib.ExitStack() as stack:

        def start(name):
            cloud = stack.enter_context(contextlib.closing(CLOUDS[name]()))
            for variable, value in cloud.env.items():
                monkeypatch.setenv(variable, value)
            return cloud

        yield start


def sources(name):
    return importlib.import_module(f"jaxresume.run.control.notices.{name}").sources()


@each_cloud
def test_a_notice_saves_and_stops_the_run(start, run_dir, name):
    cloud = start(name)

    def each(run):
        if run.step == 2:
            cloud.preempt()
        time.sleep(0.01)

    with pytest.raises(jr.Preempted) as stop:
        loop(run_dir, make_stream(epochs=2000), each=each, notice=name, every_epochs=None)
    end = ending(run_dir, 1)
    assert (stop.value.reason, end["outcome"], end["reason"]) == ("notice", "preempted", "notice")
    assert steps(run_dir) == [end["step"]]
    assert end["step"] >= 2


def test_gce_waits_for_a_change_and_misses_none_between_two_requests(start):
    cloud = start("gce")
    preempted, maintenance = sources("gce")
    assert (preempted.look(), maintenance.look()) == (None, None)
    cloud.set("maintenance-event", "MIGRATE_ON_HOST_MAINTENANCE")
    assert maintenance.look() is None
    cloud.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
    assert "maintenance" in maintenance.look()
    threading.Timer(0.1, cloud.preempt).start()
    assert "preempting" in preempted.look()
    assert [query.get("last_etag") for _, path, query in cloud.requests if "pre" in path] == [
        None,
        "1",
    ]


def test_aws_keeps_its_token_until_it_is_old_or_refused(start):
    cloud = start("aws")
    (source,) = sources("aws")
    assert (source.look(), source.look(), len(cloud.tokens)) == (None, None, 1)
    cloud.tokens, cloud.longest_token = {}, 1
    assert (source.look(), cloud.refusals) == (None, 1)
    time.sleep(1)
    for cloud.action in ("stop", "hibernate", "terminate"):
        assert source.look() == f"EC2 will {cloud.action} this instance"
    assert cloud.refusals == 1


@pytest.mark.parametrize(
    ("event", "stops"),
    [
        (("Preempt",), True),
        (("Preempt", None), True),
        (("Preempt", 30, ["trainers_10", "trainers_2"]), False),
        (("Terminate", 300, ["trainers_0", "Trainers_1"]), True),
        (("Reboot", 900), True),
        (("Redeploy", 600), True),
        (("Redeploy", 7 * 86400), False),
        (("Reboot", None), False),
        (("Freeze", 900), False),
    ],
)
def test_azure_stops_only_for_what_takes_this_vm_away(start, event, stops):
    cloud = start("azure")
    (source,) = sources("azure")
    cloud.schedule("Freeze")
    assert source.look() is None
    cloud.schedule(*event)
    assert bool(source.look()) == stops
    assert {method for method, _, _ in cloud.requests} == {"GET"}


OK = b"HTTP/1.0 200 OK\r\n\r\n"
NONSENSE = [
    b"",
    b"\xff\x00 no HTTP",
    b"HTTP/1.0 503 Busy\r\n\r\nTRUE",
    b"HTTP/1.0 302 Found\r\nLocation: http://127.0.0.1:1/\r\n\r\n",
    b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nTRU",
    OK,
    OK + b"<html>Sign in to this network</html>",
    OK + b"\xff\xfe",
    OK + b"[" * 100_000,
    OK + b"x" * 2**21,
    OK + json.dumps({"action": ["stop"], "Events": [7]}).encode(),
    OK + json.dumps({"action": "none", "Events": [{"Resources": [None]}]}).encode(),
]


@each_cloud
def test_nonsense_is_never_a_notice_and_the_next_try_works(start, name):
    cloud = start(name)
    for fault in NONSENSE:
        new, known = sources(name)[0], sources(name)[0]
        cloud.fault = None
        assert known.look() is None
        cloud.fault = fault
        for source in (new, known):
            with pytest.raises(NoAnswer):
                source.look()
    cloud.fault = None
    cloud.preempt()
    assert new.look()
    assert known.look()


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_a_slow_answer_is_given_up_on(start, fault):
    cloud = start("gce")
    cloud.fault = fault
    with pytest.raises(NoAnswer):
        metadata.Server(VARIABLES["gce"], cloud.address).ask("/", {}, timeout=0.1)


def test_a_failing_server_gives_one_warning_and_is_heard_later(start, run_dir, caplog):
    cloud, heard = start("gce"), threading.Event()
    cloud.fault = OK
    with listening("gce", RunDirectory(run_dir), heard.set):
        cloud.wait_for_requests(4)
        assert not heard.is_set()
        cloud.fault = None
        cloud.preempt()
        assert heard.wait(60)
    assert caplog.text.count("may go unheard") == 1


@each_cloud
def test_a_server_that_is_down_does_not_stop_the_run(run_dir, caplog, name):
    def each(_):
        deadline = time.monotonic() + 60
        while "127.0.0.1:1" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    assert loop(run_dir, each=each, notice=name, steps=2).step == 2
    assert caplog.text.count("may go unheard") == 1


def test_a_server_that_hangs_does_not_hold_up_the_exit(start, run_dir):
    cloud = start("azure")
    original, asked = cloud.answer, threading.Event()

    def answer(method, path, *rest):
        if "scheduledevents" in path:  # This request has over two minutes.
            asked.set()
            threading.Event().wait()
        return original(method, path, *rest)

    cloud.answer = answer
    script = (
        "from tests.support.loops import loop\n"
        f"loop({str(run_dir)!r}, notice='azure', steps=1, each=lambda _: input())"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ) as process:
        try:
            assert asked.wait(100)
            process.communicate(b"\n", timeout=100)
        finally:
            process.kill()
    assert process.returncode == 0


@pytest.mark.parametrize("address", ["127.0.0.1:port", "https://127.0.0.1:1", "http://"])
def test_an_address_that_is_none_is_refused(run_dir, monkeypatch, address):
    monkeypatch.setenv("GCE_METADATA_HOST", address)
    with pytest.raises(jr.Refused, match="GCE_METADATA_HOST must be the address"):
        loop(run_dir, notice="gce")
    assert not run_dir.exists()


def test_aws_is_refused_where_its_server_is_switched_off(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv(VARIABLES["aws"], "")
    with pytest.raises(jr.Refused, match="AWS_EC2_METADATA_DISABLED forbids"):
        sources("aws")  # Making a source sends nothing.


def test_no_server_is_asked_unless_the_notice_is_set(start, run_dir):
    clouds = [start(name) for name in CLOUDS]
    loop(run_dir, steps=2, every="auto", notice_time="1m")
    assert [cloud.requests for cloud in clouds] == [[], [], []]
