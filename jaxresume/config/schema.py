"""Every config key, with its type, its default, its rule at a resume and its description.

After a change here, `python -m tests.config.tables` writes the tables in the docs again.
"""

import os
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from jaxresume.data import ramp
from jaxresume.errors import Refused
from jaxresume.run import durations, set_names
from jaxresume.run.control.notices import names as notices
from jaxresume.run.recovery.policy import OnSpike
from jaxresume.storage import cache


@dataclass(frozen=True)
class AtResume:
    """Whether a key may change once the run has a checkpoint. Every key has one of these."""

    rule: Literal["free", "consent", "never"]
    note: str = ""  # for the docs


@dataclass(frozen=True)
class ToRun:
    """The trainer hands this key to `Run`, as `keyword` or else under its own name."""

    keyword: str = ""


FREE, CONSENT, NEVER = AtResume("free"), AtResume("consent"), AtResume("never")
_LIMIT = AtResume("consent", "free with `constant`, with `decay_steps`, or before the cooldown")
_AHEAD = AtResume("consent", "free before the cooldown of `wsd`")
_CONTENT = AtResume("never", "its content; the path is free")
_SAME_RECORDS = AtResume("free", "if the records stay the same")
# `Run` checks the rule of a key with this mark on the stream, so it is not among the settings.
IN_STREAM = "in the stream"


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _seconds(value: durations.Duration) -> float:
    try:
        return durations.seconds(value, "it")
    except Refused:
        raise ValueError("must be a duration such as 30s, 10m or 1h30m") from None


def _interval(value: durations.Duration | None) -> float | str | None:
    try:
        return None if value is None else durations.seconds_or_auto(value, "it")
    except Refused:
        raise ValueError("must be a duration such as 30s, 10m or 1h30m, or auto") from None


def _notice(value: object) -> object:
    if value is not None and not notices.is_notice(value):
        raise ValueError(f"must be {notices.CHOICES}")
    return value


def _size(value: object) -> int | None:
    try:
        return cache.parse_limit(value, "it")
    except Refused:
        raise ValueError("must be a size such as 20GB or 500MiB, or 0") from None


