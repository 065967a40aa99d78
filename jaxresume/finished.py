"""What to tell a user who starts a finished run again with new evaluation data."""

import json
import shlex

from jaxresume.config.schema import Config
from jaxresume.data import fingerprint
from jaxresume.messages import log
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Evaluation
from jaxresume.training.task import Task, held_out


def point_to_eval(config: Config, task: Task, step: int) -> None:
    """For a launch that had no step to make. It does not evaluate a step a second time."""
    named = config.evaluation_data
    if not named or _was_evaluated_on(config, task, step):
        return
    words = [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in named.items()]
    if isinstance(config.data.eval, str) and not config.eval.sets:
        words = ["--data", config.data.eval]
    command = shlex.join(["jaxresume", "eval", config.run_dir, *words])
    log.info(f"it was not evaluated on the new evaluation data; to do that: {command}")


def _was_evaluated_on(config: Config, task: Task, step: int) -> bool:
    directory = RunDirectory(config.run_dir)
    past = next(iter(History(directory).evaluations(step, step)), None)
    if past is None or (attempt := directory.attempt(past.attempt)) is None:
        return False
    main = attempt.config.get("data", {}).get("eval")
    sets = attempt.config.get("eval", {}).get("sets", {})
    has_the_paths = config.data.eval in (None, main) and config.eval.sets.items() <= sets.items()
    return has_the_paths and not _has_other_content(task, past.evaluation)


def _has_other_content(task: Task, evaluation: Evaluation) -> bool:
    """Only a run that keeps its best steps records a digest of what it evaluates on."""
    recorded = {"": evaluation.data, **evaluation.sets}
    return any(
        recorded[name] != fingerprint.digest(source)
        for name, source in held_out(task).items()
        if recorded.get(name) and not isinstance(source, PipelineDataset)
    )
