import importlib.metadata
import json

import jax
import pytest
from jax.experimental import pallas

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.tasks.find import find_family
from jaxresume.tools.plan import abstract, targets
from jaxresume.tools.plan.plan import plan
from jaxresume.training import flops
from tests.support import compilers
from tests.support.configs import mlp_config
from tests.support.runs import ROOT

SMALL = ["task={name: gpt, layers: 1, heads: 2, width: 32, dropout: 0.1}", "data.batch_size=64"]
TINY_LLAMA = "task={name: llama, layers: 2, heads: 4, kv_heads: 2, width: 64, vocab_size: 256}"
compiles = [pytest.mark.full, pytest.mark.process]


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


def test_flops_count_each_device_and_each_block_of_a_kernel():
    def square(x, out):
        out[...] = x[...] @ x[...]

    x, block = jax.numpy.ones((32, 8)), pallas.BlockSpec((8, 8), lambda row: (row, 0))
    kernel = pallas.pallas_call(square, x, grid=(4,), in_specs=[block], out_specs=block)
    mesh, rows = jax.sharding.Mesh(jax.devices(), "data"), jax.P("data")
    mapped = jax.shard_map(lambda x: x @ x, mesh=mesh, in_specs=rows, out_specs=rows)
    for function in (kernel, mapped):
        assert flops.count(jax.make_jaxpr(function)(x).jaxpr) == 4 * 2 * 8**3


@pytest.mark.full
def test_the_shape_comes_from_a_run_that_is_here_and_no_other(tmp_path):
    (tmp_path / "net.py").write_text(
        "import jaxresume as jr\nfrom jaxresume.tasks import mlp\n"
        "family = jr.Family(mlp.make_task, shape_keys=['hidden'])\n"
    )
    name = f"{tmp_path}/net.py:family"
    jr.train(mlp_config(tmp_path), [f"task={{name: '{name}', hidden: [5]}}", "train.steps=1"])
    for source, hidden in ((tmp_path / "run", [5]), ("gs://some-bucket/run", None)):
        config = load({**mlp_config(tmp_path), "task": {"name": name}}, [f"init_from={source}"])
        config, note = abstract.offline_shape(config, find_family(name))
        assert config.task.model_dump().get("hidden") == hidden
        assert (note is None) if hidden else ("is not on this machine" in note)


def test_gpus_offer_the_share_of_their_memory_that_jax_takes(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    machines = targets.find("H100-16")
    assert (machines.topology()["topology"], machines.memory // 2**30) == ("1x2x8", 59)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", ".9")
    assert (machines.memory // 2**30, "90%" in machines.note) == (71, True)
    with pytest.raises(jr.Refused, match="whole machines of 8"):
        targets.find("h100-12")


def test_a_missing_gpu_compiler_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", list)
    with pytest.raises(jr.Refused, match=r"needs the GPU compiler.*\[cuda13\]"):
        plan(ROOT / "configs/llama_1b.yaml", "h100-1")


def test_data_in_a_bucket_is_not_fetched(tmp_path):
    with pytest.raises(jr.Refused, match="makes no network call"):
        step_of(load(mlp_config(tmp_path), ["data.train=gs://some-bucket/a.npz"]))


def test_slices_go_by_their_cloud_names():
    found = [targets.find(name) for name in ("v5litepod-16", "v4-16", "V5P-8", "v6e-8")]
    assert [(s.shape, s.chips) for s in found] == [
        ("v5e:4x4", 16),
        ("v4:2x2x2", 8),
        ("v5p:2x2x1", 4),
        ("v6e:2x4", 8),
    ]
    for wrong, words in (("v5e-12", "Sizes: 1, 4, 8, 16"), ("h100", "v4, v5e, v5p, v6e")):
        with pytest.raises(jr.Refused, match=words):
            targets.find(wrong)


class TestWithTheRealCompiler:
    pytestmark = compiles

    @pytest.fixture
    def plan(self, processes, loopback_only):
        def run(code, name, target, *overrides):
            compilers.require(target)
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

    @pytest.mark.parametrize(
        ("name", "target", "gib", "parameters"),
        [
            ("llama_1b", "v5e-8", 6, 1_235_814_400),
            ("llama_8b", "v5e-32", 10, 8_030_261_248),
            ("llama_1b", "h100-1", 59, 1_235_814_400),
            ("llama_8b", "h100-8", 59, 8_030_261_248),
        ],
    )
    def test_the_large_llamas_fit(self, plan, name, target, gib, parameters):
        found = plan(0, name, target)
        print(found)
        assert found["parameters"] == parameters
        assert found["checkpoint_bytes"] / found["chips"] < found["bytes_per_chip"] < gib * 2**30

    @pytest.mark.parametrize(("target", "kernel"), [("v5e-4", "auto"), ("h100-4", "tokamax")])
    def test_lora_on_a_tensor_mesh(self, plan, target, kernel):
        compilers.require(target, kernel)
        tuning = ("train.lora={rank: 4}", "mesh.tensor=2", f"task.attention={kernel}")
        found = plan(0, "llama_1b", target, TINY_LLAMA, "data.sequence_length=256", *tuning)
        assert found["mesh"] == {"data": 1, "fsdp": 2, "tensor": 2}

    @pytest.mark.parametrize("target", ["v4-16", "v5p-8", "v6e-8", "v5e-1", "a100-2", "h200-16"])
    def test_each_generation(self, plan, target):
        assert plan(0, "own_task", target)["mesh"]["data"] == targets.find(target).chips

    def test_what_does_not_divide_or_fit_says_so(self, plan):
        found = plan(1, "own_task", "v5e-16", "data.batch_size=24")
        assert (found["divides"], "16 devices" in found["problem"]) == (False, True)
        huge = ("task.width=100000", "data.batch_size=1048576")
        found = plan(1, "own_task", "v5e-4", *huge)
        assert (found["divides"], found["fits"]) == (True, False)
        assert "train.microbatch_size=524288" in found["problem"]
