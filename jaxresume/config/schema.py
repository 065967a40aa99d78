"""Every config key, with its type, its default, its rule at a resume and its description.

After a change here, `python -m tests.config.tables` writes the tables in the docs again.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from jaxresume.config.value_types import (
    Axis,
    BatchRamp,
    ByteSize,
    Count,
    EvalSource,
    Format,
    GroupPatterns,
    ImageSize,
    Interval,
    LoraTargets,
    NamedSets,
    Notice,
    PathText,
    Patterns,
    Positive,
    Rate,
    Seconds,
    Seed,
    Source,
    Whole,
    kind_of_data,
    list_of_groups,
    not_a_list_of_paths,
)
from jaxresume.data import ramp
from jaxresume.run.recovery.policy import OnSpike


@dataclass(frozen=True)
class AtResume:
    """Whether a key may change once the run has a checkpoint. Every key has this mark."""

    rule: Literal["free", "consent", "never"]
    note: str = ""  # for the docs


@dataclass(frozen=True)
class ToRun:
    """The trainer passes this key to `Run`: as `keyword` if that is set, or under its own name."""

    keyword: str = ""


FREE, CONSENT, NEVER = AtResume("free"), AtResume("consent"), AtResume("never")
_LIMIT = AtResume("consent", "free with `constant`, with `decay_steps`, or before the cooldown")
_AHEAD = AtResume("consent", "free before the cooldown of `wsd`")
_CONTENT = AtResume("never", "its content; the path is free")
_SAME_RECORDS = AtResume("free", "if the records stay the same")
# Marks a key of the `Stream`. `Run` compares these itself, so they are not among the settings.
IN_STREAM = "in the stream"


class Section(BaseModel):
    # Pydantic could read the keys' docstrings too, but it would parse this file at every launch.
    model_config = ConfigDict(extra="forbid", frozen=True)


class TaskConfig(Section):
    """The other keys are the arguments of the task's function."""

    model_config = ConfigDict(extra="allow")
    name: Annotated[PathText, CONSENT]
    """The model and its loss: [`mlp`, `resnet`, `gpt`, `llama`](models.md), `my_file.py:function`
    or `package.module:function`. All other keys under `task` are passed to the task as
    arguments."""


class Member(Section):
    """One source of a mixture."""

    path: Annotated[Source, _CONTENT, IN_STREAM]
    """The data of the source `NAME`, in a mixture of sources."""
    weight: Annotated[Rate, CONSENT, IN_STREAM] = 1.0
    """The source's share of the examples, relative to the weights of the other sources."""
    format: Annotated[Format | None, _SAME_RECORDS] = None
    """The source's format. The default is `data.format`."""


TrainingData = Annotated[
    Annotated[Source, Tag("source")] | Annotated[dict[str, Member], Tag("mixture")],
    Discriminator(kind_of_data),
]


class DataConfig(Section):
    train: Annotated[
        TrainingData | None, BeforeValidator(not_a_list_of_paths), _CONTENT, IN_STREAM
    ] = None
    """The training [data](data.md)."""
    eval: Annotated[EvalSource, FREE] = None
    """The evaluation [data](data.md)."""
    batch_size: Annotated[Count, CONSENT, IN_STREAM]
    """The number of examples in one step, over all devices."""
    batch_ramp: Annotated[BatchRamp, CONSENT, IN_STREAM] = None
    """[A batch size that changes during the run](batches.md#a-batch-ramp). `{1: 64, 1001: 128}`
    means 64 from step 1, and 128 from step 1001. `data.batch_size` must be the last size, or be
    left out."""
    shuffle: Annotated[bool, NEVER, IN_STREAM] = True
    """Read each epoch in a new order."""
    tail: Annotated[Literal["pad", "drop", "carry"], NEVER, IN_STREAM] = "pad"
    """What to do when an epoch's last batch is short. `pad` fills it with masked records, `drop`
    leaves it out, and `carry` fills it from the next epoch."""
    sequence_length: Annotated[Count, NEVER] = 128
    """The number of input tokens in one record, when records are cut from text or from a flat array
    of tokens."""
    packing: Annotated[Literal["windows", "masked_windows", "documents"], NEVER] = "windows"
    """[How documents become records](tokens.md#packing). `windows` cuts across documents.
    `masked_windows` does too, but attention stops at each document's end. `documents` packs whole
    documents. A chat store does not need this key."""
    format: Annotated[Format, _SAME_RECORDS] = "auto"
    """What files without a header contain: `bytes`, token ids as `uint16` or `uint32`, or `images`.
    `auto` recognises [most files](data.md#formats) by their content."""
    image_size: Annotated[ImageSize, _SAME_RECORDS] = None
    """Scale and crop [images](data.md#images) to this size in pixels: one number for a square, or
    `[height, width]`."""
    bad_images: Annotated[Literal["stop", "blank"], FREE] = "stop"
    """What to do with an image that cannot be decoded. `stop` ends the run, and `blank` uses a
    black image instead."""
    prefetch: Annotated[Whole, FREE] = 2
    """The number of batches to read ahead."""
    readers: Annotated[Count, FREE] = 1
    """The number of threads that read the records of one batch. Raise it for a slow source or
    transform."""
    reader_processes: Annotated[bool, FREE] = False
    """Run the [readers](data.md#readers) as processes instead of threads."""
    cache_limit: Annotated[ByteSize, FREE] = None
    """The most disk space that [local copies of bucket data](data.md#copies) may use, such as
    `20GB`. The default is half of the free space. With `0`, data is read from the bucket without a
    copy."""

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
        """Every batch size that training uses, in order."""
        return list(self.batch_ramp.values()) if self.batch_ramp else [self.batch_size]

    @property
    def paths(self) -> list[str]:
        """The paths of the training data."""
        return _paths(self.train)

    @property
    def mixture(self) -> dict[str, Member]:
        members = self.train.items() if isinstance(self.train, dict) else ()
        return {name: member for name, member in members if isinstance(member, Member)}


