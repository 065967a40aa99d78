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
from jaxresume.storage.documents import Document
from jaxresume.training.task import Task, held_out


def point_to_eval(config: Config, task: Task, step: int) -> None:
    """Log the `eval` command to type, if `step` was not evaluated on the config's data.

    A launch of a finished run calls this, since it does not evaluate the last step again.
    """
    named = config.evaluation_data
    if not named:
        return
    earlier, evaluation = _evaluated_on(RunDirectory(config.run_dir), step)
    if evaluation and named.items() <= earlier.items() and not _has_other_content(task, evaluation):
        return
    words = [f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in named.items()]
    # `eval` would also read the sets that the config no longer has, and their files may be gone.
    words += [f"{key}=null" for key in earlier if key not in named]
    if isinstance(config.data.eval, str) and not config.eval.sets:
        words = ["--data", config.data.eval]
    command = shlex.join(["jaxresume", "eval", config.run_dir, *words])
    log.info(f"the run was not evaluated on the new evaluation data; to do that: {command}")


def _evaluated_on(directory: RunDirectory, step: int) -> tuple[Document, Evaluation | None]:
    """The data of the step's evaluation, as `Config.evaluation_data` gives it, and its result."""
    past = next(iter(History(directory).evaluations(step, step)), None)
    if past is None or (attempt := directory.attempt(past.attempt)) is None:
        return {}, None
    main = {"data.eval": attempt.eval_data} if attempt.eval_data else {}
    named = {f"eval.sets.{name}": source for name, source in attempt.eval_sets.items()}
    return main | named, past.evaluation


def _has_other_content(task: Task, evaluation: Evaluation) -> bool:
    """Whether the content of a set has changed since `evaluation`."""
    # Only a run with `keep_best` records these digests.
    recorded = {"": evaluation.data, **evaluation.sets}
    return any(
        recorded[name] != fingerprint.digest(source)
        for name, source in held_out(task).items()
        if recorded.get(name) and not isinstance(source, PipelineDataset)
    )
