import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.tasks import classifier
from tests.support.configs import mlp_config
from tests.support.hosts import Hosts, free_address
from tests.support.runs import assert_same_run
from tests.training.test_reduction import program_on
from tests.training.test_tensor import specs

PAGE = "docs/reference/scaling.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


def test_two_hosts_with_a_fixed_reduction_get_the_bits_of_one(reader, loopback_only):
    base = mlp_config(reader.folder)
    base["data"]["eval"], base["train"]["epochs"] = None, 1
    reader.configure("fixed_reduction: true", base)
    reader.start("jaxresume train config.yaml run_dir=alone", prefix=loopback_only).ends(0)
    commands = reader.commands("--coordinator", {"10.0.0.2:1234": free_address()})
    both = Hosts(reader.start(command, prefix=loopback_only) for command in commands).ends(0)
    assert "on 2 hosts" in both[0].err
    assert_same_run(reader.folder / "run", reader.folder / "alone")


def test_fsdp_takes_all_the_devices(reader):
    reader.configure("fsdp: -1", mlp_config(reader.folder))
    check = reader.start("jaxresume train config.yaml --check --devices 4")
    assert "data 1, fsdp 4" in check.ends(0).out


def test_the_block_is_sharded_by_its_names_and_builds_outside_the_trainer(reader):
    defined = {"__name__": __name__}
    exec(reader.text("class Block"), defined)
    block = defined["Block"]
    assert block(6, 32, nnx.Rngs(0))(np.ones((2, 3, 6), "float32")).shape == (2, 3, 6)
    task = jr.Task(lambda rngs: block(6, 32, rngs), classifier.loss)
    found = specs(program_on(4, task, "mesh={fsdp: 2, tensor: 2}"))
    assert found["params/up/kernel"] == ("fsdp", "tensor")
    assert found["params/down/kernel"] == ("tensor", "fsdp")