def _paths(data: object) -> list[str]:
    if isinstance(data, dict):
        return [path for part in data.values() for path in _paths(part)]
    return _paths(data.path) if isinstance(data, Member) else [str(data)] if data else []


class LoraConfig(Section):
    rank: Annotated[Count, NEVER] = 8
    """The rank of each adapter."""
    alpha: Annotated[Positive, NEVER] = 16.0
    """Each adapter's output is multiplied by `alpha / rank`."""
    targets: Annotated[LoraTargets | None, NEVER] = None
    """[Patterns](pretrained.md#patterns) for the weights that get adapters. By default, every
    projection gets one."""
    also_train: Annotated[Patterns, NEVER] = []
    """Patterns for weights to train in full along with the adapters, such as a new head."""


class OnSpikeConfig(Section):
    threshold: Annotated[Positive, FREE] = OnSpike.threshold
    """A loss is a spike if it is more than this many deviations above the median of the recent
    losses."""
    window: Annotated[Count, Field(ge=2), FREE] = OnSpike.window
    """The number of recent losses from which the median and the deviation are computed."""
    skip_before: Annotated[Whole, FREE] = OnSpike.skip_before
    """The number of batches to leave out before the batch of the spike."""
    skip_after: Annotated[Whole, FREE] = OnSpike.skip_after
    """The number of batches to leave out after the batch of the spike."""
    limit: Annotated[Whole, FREE] = OnSpike.limit
    """The most recoveries in one run. After that many, the next spike ends the run as diverged."""


class TrainConfig(Section):
    epochs: Annotated[Count | None, _LIMIT] = None
    """End the run after this many epochs."""
    steps: Annotated[Count | None, _LIMIT, ToRun()] = None
    """End the run after this many steps. If both limits are set, the run ends at whichever comes
    first."""
    microbatch_size: Annotated[Count | None, CONSENT] = None
    """The number of examples in one forward pass, over all devices. Gradients are accumulated
    within each step. The default is the whole batch."""
    precision: Annotated[Literal["float32", "bfloat16", "float16"], CONSENT] = "float32"
    """The type to compute in: `float32`, `bfloat16`, or `float16` with dynamic loss scaling. The
    weights stay in float32. On a [GPU](gpu.md#what-float32-means) and on a
    [TPU](tpu.md#precision), matrix products round their `float32` inputs by default."""
    fixed_reduction: Annotated[bool, CONSENT] = False
    """Add up gradients in a fixed order, to get [the same bits on any number of
    devices](scaling.md#the-same-bits-on-any-number-of-devices)."""
    reduction_version: Annotated[Literal[1, 2], CONSENT] = 2
    """The version of `fixed_reduction`. A run that began before this key existed stays on version
    1, which may round differently when each device has only one microbatch."""
    deterministic: Annotated[bool, FREE] = True
    """Use [deterministic kernels on a GPU](gpu.md#deterministic-mode). `false` may be faster, but
    results then differ from one launch to the next."""
    strict: Annotated[bool, FREE, ToRun()] = False
    """Refuse a resume that is [found not to be exact](guarantees.md#strict-runs), for example
    because the model was edited. By default, such a resume only gets a warning."""
    ema_decay: Annotated[Annotated[Rate, Field(gt=0, lt=1)] | None, CONSENT] = None
    """Keep [an exponential moving average of the weights](monitoring.md#an-average-of-the-weights)
    with this decay. Evaluations then use the average."""
    lora: Annotated[LoraConfig | None, NEVER] = None
    """Train [low-rank adapters](pretrained.md#lora), and freeze all other weights. `{}` uses the
    defaults."""
    freeze: Annotated[Patterns, NEVER] = []
    """[Patterns](pretrained.md#patterns) for the weights that are not trained."""
    max_skipped_steps: Annotated[Count | None, FREE, ToRun()] = 20
    """End the run as diverged after this many [skipped steps](#skipped-steps) in a row."""
    on_spike: Annotated[OnSpikeConfig | None, FREE, ToRun()] = None
    """[Recover automatically from a loss spike or a divergence](spikes.md). `{}` uses the
    defaults."""
    max_time: Annotated[Seconds | None, FREE] = None
    """Save and exit with code 75 when this much time has passed since the trainer started. At least
    one step is always made. Leave room for the imports, three steps and one save."""
    hang_timeout: Annotated[Seconds | None, FREE, ToRun()] = None
    """If there is no progress for this long, print the stack of every thread and exit with code 1.
    Time spent compiling or waiting for a save does not count."""
    notice: Annotated[Notice, FREE, ToRun()] = None
    """Listen for a [preemption notice](preemption.md#notices) from `gce`, `aws`, `azure` or
    `file:PATH`. When one arrives, save and exit with code 75."""
    notice_time: Annotated[Seconds | None, FREE, ToRun()] = None
    """How long the machine keeps running after a notice or SIGTERM. You get a warning if a save
    [may take longer](preemption.md#when-a-save-does-not-fit). The default is the shortest time that
    the cloud gives."""


