"""Each recipe's shell command trains for real, with the variables that its scheduler would set."""

import json
import os
import re
import shlex
import signal
import sys

import pytest
from ruamel.yaml import YAML

from tests.support.runs import ROOT, assert_same_run, ending, steps
from tests.tpu.cloud import Script, write_program

pytestmark = pytest.mark.process

SKYPILOT, JOBSET = (
    YAML(typ="safe").load(ROOT / f"examples/{x}.yaml") for x in ("skypilot", "jobset")
)
REAL = f'exec {shlex.quote(sys.executable)} -m jaxresume "$@"'
JOB = JOBSET["spec"]["replicatedJobs"][0]["template"]["spec"]


def skypilot(count, number, cloud="Kubernetes"):
    return ["bash", "-c", SKYPILOT["run"]], {
        **SKYPILOT["envs"],
        "SKYPILOT_CLUSTER_INFO": json.dumps({"cluster_name": "a", "cloud": cloud}),
        "SKYPILOT_NODE_IPS": "\n".join(f"127.0.0.{n + 1}" for n in range(count)),
        "SKYPILOT_NUM_NODES": str(count),
        "SKYPILOT_NODE_RANK": str(number),
    }


def jobset(count, number, notice=""):
    """With `notice=None` it keeps the notice of the recipe, which real training must not get."""
    (container,) = JOB["template"]["spec"]["containers"]
    given = {"coordinator": "localhost", "replicatedjob-replicas": count, "job-index": number}
    fields = {f"metadata.annotations['jobset.sigs.k8s.io/{k}']": str(v) for k, v in given.items()}
    variables = {
        x["name"]: x["value"] if "value" in x else fields[x["valueFrom"]["fieldRef"]["fieldPath"]]
        for x in container["env"]
    }
    return container["command"], variables if notice is None else {**variables, "NOTICE": notice}


@pytest.fixture
def start(tmp_path, run_dir, loopback_only):
    started = []

    def start(node, program=REAL, **given):
        command, variables = node
        write_program(tmp_path / "bin/jaxresume", program)
        env = {
            "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
            **dict.fromkeys(("HOME", "CLOUD"), str(tmp_path)),
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": str(ROOT),
            **variables,
            "RUN": str(run_dir),
            **given,
        }
        started.append(Script([*loopback_only, *command], env, tmp_path))
        return started[-1]

    yield start
    for script in started:
        script.close()


@pytest.mark.full
@pytest.mark.parametrize("recipe", [skypilot, jobset])
def test_one_node_finishes_with_its_cache_in_the_run(start, recipe, job, run_dir):
    start(recipe(1, 0), CONFIG=job.config).ends(0)
    assert_same_run(run_dir, job.baseline)
    assert os.listdir(run_dir / "compilation-cache")
    start(recipe(1, 0), CONFIG=job.config, OVERRIDES="seed=9").ends(2)


@pytest.mark.full
@pytest.mark.parametrize("recipe", [skypilot, jobset])
def test_two_nodes_find_each_other_and_both_save_at_a_signal_to_one(start, recipe, job, run_dir):
    given = {"CONFIG": job.config, "OVERRIDES": "train.epochs=1000000"}
    first, second = (start(recipe(2, number), **given) for number in range(2))
    second.until(lambda: steps(run_dir)).popen.send_signal(signal.SIGTERM)
    first.ends(75), second.ends(75)
    assert (ending(run_dir, 1)["reason"], ending(run_dir, 1)["step"]) == (
        "SIGTERM",
        steps(run_dir)[-1],
    )


@pytest.mark.full
def test_a_pod_saves_at_its_notice(start, job, run_dir, tmp_path):
    node = jobset(1, 0, notice=f"file:{tmp_path}/going")
    pod = start(node, CONFIG=job.config, OVERRIDES="train.epochs=1000000")
    pod.until(lambda: steps(run_dir))
    (tmp_path / "going").touch()
    pod.ends(75)
    assert ending(run_dir, 1)["reason"] == "notice"


@pytest.mark.parametrize(
    ("node", "notices"),
    [
        (skypilot(1, 0, "GCP"), ["gce"]),
        (skypilot(1, 0, "AWS"), ["aws"]),
        (skypilot(1, 0, "Azure"), ["azure"]),
        (skypilot(1, 0), []),
        (jobset(1, 0, notice=None), ["gce"]),
        (jobset(1, 0), []),
    ],
)
def test_the_notice_follows_the_cloud_and_the_users_values_win(start, node, notices):
    own = {"CONFIG": "a", "JAX_COMPILATION_CACHE_DIR": "mine", "OVERRIDES": "--restarts=9 b*"}
    words = start(node, 'echo "$JAX_COMPILATION_CACHE_DIR" "$@"', **own).ends(0).out.split()
    assert [x.removeprefix("train.notice=") for x in words if "train.notice=" in x] == notices
    assert (words[0], words[-2:]) == ("mine", ["--restarts=9", "b*"])


def jobset_action(code, disrupted):
    """The recipe's rules, applied as the controllers of Jobs and JobSets apply them."""
    reason, message = "BackoffLimitExceeded", "Job has reached the specified backoff limit"
    for rule in reversed(JOB["podFailurePolicy"]["rules"]):
        if code in rule.get("onExitCodes", {}).get("values", ()):
            message = f"Container train for pod a/b failed with exit code {code} matching FailJob"
            reason = "PodFailurePolicy"
        elif disrupted and "onPodConditions" in rule:
            reason, message = "PodFailurePolicy", "Pod a/b has condition DisruptionTarget matching"
    for rule in JOBSET["spec"]["failurePolicy"]["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if reason in rule["onJobFailureReasons"] and any(re.search(x, message) for x in patterns):
            return rule["action"]
    return "RestartJobSet"


def test_the_jobset_restarts_for_free_after_a_preemption_and_never_after_2_or_3():
    free = "RestartJobSetAndIgnoreMaxRestarts"
    assert {jobset_action(code, lost) for code in (2, 3) for lost in (False, True)} == {
        "FailJobSet"
    }
    assert jobset_action(75, False) == jobset_action(75, True) == jobset_action(137, True) == free
    assert jobset_action(1, False) == jobset_action(137, False) == "RestartJobSet"
