"""What launch.sh decides. The scripts are all real; the cloud and the training are stand-ins."""

import os
import re
import shlex
import shutil
import signal
import sys

import pytest

from tests.support.bucket import until
from tests.support.runs import ROOT
from tests.tpu import api, gcloud
from tests.tpu.cloud import RUN, ZONE, write_program

pytestmark = pytest.mark.process


def by_worker(*scripts):
    cases = "".join(f"{number}) {text} ;; " for number, text in enumerate(scripts))
    return f"case $WORKER_NUMBER in {cases}esac"


def training(cloud, *arguments, **options):
    launcher = cloud.launch(*arguments, **options)
    return launcher.until(lambda: "[w0] training" in launcher.out)


@pytest.mark.parametrize(
    ("workers", "code"),
    [
        (["exit 0", "sleep 0.3; exit 0"], 0),
        (["exit 75", "exit 3"], 3),
        (["kill -KILL $$", "exit 2"], 2),
        pytest.param(["exit 2", "hold"], 2, marks=pytest.mark.full),
    ],
)
def test_a_final_exit_code_ends_the_launch_and_the_tpu(cloud, workers, code):
    cloud.attempts_do(f"echo said by $WORKER_NUMBER >&2; {by_worker(*workers)}")
    out = cloud.launch(hosts=2).ends(code).out
    assert out.count("[w0] said by 0\n") == out.count("[w1] said by 1\n") == 1
    assert cloud.started() == ["1-0", "1-1"]
    assert cloud.is_empty()


@pytest.mark.full
def test_a_worker_that_hangs_is_killed_before_the_next_attempt(cloud):
    hang = 'exec 7>"$HOME/chips"; flock 7; hold'
    cloud.attempts_do(by_worker("exit 0", hang), 'flock --nonblock "$HOME/chips" true || exit 2')
    cloud.launch(hosts=2).ends(0)
    assert cloud.started() == ["1-0", "1-1", "2-0", "2-1"]


def test_it_goes_on_while_checkpoints_advance_and_gives_up_when_they_do_not(cloud):
    killed_with_its_supervisor = "save 10; kill -KILL 0"
    cloud.attempts_do("exit 1", "save 9; exit 75", killed_with_its_supervisor, "exit 1", "exit 75")
    assert "2 attempts in a row saved nothing" in cloud.launch("--retries=1").ends(1).err
    assert len(cloud.started()) == 5
    assert len(cloud.calls("create")) == 1
    assert cloud.is_empty()


def test_a_failed_installation_is_retried_and_an_old_checkpoint_is_no_progress(cloud):
    (cloud.root / "no-packages").touch()
    (cloud.root / "objects").write_text("runs/a/checkpoints/7/manifest.json\n")
    assert cloud.launch("--retries=1").ends(1).out.count("no solution found") == 2
    assert cloud.is_empty()


def test_a_preemption_is_no_failure_and_its_signal_reaches_training(cloud):
    show = 'echo "is $JAXRESUME_MACHINE after [$JAXRESUME_DELETED_MACHINES]"'
    cloud.attempts_do(
        f"trap 'save 4; exit 75' TERM; {show}; echo training; hold",
        f'{show}; echo "$JAX_COMPILATION_CACHE_DIR"',
    )
    launcher = training(cloud, "--retries=0", poll=0.2)
    cloud.preempt(notice=True)
    assert "checkpoints/4/" in (cloud.root / "objects").read_text()
    (cloud.root / "objects").write_text("")
    launcher.ends(0)
    assert len(cloud.calls("create")) == 2
    assert cloud.is_empty()
    (first, none), (second, deleted) = re.findall(r"is (\S+) after \[(.*)\]", launcher.out)
    assert (none, deleted) == ("", first)
    assert second != first
    assert f"[w0] {RUN}/compilation-cache\n" in launcher.out


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("preempted", "TRUE"),
        pytest.param("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE", marks=pytest.mark.full),
    ],
)
def test_an_exit_at_the_clouds_notice_is_no_failure(cloud, key, value):
    write_program(cloud.root / "worker-bin/curl", f"[[ ${{!#}} == */{key} ]] && echo {value}")
    cloud.attempts_do("exit 75", "exit 0")
    assert "about to take" in cloud.launch("--retries=0").ends(0).err