class MeshConfig(Section):
    data: Annotated[Axis, FREE] = -1
    """The number of devices for data parallelism: each gets a part of the batch. On any axis of
    [the mesh](scaling.md#the-mesh), -1 means all the devices that are left."""
    fsdp: Annotated[Axis, FREE] = 1
    """The number of devices for FSDP: each gets a part of the batch and a part of the state."""
    tensor: Annotated[Axis, FREE] = 1
    """The number of devices for [tensor parallelism](scaling.md#tensor-parallelism): they get the
    same examples, and each gets a part of every layer."""


class CooldownFrom(Section):
    step: Whole
    share: Rate  # of the peak rate


class GroupConfig(Section):
    """The other keys are the arguments of the group's Optax optimizer."""

    model_config = ConfigDict(extra="allow")
    match: GroupPatterns
    name: str | None = None
    learning_rate: Rate | None = None
    decay_only_matrices: bool | None = None
    muon_hidden_only: bool | None = None


class OptimizerConfig(Section):
    """The other keys are the arguments of the Optax optimizer."""

    model_config = ConfigDict(extra="allow")
    name: Annotated[str, CONSENT] = "adamw"
    """Any [optimizer](optimizers.md) of `optax` or `optax.contrib` that needs only gradients. Keys
    under `optimizer` that are not in this table, such as `weight_decay`, are passed to it as
    arguments."""
    learning_rate: Annotated[Rate, CONSENT] = 1e-3
    """The peak learning rate."""
    schedule: Annotated[Literal["constant", "cosine", "linear", "wsd"], _AHEAD] = "constant"
    """[What the rate does after the warm-up](optimizers.md#schedules). `constant` stays at the
    peak, `cosine` and `linear` decay, and `wsd` stays at the peak until its cooldown."""
    warmup_steps: Annotated[Whole, CONSENT] = 0
    """The number of updates over which the rate rises linearly to the peak."""
    cooldown_steps: Annotated[Count | None, _AHEAD] = None
    """For `wsd`: the number of updates at the end over which the rate falls linearly."""
    cooldown_from: Annotated[CooldownFrom | None, _AHEAD] = None
    """Set by the trainer when [a cooldown begins at a
    resume](optimizers.md#a-cooldown-from-a-fork). It holds the `step` of that resume, and the rate
    at that step as a `share` of the peak."""
    decay_steps: Annotated[Count | None, _AHEAD] = None
    """The number of updates until the decay ends, including the warm-up. The default is the length
    of the run. Set it if you may later extend a run that uses `cosine` or `linear`."""
    final_learning_rate: Annotated[Rate, _AHEAD] = 0.0
    """The rate at the end of the decay or the cooldown."""
    clip_norm: Annotated[Positive | None, CONSENT] = None
    """Clip the gradients to this global norm."""
    decay_only_matrices: Annotated[bool, CONSENT] = False
    """Apply weight decay only to matrices, and not to biases or norm scales."""
    layer_by_layer: Annotated[bool, CONSENT] = True
    """Update each layer of a weight of [stacked layers](optimizers.md#stacked-layers) as if it were
    a separate weight. A run that began before this key existed stays on `false`."""
    muon_hidden_only: Annotated[bool, CONSENT] = True
    """With [`muon`](optimizers.md#muon), update the embeddings and the output layer with Adam. A
    run that began before this key existed stays on `false`."""
    groups: Annotated[list[GroupConfig], BeforeValidator(list_of_groups), CONSENT] = []
    """[Groups of weights](optimizers.md#parameter-groups) that have their own optimizer, learning
    rate or weight decay: `[{match: PATTERN, ...}]`."""

    @property
    def follows_the_limit(self) -> bool:
        """Whether the learning rate depends on `train.steps` or `train.epochs`."""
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
    """Save at every step that is a multiple of this number."""
    every: Annotated[Interval, FREE, ToRun()] = None
    """Save when this much time has passed since the last save began. `auto` chooses [the interval
    that loses the least time](preemption.md#the-interval)."""
    every_epochs: Annotated[Count | None, FREE, ToRun()] = 1
    """Save each time this many epochs have ended. `null` turns that off. The last step of a run is
    always saved."""
    keep_last: Annotated[Count | None, FREE, ToRun()] = 2
    """Keep this many of the newest checkpoints. `null` keeps all of them."""
    keep_every_steps: Annotated[Count | None, FREE, ToRun()] = None
    """Save a milestone at every step that is a multiple of this number. Milestones are never
    pruned, even if you change this key later."""
    keep_best: Annotated[Whole, FREE, ToRun()] = 0
    """Keep this many of [the best evaluated steps](evaluation.md#the-best-checkpoint). A new best
    step is saved even if no save was due."""
    best_metric: Annotated[str, FREE, ToRun()] = "loss"
    """The [metric](evaluation.md#metrics) that decides which step is the best, such as
    `code/loss`."""
    best_mode: Annotated[Literal["min", "max"] | None, FREE, ToRun()] = None
    """`min` if a lower `best_metric` is better, and `max` if a higher one is. Not needed for a
    set's `loss`, `accuracy`, `perplexity` or `bits_per_byte`."""


