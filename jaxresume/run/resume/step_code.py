"""The step's code as something to trace: the trainer's, or a function of the caller's own."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
from jax.stages import Traced

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused
from jaxresume.run.placing import Batch
from jaxresume.run.resume import drift, jaxpr_digest

StepFunction = Callable[[Tree, Batch], object]


@runtime_checkable
class StepCode(Protocol):
    def whole(self, state: Tree, batch: Batch, last_step: int | None) -> Traced:
        """The step as it is about to be run. It changes whenever one of the `parts` does."""

    def one_pass(self, batch: Batch) -> Batch:
        """The shapes of the rows that the user's code is given at once."""

    def parts(self, state: Tree, rows: Batch) -> dict[str, Traced]:
        """The user's code, traced for no particular mesh, under names that messages can use."""

    def traced_with(self, state: Tree) -> dict[str, str]:
        """Digests of what else decides the `parts`, under such names too."""

    def depends_on(self, setting: str) -> bool:
        """Whether a change to this setting may change the `parts`."""


def as_step_code(given: StepFunction | StepCode | None) -> StepCode | None:
    if given is None or isinstance(given, StepCode):
        return given
    if not callable(given):
        kind = type(given).__name__
        raise Refused(f"train_step must be a function of the state and a batch, not {kind}.")
    return OwnStep(given)


def shapes_of(tree: Tree) -> Tree:
    """The shapes and types alone, without the devices and weak types, which a resume may change."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


class OwnStep:
    """The `StepCode` of a user's function. If it is jitted, the first step reuses its trace."""

    def __init__(self, function: StepFunction) -> None:
        self._function = function
        self._numbers_are_static = False

    def whole(self, state: Tree, batch: Batch, last_step: int | None) -> Traced:
        try:
            try:
                return self._trace(state, batch)
            except jax.errors.JAXTypeError:
                # As in Equinox, where a module's numbers are leaves that no step traces.
                self._numbers_are_static = True
                return self._trace(state, batch)
        except Refused:
            raise
        except Exception as error:
            error.add_note(
                "Run traces train_step(state, batch) as jax.jit would, to see whether its code has "
                "changed. If your step takes other arguments, pass a lambda that calls it."
            )
            raise

    def one_pass(self, batch: Batch) -> Batch:
        return batch

    def parts(self, state: Tree, rows: Batch) -> dict[str, Traced]:
        return {"train_step": self._trace(state, rows)}

    def traced_with(self, state: Tree) -> dict[str, str]:
        described = [
            jax.typeof(leaf).dtype.name if self._is_traced(leaf) else leaf
            for leaf in leaves.named(state).values()
        ]
        return {"a type or a number in the state": jaxpr_digest.of_value(described)}

    def depends_on(self, setting: str) -> bool:
        return not drift.is_weight_key(setting)

    def _is_traced(self, leaf: object) -> bool:
        is_static = self._numbers_are_static and isinstance(leaf, int | float | complex)
        return leaves.is_data(leaf) and not is_static

    def _trace(self, state: Tree, batch: Batch) -> Traced:
        given, structure = jax.tree.flatten((state, batch))
        traced = {
            at: leaf if isinstance(leaf, jax.ShapeDtypeStruct) else _abstract(leaf)
            for at, leaf in enumerate(given)
            if isinstance(leaf, jax.ShapeDtypeStruct) or self._is_traced(leaf)
        }
        computes = False

        def step(tracers: dict[int, jax.Array]) -> list[jax.Array]:
            nonlocal computes
            filled = [tracers.get(at, leaf) for at, leaf in enumerate(given)]
            state, batch = jax.tree.unflatten(structure, filled)
            # An NNX step returns no state: it changes the one that it is given.
            results = jax.tree.leaves((self._function(state, batch), state))
            arrays = [result for result in results if isinstance(result, jax.Array)]
            computes = not set(map(id, arrays)) <= set(map(id, tracers.values()))
            return arrays

        trace = jax.jit(step).trace(traced)
        if not computes:
            raise Refused(
                "train_step returns no new array and changes none in the state, so no edit of it "
                "could be seen. Have it return the new state and the loss."
            )
        return trace


def _abstract(leaf: object) -> jax.ShapeDtypeStruct:
    """With a strong type, since a weak one may turn strong in the first step."""
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=getattr(leaf, "sharding", None))
