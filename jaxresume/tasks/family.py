"""`Family`: a task function, with the functions that load and export its weights."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import Config
from jaxresume.storage.files import Path
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.huggingface import hub
from jaxresume.tasks.trained import Trained
from jaxresume.training.task import Task


@dataclass(frozen=True)
class Family:
    """A task function, with the functions that load pretrained weights and export them.

    `task.name` may name a `Family` in place of a task function.

    Attributes:
        make_task: A function of the other keys under `task`, which returns a `Task`.
        shape_keys: The arguments of `make_task` whose values come from `init_from`.
        read_shape: `(init_from) -> {key: value}`, the `shape_keys` of a pretrained model.
        load_weights: `(init_from, params, data) -> params`, the weights of a pretrained model, as
            JAX or NumPy arrays with the names and shapes of `params`. The trainer casts floats to
            the model's types, and places them. Only a new run calls it. It may delete the arrays
            of `params`, as `Pretrained` does. With `train.lora`, `params` is without the adapters.
        is_pretrained: `(init_from) -> bool`, true if `load_weights` should read `init_from`, and
            false if it is a run or a checkpoint. By default, true for a Hugging Face model.
        stand_in: `(config) -> (columns, note)`, a dummy record that `plan` uses when the data is
            not on this machine. `plan` prints `note`, unless it is None.
        export: `(folder, trained) -> None`, which writes the files of `restore --transformers`.
        new_run_defaults: Defaults for arguments of `make_task` that apply only to new runs. A run
            that began with the function's own default, or before the argument existed, keeps the
            function's default.
        export_adapters: The same as `export`, for `restore --peft`.
        takes_revisions: Whether `read_shape` and `load_weights` take `name@revision`, as
            `Pretrained` does. A name on the Hub then reaches them with its commit, and a run that
            is stopped before its first checkpoint starts from the same commit again.
        reads_tokens: Whether the task reads `tokens`. Several `.npy` files are then the shards of
            one corpus, even if the config has no `data.sequence_length`.

    Example:
        >>> family = jr.Family(make_task, shape_keys=["width"])
    """

    make_task: Callable[..., Task]
    shape_keys: Collection[str] = ()
    read_shape: Callable[[str], Mapping[str, object]] | None = None
    load_weights: Callable[[str, Tree, TaskData], Tree] | None = None
    is_pretrained: Callable[[str], bool] = hub.is_model
    stand_in: Callable[[Config], tuple[Mapping[str, object], str | None]] | None = None
    export: Callable[[Path, Trained], None] | None = None
    new_run_defaults: Mapping[str, object] = field(default_factory=dict, hash=False)
    export_adapters: Callable[[Path, Trained], None] | None = None
    takes_revisions: bool = False
    reads_tokens: bool = False