def _axis(value: object) -> object:
    if isinstance(value, int | float) and value < 1 and value != -1:
        raise ValueError("must be a number of devices, or -1 for all that are left")
    return -1 if value is None else value


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Numeric = BeforeValidator(_not_a_truth_value)
Count = Annotated[int, Field(ge=1, lt=2**31), _Numeric]
Whole = Annotated[int, Field(ge=0, lt=2**31), _Numeric]
Axis = Annotated[int, BeforeValidator(_axis), _Numeric]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False), _Numeric]
Seconds = Annotated[float, BeforeValidator(_seconds)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Source = PathText | dict[str, PathText]
Format = Literal["auto", "bytes", "uint16", "uint32", "images"]


class Section(BaseModel):
    # Pydantic could read the keys' docstrings too, but it would parse this file at every launch.
    model_config = ConfigDict(extra="forbid", frozen=True)


class TaskConfig(Section):
    """The other keys are the arguments of the task's function."""

    model_config = ConfigDict(extra="allow")
    name: Annotated[PathText, CONSENT]
    """[`mlp`, `resnet`, `gpt`, `llama`](models.md), `my_file.py:function` or
    `package.module:function`. Other keys under `task` are its arguments."""


class Member(Section):
    """One source of a mixture."""

    path: Annotated[Source, _CONTENT, IN_STREAM]
    """The data of one source of a mixture."""
    weight: Annotated[Rate, CONSENT, IN_STREAM] = 1.0
    """That source's share of the examples, relative to the other weights."""
    format: Annotated[Format | None, _SAME_RECORDS] = None
    """That source's format; by default `data.format`."""


def _kind_of_data(value: object) -> str:
    members = value.values() if isinstance(value, dict) else ()
    return "mixture" if any(isinstance(x, dict | Member) for x in members) else "source"


TrainingData = Annotated[
    Annotated[Source, Tag("source")] | Annotated[dict[str, Member], Tag("mixture")],
    Discriminator(_kind_of_data),
]


def _no_list(value: object) -> object:
    if isinstance(value, list | tuple):
        raise ValueError(
            "must be one path (for several files, their folder or a glob: train_*.bin)"
        )
    return value


def _one_set(value: object) -> object:
    if isinstance(value, list) or _kind_of_data(value) == "mixture":
        raise ValueError(
            "must be one set of records (several go under eval.sets, each with its name): a path, "
            "a glob, or its columns as {x: ..., y: ...}"
        )
    return value


def _sides(value: object) -> object:
    sides = value if isinstance(value, list | tuple) and len(value) == 2 else [value]
    if value is not None and not all(type(side) is int and side > 0 for side in sides):
        raise ValueError("must be a side in pixels, such as 64, or [height, width]")
    return value


def _sizes_by_step(value: object) -> dict[int, int] | None:
    return None if value is None else ramp.sizes_by_step(value) or None


class DataConfig(Section):
    train: Annotated[TrainingData | None, BeforeValidator(_no_list), _CONTENT, IN_STREAM] = None
    """The training [data](data.md)."""
    eval: Annotated[Source | None, BeforeValidator(_one_set), FREE] = None
    """The evaluation [data](data.md)."""
    batch_size: Annotated[Count, CONSENT, IN_STREAM]
    """Examples in a step, over all devices."""
    batch_ramp: Annotated[
        dict[int, int] | None, BeforeValidator(_sizes_by_step), CONSENT, IN_STREAM
    ] = None
    """[The batch size from each step on](batches.md#a-batch-ramp), such as `{1: 64, 1001: 128}`.
    `data.batch_size` is the last size, and may then be left out."""
    shuffle: Annotated[bool, NEVER, IN_STREAM] = True
    """Read each epoch in a new order."""
    tail: Annotated[Literal["pad", "drop", "carry"], NEVER, IN_STREAM] = "pad"
    """An epoch's last short batch: `pad` fills it with masked records, `drop` leaves it out,
    `carry` fills it from the next epoch."""
    sequence_length: Annotated[Count, NEVER] = 128
    """Inputs in a record cut from text or flat tokens."""
    packing: Annotated[Literal["windows", "masked_windows", "documents"], NEVER] = "windows"
    """For data with documents: or `masked_windows`, in which attention stops at document ends, or
    whole [`documents`](tokens.md#packing). A chat store needs none."""
    format: Annotated[Format, _SAME_RECORDS] = "auto"
    """What files without a header hold: `bytes`, token ids as `uint16` or `uint32`, or `images`.
    `auto` knows [most files](data.md#formats) by their content. A mixture's source may have its own
    `format`."""
    image_size: Annotated[int | tuple[int, int] | None, BeforeValidator(_sides), _SAME_RECORDS] = (
        None
    )
    """A side, or `[height, width]`, to which [images](data.md#images) are scaled and cropped."""
    bad_images: Annotated[Literal["stop", "blank"], FREE] = "stop"
    """An image that cannot be decoded ends the run, or with `blank` is read as a black one."""
    prefetch: Annotated[Whole, FREE] = 2
    """Batches read ahead."""
    readers: Annotated[Count, FREE] = 1
    """Threads that share the records of a batch, for slow sources and transforms."""
    reader_processes: Annotated[bool, FREE] = False
    """Makes the [readers](data.md#readers) processes."""
    cache_limit: Annotated[int | None, BeforeValidator(_size), FREE] = None
    """The most local disk that [copies of bucket data](data.md#copies) may take, such as
    `20GB`; by default half of what is free. `0` reads in place."""

    @model_validator(mode="before")
    @classmethod
    def _batch_size_from_the_ramp(cls, given: object) -> object:
        if not isinstance(given, dict) or "batch_size" in given or not given.get("batch_ramp"):
            return given
        try:
            sizes = list(ramp.sizes_by_step(given["batch_ramp"]).values())
        except ValueError:
            sizes = [1]  # Any size, so that only the ramp's own error is reported.
        return {**given, "batch_size": sizes[-1]} if sizes else given

    @property
    def batch_sizes(self) -> list[int]:
        """All that training uses, in their order."""
        return list(self.batch_ramp.values()) if self.batch_ramp else [self.batch_size]

    @property
    def paths(self) -> list[str]:
        """Those of the training data."""
        return _paths(self.train)

    @property
    def mixture(self) -> dict[str, Member]:
        members = self.train.items() if isinstance(self.train, dict) else ()
        return {name: member for name, member in members if isinstance(member, Member)}


def _paths(data: object) -> list[str]:
    if isinstance(data, dict):
        return [path for part in data.values() for path in _paths(part)]
    return _paths(data.path) if isinstance(data, Member) else [str(data)] if data else []


def _patterns(value: object) -> object:
    listed = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(listed, list | tuple) or not all(isinstance(x, str) for x in listed):
        raise ValueError("must be a pattern over the names of weights, or a list of them")
    return listed


def _not_empty(patterns: list[str]) -> list[str]:
    if not patterns:
        raise ValueError("must name a weight, or be left out for every projection")
    return patterns


Patterns = Annotated[list[str], BeforeValidator(_patterns)]


class LoraConfig(Section):
    rank: Annotated[Count, NEVER] = 8
    """The rank of each adapter."""
    alpha: Annotated[Rate, Field(gt=0), NEVER] = 16.0
    """An adapter's product is multiplied by `alpha / rank`."""
    targets: Annotated[Annotated[Patterns, AfterValidator(_not_empty)] | None, NEVER] = None
    """[Patterns](pretrained.md#patterns) for the weights that get adapters; by default every
    projection."""
    also_train: Annotated[Patterns, NEVER] = []
    """Patterns for weights that are trained whole beside the adapters, such as a new head."""


class OnSpikeConfig(Section):
    threshold: Annotated[Rate, Field(gt=0), FREE] = OnSpike.threshold
    """A loss is a spike if it lies more than so many robust deviations above the recent median."""
    window: Annotated[Count, Field(ge=2), FREE] = OnSpike.window
    """How many losses give that median and that deviation."""
    skip_before: Annotated[Whole, FREE] = OnSpike.skip_before
    """How many batches before the spike's own are left out."""
    skip_after: Annotated[Whole, FREE] = OnSpike.skip_after
    """How many batches after it are left out."""
    limit: Annotated[Whole, FREE] = OnSpike.limit
    """After so many recoveries, the next spike ends the run as diverged."""


class TrainConfig(Section):
    epochs: Annotated[Count | None, _LIMIT] = None
    """The limit in epochs."""
    steps: Annotated[Count | None, _LIMIT, ToRun()] = None
    """The limit in steps. With both limits, whichever comes first."""
    microbatch_size: Annotated[Count | None, CONSENT] = None
    """Examples in one forward pass, over all devices; by default the batch. Gradients are
    accumulated inside the step."""
    precision: Annotated[Literal["float32", "bfloat16", "float16"], CONSENT] = "float32"
    """`bfloat16`, or `float16` with a dynamic loss scale. Weights stay float32. By default, matrix
    products in `float32` round their inputs on a [GPU](gpu.md) and on a [TPU](tpu.md#precision)."""
    fixed_reduction: Annotated[bool, CONSENT] = False
    """[The same bits on any number of
    devices](scaling.md#the-same-bits-on-any-number-of-devices)."""
    reduction_version: Annotated[Literal[1, 2], CONSENT] = 2
    """Of `fixed_reduction`. A run that began before this key existed keeps 1, which may round
    otherwise when each device has a single microbatch."""
    deterministic: Annotated[bool, FREE] = True
    """On a GPU, [false gives up bits for speed](gpu.md#deterministic-mode)."""
    strict: Annotated[bool, FREE, ToRun()] = False
    """Refuse a resume that is [found not to be exact](guarantees.md#strict-runs), such as one with
    an edited model. By default that is a warning."""
    ema_decay: Annotated[Annotated[Rate, Field(gt=0, lt=1)] | None, CONSENT] = None
    """Keep [an average of the weights](monitoring.md#an-average-of-the-weights), and evaluate
    that."""
    lora: Annotated[LoraConfig | None, NEVER] = None
    """Train [low-rank adapters](pretrained.md#lora), and freeze the rest. `{}` takes the
    defaults."""
    freeze: Annotated[Patterns, NEVER] = []
    """[Patterns](pretrained.md#patterns) for the weights that are not trained."""
    max_skipped_steps: Annotated[Count | None, FREE, ToRun()] = 20
    """So many steps in a row that are not finite end the run as diverged."""
    on_spike: Annotated[OnSpikeConfig | None, FREE, ToRun()] = None
    """[Recover from a loss spike or a divergence](spikes.md). `{}` takes the defaults."""
    max_time: Annotated[Seconds | None, FREE] = None
    """Save and exit 75 this long after the trainer starts, but not before one step is made. Leave
    room for the imports, three steps and a save."""
    hang_timeout: Annotated[Seconds | None, FREE, ToRun()] = None
    """With no progress for this long, print every thread's stack and exit 1. Compiling and waiting
    for a save do not count."""
    notice: Annotated[str | None, BeforeValidator(_notice), FREE, ToRun()] = None
    """Save and exit 75 at a [preemption notice](preemption.md#notices): `gce`, `aws`, `azure`, or
    `file:PATH`."""
    notice_time: Annotated[Seconds | None, FREE, ToRun()] = None
    """How long the machine has after a notice, or after SIGTERM. A save that [may not
    fit](preemption.md#when-a-save-does-not-fit) gets a warning. By default the cloud's least."""


class MeshConfig(Section):
    """-1 takes all the devices that the other axes leave."""

    data: Annotated[Axis, FREE] = -1
    """Devices that each get a part of the batch: see [the mesh](scaling.md#the-mesh)."""
    fsdp: Annotated[Axis, FREE] = 1
    """Devices that each get a part of the batch and of the state."""
    tensor: Annotated[Axis, FREE] = 1
    """Devices that share the same examples, and each get a part of every layer: see [tensor
    parallelism](scaling.md#tensor-parallelism)."""


def _groups(value: object) -> object:
    if not isinstance(value, list | tuple | None):
        raise ValueError("must be a list of groups, such as [{match: bias, weight_decay: 0}]")
    return value or []


def _names_a_weight(patterns: list[str]) -> list[str]:
    if not patterns:
        raise ValueError("must name a weight")
    return patterns


class CooldownFrom(Section):
    step: Whole
    share: Rate  # of the peak rate


class GroupConfig(Section):
    """The other keys are the arguments of the group's Optax optimizer."""

    model_config = ConfigDict(extra="allow")
    match: Annotated[Patterns, AfterValidator(_names_a_weight)]
    name: str | None = None
    learning_rate: Rate | None = None
    decay_only_matrices: bool | None = None
    muon_hidden_only: bool | None = None


class OptimizerConfig(Section):
    """The other keys are the arguments of the Optax optimizer."""

    model_config = ConfigDict(extra="allow")
    name: Annotated[str, CONSENT] = "adamw"
    """Any optimizer of `optax` or `optax.contrib` that needs only gradients. Other keys under
    `optimizer`, such as `weight_decay`, are its arguments."""
    learning_rate: Annotated[Rate, CONSENT] = 1e-3
    """The peak rate."""
    schedule: Annotated[Literal["constant", "cosine", "linear", "wsd"], _AHEAD] = "constant"
    """After the warm-up: `cosine` or `linear` decay, or [`wsd`](optimizers.md#schedules), which
    holds the peak until its cooldown."""
    warmup_steps: Annotated[Whole, CONSENT] = 0
    """Updates over which the rate rises in a straight line."""
    cooldown_steps: Annotated[Count | None, _AHEAD] = None
    """With `wsd`, the last updates, over which the rate falls in a straight line."""
    cooldown_from: Annotated[CooldownFrom | None, _AHEAD] = None
    """The trainer sets this when [a cooldown begins at a
    resume](optimizers.md#a-cooldown-from-a-fork): that `step`, and the `share` of the peak that the
    rate had there."""
    decay_steps: Annotated[Count | None, _AHEAD] = None
    """Updates until the decay ends, warm-up included; by default the run's length. Set it if you
    may extend a run with `cosine` or `linear`."""
    final_learning_rate: Annotated[Rate, _AHEAD] = 0.0
    """Where the decay ends."""
    clip_norm: Annotated[Annotated[Rate, Field(gt=0)] | None, CONSENT] = None
    """The largest global gradient norm."""
    decay_only_matrices: Annotated[bool, CONSENT] = False
    """Spare biases and norm scales from weight decay."""
    layer_by_layer: Annotated[bool, CONSENT] = True
    """Treat a weight of [stacked layers](optimizers.md#stacked-layers) as one weight for each
    layer. A run that began before this key existed keeps false."""
    muon_hidden_only: Annotated[bool, CONSENT] = True
    """[`muon`](optimizers.md#muon) gives embeddings and the output layer to Adam. A run that began
    before this key existed keeps false."""
    groups: Annotated[list[GroupConfig], BeforeValidator(_groups), CONSENT] = []
    """[Groups of weights](optimizers.md#parameter-groups) with their own optimizer, rate or decay:
    `[{match: PATTERN, ...}]`."""

    @property
    def follows_the_limit(self) -> bool:
        return self.schedule != "constant" and self.decay_steps is None

    def require_fit(self) -> None:
        if self.schedule == "wsd" and self.cooldown_steps is None:
            raise ValueError(
                "optimizer.schedule wsd needs optimizer.cooldown_steps: the number of updates over "
                "which the rate falls at the end"
            )
        for key in ("cooldown_steps", "cooldown_from"):
            if self.schedule != "wsd" and getattr(self, key) is not None:
                raise ValueError(
                    f"optimizer.{key} has no effect with optimizer.schedule {self.schedule}. Set "
                    f"optimizer.schedule=wsd, or optimizer.{key}=null"
                )
        for number, group in enumerate(self.groups):
            for key in type(self).model_fields.keys() & (group.model_extra or {}).keys():
                raise ValueError(
                    f"optimizer.groups.{number}.{key}: all groups share this key, so it belongs "
                    f"under optimizer, as optimizer.{key}"
                )


class CheckpointConfig(Section):
    every_steps: Annotated[Count | None, FREE, ToRun()] = None
    """Save at each multiple of this step."""
    every: Annotated[float | Literal["auto"] | None, BeforeValidator(_interval), FREE, ToRun()] = (
        None
    )
    """Save when this long has passed since the last save began. `auto` chooses [the interval that
    loses least](preemption.md#the-interval)."""
    every_epochs: Annotated[Count | None, FREE, ToRun()] = 1
    """Save after so many epochs; `null` turns it off. The last step is always saved."""
    keep_last: Annotated[Count | None, FREE, ToRun()] = 2
    """How many of the newest checkpoints to keep; `null` keeps all."""
    keep_every_steps: Annotated[Count | None, FREE, ToRun()] = None
    """Milestones: multiples of this are saved, and kept for good, also if this setting changes."""
    keep_best: Annotated[Whole, FREE, ToRun()] = 0
    """How many of the best evaluated steps to keep. A new best is saved even if no save was due.
    Scores compare only on the same evaluation data, so the best on earlier data stay as well. So
    does a checkpoint whose score was lost from the history."""
    best_metric: Annotated[str, FREE, ToRun()] = "loss"
    """The [metric](evaluation.md#metrics) that says which step is the best, such as `code/loss`."""
    best_mode: Annotated[Literal["min", "max"] | None, FREE, ToRun()] = None
    """`min` or `max`; needed for metrics other than a set's `loss`, `accuracy`, `perplexity` and
    `bits_per_byte`."""


def _set_name(value: object) -> object:
    name = str(value) if type(value) is int else value
    if not set_names.is_name(name):
        raise ValueError(f"must have {set_names.RULE}")
    return name


def _named_sets(value: object) -> object:
    """Null takes a set away, so that an override can."""
    if value is not None and not isinstance(value, dict):
        raise ValueError("must give each set a name, as in {code: PATH, web: PATH}")
    return {name: data for name, data in (value or {}).items() if data is not None}


NamedSets = Annotated[
    dict[Annotated[str, BeforeValidator(_set_name)], Annotated[Source, BeforeValidator(_one_set)]],
    BeforeValidator(_named_sets),
]


class EvalConfig(Section):
    sets: Annotated[NamedSets, FREE] = {}
    """[More evaluation data](evaluation.md#several-sets), by name: `{code: PATH}` gives the metric
    `code/loss`."""
    every_steps: Annotated[Count | None, FREE, ToRun("eval_every_steps")] = None
    """Evaluate at each multiple of this step; by default at each epoch's end. The last step is
    always evaluated."""
    prompt: Annotated[str | None, FREE] = None
    """When the run ends, print the task's [continuation of this text](models.md#writing-text), or
    its answer if the data is a chat."""
    patience: Annotated[Count | None, FREE, ToRun()] = None
    """[Stop early](evaluation.md#early-stopping) after so many evaluations with no gain in
    `checkpoint.best_metric`."""
    min_delta: Annotated[Rate, FREE, ToRun()] = 0.0
    """A gain counts for `eval.patience` only if it is larger than this."""


class LogConfig(Section):
    tensorboard: Annotated[bool, FREE, ToRun()] = False
    """Write [event files](monitoring.md#tensorboard) to `RUN/tensorboard`."""
    tracker: Annotated[PathText | None, FREE] = None
    """`my_file.py:function`, for [another tracker](monitoring.md#other-trackers)."""
    peak_flops: Annotated[Annotated[Rate, Field(gt=0)] | None, FREE, ToRun()] = None
    """One device's operations a second, for [the MFU](monitoring.md#speed) on a device whose peak
    is not known."""
    profile_at: Annotated[Count | None, FREE] = None
    """[Profile](monitoring.md#profiling) from this step on."""
    profile_steps: Annotated[Count, FREE] = 5
    """How many steps to profile."""


class Config(Section):
    run_dir: Annotated[PathText, FREE]
    """Where the run is kept: a folder, [`gs://bucket/path`](buckets.md) or
    [`s3://bucket/path`](buckets.md#s3)."""
    seed: Annotated[int, Field(ge=0, lt=2**32), _Numeric, NEVER, IN_STREAM] = 0
    """Decides the initial weights, the order, dropout and transforms."""
    init_from: Annotated[PathText | None, FREE] = None
    """[Where a new run's weights come from](pretrained.md): a Hugging Face model, a run (its newest
    step), one checkpoint, or a checkpoint of stock Orbax. A resume ignores it."""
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
        self._check_batch_sizes()
        if self.train.fixed_reduction and self.train.microbatch_size is None:
            raise ValueError(
                "train.fixed_reduction needs train.microbatch_size: the batch divided by the most "
                "devices that the run may use"
            )
        self.optimizer.require_fit()
        end, warmup = self.optimizer.decay_steps, self.optimizer.warmup_steps
        if end is not None and end <= warmup:
            raise ValueError(
                f"optimizer.decay_steps {end} counts the warm-up too, so it must exceed "
                f"optimizer.warmup_steps {warmup}"
            )
        return self

    def _check_batch_sizes(self) -> None:
        size, table = self.train.microbatch_size, self.data.batch_ramp or {}
        if problem := ramp.other_end(table, self.data.batch_size, prefix="data."):
            raise ValueError(problem)
        if size and self.data.batch_size % size:
            raise ValueError(
                f"train.microbatch_size {size} must divide data.batch_size {self.data.batch_size}"
            )
        for step, batch_size in table.items():
            if size and batch_size % size:
                raise ValueError(
                    f"train.microbatch_size {size} must divide each size of data.batch_ramp, "
                    f"which is {batch_size} from step {step}"
                )

    @property
    def microbatch_size(self) -> int:
        """Examples in the largest pass."""
        return self.train.microbatch_size or max(self.data.batch_sizes)

    @property
    def evaluation_data(self) -> dict[str, Source]:
        """`data.eval` and each of `eval.sets`, by its dotted key."""
        main = {"data.eval": self.data.eval} if self.data.eval else {}
        return main | {f"eval.sets.{name}": source for name, source in self.eval.sets.items()}

    def with_evaluation_on(self, data: Source | None, sets: dict[str, Source]) -> Self:
        """With these as `data.eval` and `eval.sets`."""
        return self.model_copy(
            update={
                "data": self.data.model_copy(update={"eval": data}),
                "eval": self.eval.model_copy(update={"sets": sets}),
            }
        )


SECTIONS: dict[str, type[BaseModel]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
}
KEYS = {name: field for name, field in Config.model_fields.items() if name not in SECTIONS} | {
    f"{name}.{key}": field
    for name, section in SECTIONS.items()
    for key, field in section.model_fields.items()
}
