"""Orbax's `_sharding` file, written in one go.

Orbax opens that file once for each leaf, which is a quarter of its work on a save.
"""

import base64
import functools
import json
from collections.abc import Sequence

import jax
import tensorstore as ts
from orbax.checkpoint._src.metadata.sharding import from_jax_sharding
from orbax.checkpoint._src.multihost import multihost
from orbax.checkpoint._src.serialization import tensorstore_utils
from orbax.checkpoint._src.serialization.types import ParamInfo


async def write(
    shardings: Sequence[jax.sharding.Sharding | None],
    infos: Sequence[ParamInfo],
    *,
    primary_host: int | None,
) -> None:
    """Add these leaves to the file. Its bytes are the same as Orbax would write."""
    if not multihost.is_primary_host(primary_host):
        return
    describe = functools.cache(_described)
    entries = {
        base64.urlsafe_b64encode(info.name.encode()).decode(): text
        for sharding, info in zip(shardings, infos, strict=True)
        if sharding is not None and (text := describe(sharding)) is not None
    }
    if not entries:
        return
    await infos[0].await_path_creation()
    folder = infos[0].parent_dir.as_posix()
    spec = tensorstore_utils.get_sharding_tensorstore_spec(folder, infos[0].name)["kvstore"]
    file = await ts.KvStore.open(spec, context=infos[0].ts_context)
    # Orbax may write several groups of leaves at once. A write that lost that race is made again.
    while True:
        old = await file.read(b"")
        merged = {**json.loads(old.value or b"{}"), **entries}
        content = json.dumps(merged, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        if (await file.write(b"", content, if_equal=old.stamp.generation)).generation:
            return


def _described(sharding: jax.sharding.Sharding) -> str | None:
    described = from_jax_sharding(sharding)
    return None if described is None else described.to_serialized_string()