def test_it_does_not_retry_what_training_has_given_up_on(cloud):
    real = f"PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.quote(sys.executable)}"
    cloud.attempts_do(f'{real} -m tests.restarts.scripted none.yaml 1 "1/0" "1/0"')
    launcher = cloud.launch("--retries=1").ends(1)
    assert "used up its restarts" in launcher.err
    assert cloud.started() == ["1-0"]
    assert cloud.is_empty()


def test_types_and_zones_are_tried_in_order(cloud):
    cloud.set(fates=["no capacity", "refused", "refused", "no capacity", "answer lost"])
    cloud.attempts_do("exit 0")
    err = cloud.launch("--type", "v6e-4", "--zone", "us-east5-b").ends(0).err
    keys = ("accelerator-type", "runtime-version", "zone", "valid-until-duration")
    assert [tuple(flags[key] for key in keys) for flags in cloud.calls("create")] == [
        ("v5litepod-8", "v2-alpha-tpuv5-lite", ZONE, "15m"),
        ("v5litepod-8", "v2-alpha-tpuv5-lite", "us-east5-b", "15m"),
        ("v6e-4", "v2-alpha-tpuv6e", ZONE, "15m"),
        ("v6e-4", "v2-alpha-tpuv6e", "us-east5-b", "15m"),
        ("v5litepod-8", "v2-alpha-tpuv5-lite", ZONE, "15m"),
    ]
    assert "There is no more capacity" in err
    assert cloud.is_empty()


def test_a_first_round_of_refusals_ends_it(cloud):
    cloud.set(fates=["refused"])
    assert "Quota exceeded" in cloud.launch().ends(1).err
    assert len(cloud.calls("create")) == 1


def test_ctrl_c_leaves_training_running_and_the_same_command_attaches(cloud):
    cloud.attempts_do("echo training; hold; echo done")
    assert "left running" in training(cloud).send(signal.SIGINT).ends(75).err
    assert "[w0] training" in cloud.run("logs.sh", RUN, "--zone", ZONE).ends(0).out
    again = cloud.launch(run=f"{RUN}/")
    again.until(lambda: "attempt 1 is running" in again.err)
    cloud.let_go()
    assert again.ends(0).out == "[w0] done\n"
    assert (len(cloud.calls("create")), cloud.started()) == (1, ["1-0"])
    assert cloud.is_empty()
    assert "no active TPU" in cloud.run("logs.sh", RUN, "--zone", ZONE).ends(1).err


def test_ctrl_c_in_the_queue_withdraws_the_request(cloud):
    cloud.set(fates=["queued"])
    launcher = cloud.launch()
    launcher.until(lambda: "WAITING_FOR_RESOURCES" in launcher.err).send(signal.SIGINT).ends(75)
    assert cloud.is_empty()


def test_a_tpu_that_no_launcher_comes_back_to_deletes_itself(cloud):
    cloud.attempts_do("echo training; hold")
    training(cloud, "--idle=1s").send(signal.SIGKILL).ends(-signal.SIGKILL)
    cloud.let_go()
    until(cloud.is_empty)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
@pytest.mark.parametrize(
    ("flags", "project"),
    [([], "its-own"), pytest.param(["--project=p"], "p", marks=pytest.mark.full)],
)
def test_it_deletes_itself_with_a_gcloud_that_is_too_old(
    cloud, processes, loopback_only, tmp_path, flags, project
):
    server = processes.python(api.__file__, tmp_path / "asked", prefix=loopback_only)
    address = f"127.0.0.1:{int(server.until(lambda: server.out).out)}"
    env = {
        **dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy")),
        "GCE_METADATA_HOST": address,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{address}/",
    }
    (cloud.root / "worker-bin/curl").unlink()
    write_program(cloud.root / "worker-bin/gcloud", "echo 'Invalid choice' >&2; exit 2")
    cloud.attempts_do("echo training; hold")
    launcher = training(cloud, "--idle=1s", *flags, prefix=loopback_only, env=env)
    launcher.send(signal.SIGKILL).ends(-signal.SIGKILL)
    cloud.let_go()

    server.until(lambda: '"DELETE ' in server.err)
    name = cloud.calls("create")[0]["node-id"]
    resource = f"projects/{project}/locations/{ZONE}/queuedResources/{name}"
    assert f'"DELETE /v2/{resource}?force=true ' in server.err
    assert "deletion by Bearer t0.k-en\n" in server.err


