import importlib.util
import json

import jax
import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.tasks.find import find_family
from jaxresume.tools.plan import abstract, slices
from jaxresume.training import flops
from tests.support.configs import mlp_config
from tests.support.runs import ROOT

SMALL = ["task={name: gpt, layers: 1, heads: 2, width: 32, dropout: 0.1}", "data.batch_size=64"]
compiles = [
    pytest.mark.full,
    pytest.mark.process,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra"),
]


def step_of(config, devices=1):
    task, _ = abstract.offline_task(config, find_family(config.task.name))
    return abstract.abstract_step(task, config, jax.devices()[:devices])


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("more", ["mesh.fsdp=2", "train.fixed_reduction=true"])
def test_the_step_lowers_for_accelerators_without_its_data(platform, more):
    config = load(ROOT / "configs/gpt2_124m.yaml", [*SMALL, "train.microbatch_size=16", more])
    step = step_of(config, devices=4)
    exported = jax.export.export(step.function, platforms=[platform])(step.state, step.batch)
    assert (exported.platforms, exported.nr_devices) == ((platform,), 4)
    assert step.batch["tokens"].shape == (64, 1025)


@pytest.mark.parametrize("microbatch", [16, 4])
def test_flops_count_every_microbatch(tmp_path, microbatch):
    step = step_of(load(mlp_config(tmp_path), [f"train.microbatch_size={microbatch}"]))
    weights = 6 * 48 + 48 * 16 + 16 * 3
    # Forward, and twice that backward; the input needs no gradient.
    expected = 16 * (6 * weights - 2 * 6 * 48)
    assert flops.count(step.function.trace(step.state, step.batch).jaxpr.jaxpr) == expected


def test_flops_of_a_convolution():
    def convolve(x, kernel):
        return jax.lax.conv(x, kernel, (1, 1), "SAME")

    jaxpr = jax.make_jaxpr(convolve)(jax.numpy.ones((2, 3, 8, 8)), jax.numpy.ones((5, 3, 3, 3)))
    assert flops.count(jaxpr.jaxpr) == 2 * (2 * 5 * 8 * 8) * (3 * 3 * 3)


def test_data_in_a_bucket_is_not_fetched(tmp_path):
    with pytest.raises(jr.Refused, match="makes no network call"):
        step_of(load(mlp_config(tmp_path), ["data.train=gs://some-bucket/a.npz"]))


def test_slices_go_by_their_cloud_names():
    found = [slices.find(name) for name in ("v5litepod-16", "v4-16", "V5P-8", "v6e-8")]
    assert [(s.topology, s.chips) for s in found] == [
        ("v5e:4x4", 16),
        ("v4:2x2x2", 8),
        ("v5p:2x2x1", 4),
        ("v6e:2x4", 8),
    ]
    for wrong, words in (("v5e-12", "Sizes: 1, 4, 8, 16"), ("h100", "v4, v5e, v5p, v6e")):
        with pytest.raises(jr.Refused, match=words):
            slices.find(wrong)


class TestWithTheRealCompiler:
    pytestmark = compiles

    @pytest.fixture
    def plan(self, processes, loopback_only):
        def run(code, name, target, *overrides):
            arguments = ("plan", f"configs/{name}.yaml", *overrides, f"--target={target}", "--json")
            process = processes.jaxresume(*arguments, prefix=loopback_only)
            assert process.popen.wait(1200) == code, process.err
            return json.loads(process.out)

        return run

    @pytest.mark.parametrize(("name", "target"), [("gpt2_124m", "v5e-16"), ("tpu_v5e_8", "v5e-8")])
    def test_the_shipped_configs_fit(self, plan, name, target):
        found = plan(0, name, target)
        print(found)
        assert found["checkpoint_bytes"] < found["bytes_per_chip"] < 16 * 2**30

    @pytest.mark.parametrize("target", ["v4-16", "v5p-8", "v6e-8", "v5e-1"])
    def test_each_generation(self, plan, target):
        assert plan(0, "own_task", target)["mesh"]["data"] == slices.find(target).chips

    def test_what_does_not_divide_or_fit_says_so(self, plan):
        found = plan(1, "own_task", "v5e-16", "data.batch_size=24")
        assert (found["divides"], "16 devices" in found["problem"]) == (False, True)
        huge = ("task.width=100000", "data.batch_size=1048576")
        found = plan(1, "own_task", "v5e-4", *huge)
        assert (found["divides"], found["fits"]) == (True, False)
        assert "train.microbatch_size=524288" in found["problem"]
