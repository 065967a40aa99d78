"""Check a pipeline's first batch for common mistakes. All hosts do this together."""

import itertools
import zlib

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxresume import hosts, peers
from jaxresume.data import pytrees
from jaxresume.data.pipelines import kinds
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import placing
from jaxresume.run.placing import Placed


def check(
    pipeline: object, placed: Placed, sharding: NamedSharding, batch_size: int | None
) -> None:
    """Warn or refuse. `batch_size` is the config's, and is given only for a run's first batch."""
    rows, parts = placed.examples, placing.count_parts(sharding)
    single = [name for name, leaf in pytrees.named(placed.batch) if not leaf.ndim]
    if single and kinds.was_never_batched(pipeline):
        doubt = (
            f"The pipeline seems to give records, not batches: {single[0]} is a single number, "
            "and no step of it makes batches. Did you forget .batch(n)?"
        )
        if batch_size not in (None, rows):
            error = Refused(doubt)
            peers.mark_shared(error)
            raise error
        log.warning(doubt)
    if batch_size not in (None, rows):
        log.warning(
            f"data.batch_size is {batch_size}, but the pipeline's first batch has {rows} rows over "
            "all hosts. The pipeline's batches are trained on as they are. If they are single "
            "records: did you forget .batch(n)?"
        )
    if rows % parts:
        log.warning(
            f"The batch's {rows} rows do not divide among {parts} devices, so each device gets all "
            f"of them. For speed, use a multiple of {parts}."
        )
    if hosts.count() > 1:
        _compare_hosts(placed, sharding)


def _compare_hosts(placed: Placed, sharding: NamedSharding) -> None:
    first_row = int(placing.held_rows(placed.examples, sharding).numbers[0])
    everyone = hosts.gather("each host's rows", [first_row, _checksum(placed)])
    for (one, (row, content)), (other, (other_row, other_content)) in itertools.combinations(
        enumerate(everyone), 2
    ):
        if row == other_row and content != other_content:
            error = Refused(
                f"The devices of hosts {one} and {other} hold the same rows of the batch, but "
                "their pipelines give different ones. Shard the data by the mesh's batch axes, "
                "not by host."
            )
            peers.mark_shared(error)
            raise error
    if len({content for _, content in everyone}) < len({row for row, _ in everyone}):
        log.warning(
            "Several hosts' pipelines give the same rows, so each batch holds them more than once. "
            "Each host must read its own part: dataset[jax.process_index() :: "
            "jax.process_count()] in Grain, split_dataset_by_node in Hugging Face, a "
            "StatefulDistributedSampler in torchdata."
        )


def _checksum(placed: Placed) -> int:
    """A checksum of the batch's bytes on this host's devices. It ignores the rows' positions."""
    total = 0
    for leaf in jax.tree.leaves(placed.batch):
        for shard in leaf.addressable_shards:
            total = zlib.crc32(np.asarray(shard.data).tobytes(), total)
    return total
