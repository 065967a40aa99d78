"""Causal self-attention, and the choice of the kernel that computes it.

The choice follows from the config, the platform and the type of the inputs. It never depends on
which packages are installed or on a timing, so each attempt of a run computes the same bits.
"""

import functools
import typing
from typing import Literal

import jax

from jaxresume import dry_run
from jaxresume.config.schema import Config
from jaxresume.errors import Refused, suggest
from jaxresume.tasks.layers import attention_blockwise, attention_splash, attention_tokamax
from jaxresume.training import axes, hardware

Kernel = Literal["auto", "blockwise", "splash", "tokamax", "xla", "cudnn"]

_ON_EACH_DEVICE = {
    "blockwise": attention_blockwise.attend,
    "splash": attention_splash.attend,
    "tokamax": attention_tokamax.attend,
}
_HEADS = ("batch", None, "heads", None)


def causal_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None = None,
    *,
    kernel: Kernel = "auto",
) -> jax.Array:
    """Each position attends to itself and to the earlier positions of its segment.

    Args:
        query: [batch, time, heads, head size]. The scores are divided by the root of the head size.
        key: [batch, time, key heads, head size]. Neighbouring query heads share one key head.
        value: Like `key`.
        segments: Integers, [batch, time]. The positions of a segment lie side by side. Padding is
            a segment like any other, so its results are finite.
        kernel: `auto` is `splash` on a TPU and `blockwise` elsewhere. Those two and `tokamax` need
            memory in proportion to the length. `xla` holds all the scores, and `cudnn` holds the
            whole mask if there are segments.

    Returns:
        An array with the shape and the type of `query`.

    Raises:
        Refused: The kernel is unknown, or the shapes or the types do not fit together.

    Example:
        >>> attended = causal_attention(query, key, value, batch["segments"][:, :-1])
    """
    _require_fitting(query, key, value, segments)
    chosen = _choose(kernel, query)
    if chosen == "xla" or chosen == "cudnn":
        mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None]
        return jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=True, implementation=chosen
        )
    attend = functools.partial(_ON_EACH_DEVICE[chosen], platform=axes.platform())
    inputs = (_HEADS, _HEADS, _HEADS, ("batch", None))
    return axes.per_device(attend, inputs, _HEADS)(query, key, value, segments)


def require_usable(kernel: Kernel, config: Config) -> None:
    """For `Task.check`: refuse a kernel that this run could not train with."""
    check, has_16_bits = dry_run.current(), config.train.precision != "float32"
    platform = check.machines.platform if check else axes.platform()
    # In deterministic mode, XLA fails to compile its backward pass (seen with JAX 0.11.2).
    if kernel == "cudnn" and (not has_16_bits or hardware.is_deterministic(config, platform)):
        raise Refused(
            "task.attention=cudnn needs an NVIDIA GPU, a 16-bit train.precision and "
            "train.deterministic=false. Leave it out to keep resumes bit for bit."
        )
    if kernel == "tokamax":
        if platform != "gpu" or not has_16_bits:
            raise Refused(
                "task.attention=tokamax needs an NVIDIA GPU and a 16-bit train.precision, and this "
                f"run has {config.train.precision} on a {platform.upper()}. Set it to auto."
            )
        attention_tokamax.require_installed()


def _choose(kernel: Kernel, query: jax.Array) -> Kernel:
    """The kernel to use: `kernel`, or a fallback if it cannot run on these inputs here."""
    # The fallbacks are for the trained model, which is float32 and must run on any platform.
    if kernel not in (known := typing.get_args(Kernel)):
        raise Refused(f"Unknown attention kernel {kernel!r}. {suggest(kernel, known)}")
    platform, has_16_bits = axes.platform(), query.dtype.itemsize == 2
    if kernel == "auto":
        kernel = "splash" if platform == "tpu" else "blockwise"
    if kernel == "cudnn" and not (platform == "gpu" and has_16_bits):
        return "xla"
    if kernel == "tokamax" and not (platform == "gpu" and has_16_bits):
        return "blockwise"
    if kernel == "splash" and platform == "tpu" and not _tpu_kernels_compile():
        return "blockwise"
    return kernel


def _tpu_kernels_compile() -> bool:
    # Outside the trainer's steps XLA divides the work by itself, and it cannot divide a kernel.
    is_left_to_xla = axes.current_mesh() is None and jax.device_count() > 1
    # A kernel has no precise product of 16-bit inputs. A run records this option.
    is_precise = jax.config.values["jax_default_matmul_precision"] not in (None, "default")
    return not (is_left_to_xla or is_precise)


def _require_fitting(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> None:
    if not (
        query.ndim == key.ndim == 4
        and key.shape == value.shape == (*query.shape[:2], key.shape[2], query.shape[3])
        and query.shape[2] % key.shape[2] == 0
        and query.dtype == key.dtype == value.dtype
    ):
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (query, key, value))
        raise Refused(
            "Attention needs a query, a key and a value of one type, as [batch, time, heads, head "
            f"size], with key heads that divide the query's heads. It got {found}."
        )
    if segments is not None and segments.shape != query.shape[:2]:
        raise Refused(f"Attention needs segments of {query.shape[:2]}, and got {segments.shape}.")