def test_a_deletion_of_itself_that_fails_is_tried_again(cloud):
    cloud.attempts_do("echo training; hold")
    training(cloud, "--idle=1s").send(signal.SIGKILL).ends(-signal.SIGKILL)
    cloud.set(outages={"delete": 1})
    cloud.let_go()
    until(cloud.is_empty)
    assert len(cloud.calls("delete")) == 2


@pytest.mark.full
def test_the_idle_timer_of_one_attempt_spares_the_next(cloud):
    cloud.attempts_do("exit 75", "sleep 6")
    cloud.launch("--idle=5s", poll=0.3).ends(0)
    assert ["async" in flags for flags in cloud.calls("delete")] == [False]


def test_a_start_that_missed_a_worker_is_completed(cloud):
    cloud.set(cut=[1])
    cloud.attempts_do(by_worker("hold", 'touch "$CLOUD/go"'))
    assert "Connection timed out" in cloud.launch(hosts=2).ends(0).err
    assert cloud.started() == ["1-0", "1-1"]


def test_an_outage_is_not_taken_for_a_preemption(cloud):
    cloud.attempts_do("echo training; hold; save 1")
    launcher = training(cloud, "--retries=0", poll=0.02)
    (cloud.root / "objects").write_text("runs/a/checkpoints/1/manifest.json\n")
    cloud.set(outages={"show": 12, "ssh": 12, "delete": 2})
    cloud.let_go()
    launcher.ends(0)
    assert (len(cloud.calls("create")), cloud.started()) == (1, ["1-0"])
    assert cloud.is_empty()


def test_a_tpu_that_cannot_be_reached_is_replaced(cloud):
    cloud.set(outages={"ssh": 10})
    cloud.attempts_do("exit 0")
    cloud.launch(poll=0.02).ends(0)
    assert len(cloud.calls("create")) == 2
    assert cloud.is_empty()


@pytest.mark.parametrize("command", ["show", "objects"])
def test_nothing_is_requested_unless_the_zone_and_the_bucket_can_be_listed(cloud, command):
    cloud.set(outages={command: 1})
    assert "Cannot list" in cloud.launch().ends(1).err
    assert not cloud.calls("create")


@pytest.mark.full
def test_a_tpu_that_cannot_be_deleted_is_no_success(cloud):
    cloud.set(outages={"delete": 100})
    cloud.attempts_do("exit 0")
    err = cloud.launch(poll=0.01).ends(1).err
    assert "MAY STILL COST MONEY. Delete it with: gcloud compute tpus" in err


@pytest.mark.parametrize("labels", [{}, {"jaxresume_owner": "bob"}])
def test_a_tpu_that_it_did_not_make_is_left_alone(cloud, labels):
    name = cloud.launch("--dry-run").ends(0).out.split("--node-id=")[1].split()[0]
    theirs = {"resource": gcloud.resource(name, ZONE, "SUSPENDED", labels), "ahead": []}
    cloud.set(tpus={f"{ZONE}/{name}": theirs})
    for script in (cloud.launch(), cloud.run("teardown.sh", RUN, "--zone", ZONE)):
        assert "left alone" in script.ends(2).err
    assert cloud.calls("delete") == cloud.calls("create") == cloud.calls("ssh") == []


@pytest.mark.parametrize("fate", ["granted", "queued"])
def test_teardown_ends_the_launcher_too_and_spares_other_runs(cloud, fate):
    cloud.set(fates=[fate])
    cloud.attempts_do("echo training; hold")
    launcher = cloud.launch()
    launcher.until(
        lambda: "training" in launcher.out if fate == "granted" else "WAIT" in launcher.err
    )
    cloud.run("teardown.sh", "gs://other/runs/a", "--zone", ZONE).ends(0)
    assert not cloud.calls("delete")
    cloud.run("teardown.sh", RUN, "--zone", "us-east5-b", "--zone", ZONE).ends(0)
    launcher.ends(3)
    assert len(cloud.calls("create")) == 1
    assert cloud.is_empty()


def test_a_deletion_that_is_under_way_is_not_taken_for_a_preemption(cloud):
    cloud.attempts_do("echo training; hold")
    launcher = training(cloud)
    cloud.enter("SUSPENDED", initiator="USER")
    launcher.ends(3)
    assert cloud.is_empty()
