"""The task `llama`: its keys, and the checks on their values."""

import math
from collections.abc import Mapping
from typing import Literal

from jaxresume.config.value_types import Count
from jaxresume.errors import Refused
from jaxresume.tasks import next_token
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.family import Family
from jaxresume.tasks.huggingface import llama, llama_config
from jaxresume.tasks.layers import rotary
from jaxresume.tasks.layers.attention import Kernel
from jaxresume.tasks.layers.rotary import Positive
from jaxresume.tasks.llama_model import Llama, Shape
from jaxresume.training.task import Task

_HIDDEN_MULTIPLE = 64


def make_task(
    data: TaskData,
    layers: Count = 4,
    heads: Count = 4,
    kv_heads: Count | None = None,
    head_size: Count | None = None,
    width: Count = 128,
    hidden: Count | None = None,
    vocab_size: Count | None = None,
    context: Count | None = None,
    tie_embeddings: bool = False,
    norm_epsilon: Positive = 1e-5,
    rope_theta: Positive = 10_000.0,
    rope_scaling: Mapping[str, object] | None = None,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    sliding_window: Count | None = None,
    model_type: Literal["llama", "qwen2", "qwen3", "mistral"] = "llama",  # for the export
    remat: bool = False,
    attention: Kernel = "auto",
) -> Task:
    if kv_heads and heads % kv_heads:
        raise Refused(f"task.kv_heads {kv_heads} must divide task.heads {heads}.")
    text = next_token.check_data(data, vocab_size, context)
    if sliding_window and text.length > sliding_window:
        raise Refused(
            f"The model has a sliding_window of {sliding_window} tokens, which is not implemented, "
            f"and the records have {text.length}. The window has no effect on records that fit in "
            f"it, so set data.sequence_length to {sliding_window} or less."
        )
    shape = Shape(
        vocab_size=text.vocab_size,
        context=min(text.context, sliding_window or text.context),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads or heads,
        head_size=_head_size(head_size, width, heads),
        width=width,
        # Three matrices of this size have as many weights as GPT-2's two of four times the width.
        hidden=hidden or math.ceil(8 * width / 3 / _HIDDEN_MULTIPLE) * _HIDDEN_MULTIPLE,
        tie_embeddings=tie_embeddings,
        norm_epsilon=norm_epsilon,
        rope_theta=rope_theta,
        rope_scaling=rotary.read_scaling(rope_scaling),
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        mlp_bias=mlp_bias,
        qk_norm=qk_norm,
        remat=remat,
        attention=attention,
    )
    return next_token.make_task(
        lambda rngs: Llama(shape, rngs),
        text,
        attention=attention,
        remat=remat,
        flops_per_example=_flops(shape, text.length),
    )


def _head_size(given: int | None, width: int, heads: int) -> int:
    if given is None and width % heads:
        raise Refused(f"task.heads {heads} must divide task.width {width}, or set task.head_size.")
    size = given or width // heads
    if size % 2:
        raise Refused(
            f"A head has {size} features, and rotary positions turn them in pairs. Set "
            "task.head_size to an even number."
        )
    return size


def _flops(shape: Shape, length: int) -> int:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    in_a_layer = shape.width * (2 * queries + 2 * keys + 3 * shape.hidden)
    weights = shape.layers * in_a_layer + shape.width * shape.vocab_size
    return next_token.forward_flops(length, weights, shape.layers * queries)


FAMILY = Family(
    make_task,
    shape_keys=llama_config.SHAPE_KEYS,
    read_shape=llama.read_shape,
    load_weights=llama.load_weights,
    stand_in=next_token.stand_in,
    export=llama.export,
    export_adapters=llama.export_adapters,
    takes_revisions=True,
    reads_tokens=True,
)
