"""Every config key, with its type and default. docs/config.md says what each one does."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from jaxresume.errors import Refused
from jaxresume.run import durations


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _seconds(value: Any) -> float:
    try:
        return durations.seconds(value, "it")
    except Refused:
        raise ValueError("must be a duration such as 30s, 10m or 1h30m") from None


def _axis(value: Any) -> Any:
    if isinstance(value, int | float) and value < 1 and value != -1:
        raise ValueError("must be a number of devices, or -1 for all that are left")
    return -1 if value is None else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Numeric = BeforeValidator(_not_a_truth_value)
Count = Annotated[int, Field(ge=1, lt=2**31), _Numeric]
Whole = Annotated[int, Field(ge=0, lt=2**31), _Numeric]
Axis = Annotated[int, BeforeValidator(_axis), _Numeric]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False), _Numeric]
Seconds = Annotated[float, BeforeValidator(_seconds)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Source = PathText | dict[str, PathText]
Format = Literal["auto", "bytes", "uint16", "uint32"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TaskConfig(Section):
    """The other keys are the arguments of the task's function."""

    model_config = ConfigDict(extra="allow")
    name: PathText


class Member(Section):
    """One source of a mixture."""

    path: Source
    weight: Rate = 1.0
    format: Format | None = None  # None takes data.format


def _kind_of_data(value: Any) -> str:
    members = value.values() if isinstance(value, dict) else ()
    return "mixture" if any(isinstance(x, dict | Member) for x in members) else "source"


TrainingData = Annotated[
    Annotated[Source, Tag("source")] | Annotated[dict[str, Member], Tag("mixture")],
    Discriminator(_kind_of_data),
]


def _one_set(value: Any) -> Any:
    if isinstance(value, list) or _kind_of_data(value) == "mixture":
        raise ValueError("must be one set of records: a path, or its columns as {x: ..., y: ...}")
    return value


class DataConfig(Section):
    train: TrainingData | None = None
    eval: Annotated[Source | None, BeforeValidator(_one_set)] = None
    batch_size: Count
    shuffle: bool = True
    tail: Literal["pad", "drop", "carry"] = "pad"
    sequence_length: Count = 128
    packing: Literal["windows", "documents"] = "windows"
    format: Format = "auto"
    prefetch: Whole = 2
    readers: Count = 1
    reader_processes: bool = False

    @property
    def paths(self) -> list[str]:
        """Those of the training data."""
        return _paths(self.train)

    @property
    def first_format(self) -> Format:
        """The format of `paths[0]`."""
        first = next(iter(self.mixture.values()), None)
        return first.format if first and first.format else self.format

    @property
    def mixture(self) -> dict[str, Member]:
        members = self.train.items() if isinstance(self.train, dict) else ()
        return {name: member for name, member in members if isinstance(member, Member)}


def _paths(data: Any) -> list[str]:
    if isinstance(data, dict):
        return [path for part in data.values() for path in _paths(part)]
    return _paths(data.path) if isinstance(data, Member) else [data] if data else []


class TrainConfig(Section):
    epochs: Count | None = None
    steps: Count | None = None
    microbatch_size: Count | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    fixed_reduction: bool = False
    deterministic: bool = True
    ema_decay: Annotated[Rate, Field(gt=0, lt=1)] | None = None
    max_skipped_steps: Count | None = 20
    max_time: Seconds | None = None
    hang_timeout: Seconds | None = None


class MeshConfig(Section):
    """-1 takes all the devices that the other axis leaves."""

    data: Axis = -1
    fsdp: Axis = 1


class OptimizerConfig(Section):
    """The other keys are the arguments of the Optax optimizer."""

    model_config = ConfigDict(extra="allow")
    name: str = "adamw"
    learning_rate: Rate = 1e-3
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    warmup_steps: Whole = 0
    decay_steps: Count | None = None
    final_learning_rate: Rate = 0.0
    clip_norm: Annotated[Rate, Field(gt=0)] | None = None
    decay_only_matrices: bool = False

    @property
    def follows_the_limit(self) -> bool:
        return self.schedule != "constant" and self.decay_steps is None


class CheckpointConfig(Section):
    every_steps: Count | None = None
    every: Seconds | None = None
    every_epochs: Count | None = 1
    keep_last: Count | None = 2
    keep_every_steps: Count | None = None
    keep_best: Whole = 0
    best_metric: str = "loss"
    best_mode: Literal["min", "max"] | None = None


class EvalConfig(Section):
    every_steps: Count | None = None
    prompt: str | None = None
    patience: Count | None = None
    min_delta: Rate = 0.0


class LogConfig(Section):
    tensorboard: bool = False
    tracker: PathText | None = None
    profile_at: Count | None = None
    profile_steps: Count = 5


class Config(Section):
    run_dir: PathText
    seed: Annotated[int, Field(ge=0, lt=2**32), _Numeric] = 0
    init_from: PathText | None = None
    task: TaskConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.train.epochs is None and self.train.steps is None:
            raise ValueError("The run needs a limit: set train.epochs or train.steps")
        if self.data.mixture and self.train.epochs:
            raise ValueError(
                "A mixture has no epochs of its own: set train.steps, not train.epochs"
            )
        if self.data.batch_size % self.microbatch_size:
            raise ValueError(
                f"train.microbatch_size {self.microbatch_size} must divide data.batch_size "
                f"{self.data.batch_size}"
            )
        if self.train.fixed_reduction and self.train.microbatch_size is None:
            raise ValueError(
                "train.fixed_reduction needs train.microbatch_size: the batch divided by the most "
                "devices that the run may use"
            )
        end, warmup = self.optimizer.decay_steps, self.optimizer.warmup_steps
        if end is not None and end <= warmup:
            raise ValueError(
                f"optimizer.decay_steps {end} counts the warm-up too, so it must exceed "
                f"optimizer.warmup_steps {warmup}"
            )
        return self

    @property
    def microbatch_size(self) -> int:
        return self.train.microbatch_size or self.data.batch_size


SECTIONS: dict[str, type[BaseModel]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
}
