"""Open a run: look at it, check the first step, and only then write for the first time."""

from jaxresume import library_logs
from jaxresume.checkpoint.leaves import Tree
from jaxresume.run.context import AttemptContext, Opening
from jaxresume.run.resume import beginning, compiled, first_step, looking, preloading


def open_attempt(opening: Opening, state: Tree) -> AttemptContext:
    """All hosts call this together. `state` is the one that the `Run` was given."""
    opening.cleanup.enter_context(compiled.checked_cache())
    opening.cleanup.enter_context(library_logs.quiet_orbax())
    compiled.use_one_cache_or_none()
    compiled.keep_small_programs()
    opening.cleanup.enter_context(preloading.for_run(opening.directory.path))

    found = looking.look(opening, state)
    checked = first_step.check(opening, found)
    return beginning.begin(opening, found, checked)
