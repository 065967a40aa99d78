"""Parse recipes with the schedulers' own code. It runs in the environment of requirements.txt.

The argument is "skypilot" or "jobset". The input is a JSON list of texts, and the last line of the
output a list that has, for each, either what was found or an `error`.
"""

import json
import os
import sys

import yaml


def skypilot(text):
    # A client lets unknown keys of job_recovery pass. The server checks them, once it knows that
    # no plugin adds any.
    import sky
    from sky.backends import cloud_vm_ray_backend
    from sky.jobs import recovery_strategy
    from sky.server import plugins
    from sky.skylet import constants
    from sky.utils import dag_utils

    os.environ[constants.ENV_VAR_IS_SKYPILOT_SERVER] = "true"
    plugins.load_plugins(plugins.ExtensionContext())
    given = [("CONFIG", "a.yaml"), ("RUN", "gs://bucket/a")]
    task = sky.Task.from_yaml_config(yaml.safe_load(text), env_overrides=given)
    dag = dag_utils.convert_entrypoint_to_dag(task)
    dag_utils.fill_default_config_in_dag_for_job_launch(dag)
    (task,) = dag.tasks
    strategy = recovery_strategy.StrategyExecutor.make(
        "a", cloud_vm_ray_backend.CloudVmRayBackend(), task, 1, 0, None, set(), None, None
    )
    tried = [[75], [137, 75], [1], [2], [3], [137, 2], [3, 137]]
    return {
        "nodes": task.num_nodes,
        "recovers": [codes for codes in tried if strategy.should_restart_on_failure(codes)],
    }


def jobset(text):
    from kubeflow_trainer_api.models import JobsetV1alpha2FailurePolicyRule, JobsetV1alpha2JobSet

    written = yaml.safe_load(text)
    parsed = JobsetV1alpha2JobSet.from_dict(written)
    # The models drop a field that they do not know.
    if lost := set(_paths(written)) - set(_paths(parsed.to_dict())):
        raise ValueError(f"unknown fields: {sorted(lost)}")
    # They list the actions only in a description.
    actions = JobsetV1alpha2FailurePolicyRule.model_fields["action"].description
    for rule in parsed.spec.failure_policy.rules:
        if rule.action not in actions.replace(",", " ").replace(".", " ").split():
            raise ValueError(f"unknown action: {rule.action}")
    return {"nodes": parsed.spec.replicated_jobs[0].replicas}


def _paths(value, path=""):
    yield path
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(part, f"{path}/{key}")


def _try(parse, text):
    try:
        return parse(text)
    except ValueError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    parse = {"skypilot": skypilot, "jobset": jobset}[sys.argv[1]]
    print(json.dumps([_try(parse, text) for text in json.load(sys.stdin)]))