class EvalConfig(Section):
    sets: Annotated[NamedSets, FREE] = {}
    """[More evaluation sets](evaluation.md#several-sets), each with a name. `{code: PATH}` gives
    metrics such as `code/loss`."""
    every_steps: Annotated[Count | None, FREE, ToRun("eval_every_steps")] = None
    """Evaluate at every step that is a multiple of this number. The default is to evaluate at the
    end of each epoch. The last step of a run is always evaluated."""
    prompt: Annotated[str | None, FREE] = None
    """When the run ends, print the model's [continuation of this text](models.md#writing-text). If
    the data is a chat store, print the model's answer to it."""
    patience: Annotated[Count | None, FREE, ToRun()] = None
    """[Stop early](evaluation.md#early-stopping) after this many evaluations in a row that do not
    improve `checkpoint.best_metric`."""
    min_delta: Annotated[Rate, FREE, ToRun()] = 0.0
    """For `eval.patience`, an improvement counts only if it is larger than this."""


class LogConfig(Section):
    tensorboard: Annotated[bool, FREE, ToRun()] = False
    """Write [TensorBoard event files](monitoring.md#tensorboard) to `RUN/tensorboard`."""
    tracker: Annotated[PathText | None, FREE] = None
    """`my_file.py:function`, to send the metrics to [another
    tracker](monitoring.md#other-trackers)."""
    peak_flops: Annotated[Positive | None, FREE, ToRun()] = None
    """The peak FLOP/s of one device. Set it to get [the MFU](monitoring.md#speed) on a device that
    jaxresume does not know."""
    profile_at: Annotated[Count | None, FREE] = None
    """Start the [profiler](monitoring.md#profiling) at this step."""
    profile_steps: Annotated[Count, FREE] = 5
    """The number of steps to profile."""


class Config(Section):
    run_dir: Annotated[PathText, FREE]
    """The run's directory: a local folder, [`gs://bucket/path`](buckets.md) or
    [`s3://bucket/path`](buckets.md#s3)."""
    seed: Annotated[Seed, NEVER, IN_STREAM] = 0
    """The seed of the initial weights, the data order, dropout and random transforms."""
    init_from: Annotated[PathText | None, FREE] = None
    """[The initial weights of a new run](pretrained.md): a Hugging Face model, another run (its
    newest step), one checkpoint of a run, or any Orbax checkpoint. A resume ignores this key."""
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
                "train.fixed_reduction needs train.microbatch_size. Set it to the batch size "
                "divided by the largest number of devices that the run may use"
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
        """The number of examples in the largest forward pass."""
        return self.train.microbatch_size or max(self.data.batch_sizes)

    @property
    def evaluation_data(self) -> dict[str, Source]:
        """`data.eval` and each of `eval.sets`, by its dotted key."""
        main = {"data.eval": self.data.eval} if self.data.eval else {}
        return main | {f"eval.sets.{name}": source for name, source in self.eval.sets.items()}

    def with_evaluation_on(self, data: Source | None, sets: dict[str, Source]) -> Self:
        """A copy with `data` as `data.eval`, and `sets` as `eval.sets`."""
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
