"""Turn an evaluation in the history into a `Score`, which also names the evaluated data."""

from jaxresume.checkpoint.retention import Score
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.set_names import metric_of


def new_score(attempt: Attempt | None, evaluation: Evaluation) -> Score:
    main, paths = (attempt.eval_data, attempt.eval_sets) if attempt else (None, {})
    sets = {
        metric_of(name, ""): (evaluation.sets.get(name, ""), str(paths.get(name)))
        for name in {*evaluation.sets, *paths}
    }
    return Score(evaluation.metrics, evaluation.data, str(main), sets)
