"""Adapters on stacked layers, by themselves and beside `peft`."""

import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint.leaves import named
from jaxresume.job import prepare
from jaxresume.training import lora
from jaxresume.training.program import Program

SHAPE = {"layers": 2, "heads": 4, "kv_heads": 2, "width": 32, "hidden": 48, "vocab_size": 64}
TOKENS = np.random.default_rng(0).integers(0, 64, (5, 4, 13), "int32")
PROJECTIONS = [f"self_attn/{x}_proj" for x in "qkvo"] + [
    f"mlp/{x}_proj" for x in ("gate", "up", "down")
]


def configured(folder):
    np.savez(folder / "tokens.npz", tokens=TOKENS[0])
    return {
        "run_dir": folder / "run",
        "task": {"name": "llama", **SHAPE, "remat": True},
        "data": {"train": folder / "tokens.npz", "batch_size": 4},
        "train": {"steps": 5, "lora": {"rank": 4, "alpha": 12}},
        "optimizer": {"learning_rate": 0.01, "weight_decay": 0.1, "clip_norm": 0.5},
    }


def build(folder, *overrides):
    job = prepare(configured(folder), overrides)
    return Program(job.task, job.config, jax.devices())


def test_every_projection_has_an_adapter_for_each_layer(tmp_path):
    state = build(tmp_path, "mesh={data: 1, fsdp: 2, tensor: 2}").abstract_state
    adapters = named(lora.split(state["params"])[1])
    assert {*adapters} == {f"layers/{x}/lora_{y}" for x in PROJECTIONS for y in "ab"}
    a, b = (adapters[f"layers/mlp/up_proj/lora_{x}"] for x in "ab")
    assert (a.shape, b.shape) == ((2, 32, 4), (2, 4, 48))
    assert (a.sharding.shard_shape(a.shape), b.sharding.shard_shape(b.shape)) == (
        (2, 16, 4),
        (2, 2, 24),
    )
    with pytest.raises(jr.Refused, match=r"stacked: layers/.* Write 'layers/mlp' for all"):
        build(tmp_path, "train.freeze=layers/0/mlp")


@pytest.mark.full
def test_casting_frozen_layers_one_at_a_time_changes_no_loss(tmp_path):
    choices = (["train.lora=null"], ["train.lora.targets=q_proj"])
    losses = []
    for choice in choices:
        program = build(tmp_path, "train.precision=bfloat16", *choice)
        batch = {"tokens": TOKENS[0], "example_mask": np.ones(4, bool)}
        losses.append(program.train_step(5)(program.initial_state(), batch)[1]["loss"].item())
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "gpt"])
def test_an_adapter_on_the_table_that_the_loss_reads_is_trained_and_sampled_from(tmp_path, name):
    config = configured(tmp_path)
    config["task"] = {"name": name, "layers": 1, "heads": 2, "width": 16}
    table = {"llama": "lm_head", "gpt": "tokens"}[name]
    more = [f"train.lora.targets=[{table}, mlp*]", "eval.prompt=Hi"]
    result = jr.train(config, [*more, "train.precision=bfloat16"])
    adapters = named(lora.split(result.state["params"])[1])
    assert any(name.startswith(table) for name in adapters)
    assert all(np.abs(x).max() > 0 for x in adapters.values())
    assert result.sample.startswith("Hi")


@pytest.mark.full
def test_five_adamw_steps_have_the_losses_and_the_adapters_of_peft(tmp_path):
    torch, peft, transformers = map(pytest.importorskip, ("torch", "peft", "transformers"))
    program = build(tmp_path)
    state, train = program.initial_state(), program.train_step(5)
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=64,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            rms_norm_eps=1e-5,
        )
    )
    theirs = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    )
    peft_s_own = base.model.layers[0].mlp.down_proj.lora_A["default"].weight.detach()
    ours = np.asarray(state["params"]["layers"]["mlp"]["down_proj"]["lora_a"])
    assert ours.std() == pytest.approx(peft_s_own.std().item(), rel=0.15)
    base.load_state_dict({name: torch.tensor(x) for name, x in as_in_peft(state).items()})
    weights = [x for x in theirs.parameters() if x.requires_grad]
    adamw = torch.optim.AdamW(weights, lr=0.01, weight_decay=0.1)
    for tokens in TOKENS:
        state, metrics = train(state, {"tokens": tokens, "example_mask": np.ones(4, bool)})
        loss = theirs(torch.tensor(tokens).long(), labels=torch.tensor(tokens).long()).loss
        adamw.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.5)
        adamw.step()
        assert metrics["loss"].item() == pytest.approx(loss.item(), abs=1e-5)
        assert metrics["gradient_norm"].item() == pytest.approx(norm.item(), rel=1e-3)
    for name, weight in as_in_peft(state).items():
        np.testing.assert_allclose(weight, base.state_dict()[name], atol=2e-4, err_msg=name)


def as_in_peft(state):
    endings = {"kernel": "base_layer", "lora_a": "lora_A.default", "lora_b": "lora_B.default"}
    params = {name: np.array(x) for name, x in named(state["params"]).items()}
    weights = {
        "lm_head.weight": params.pop("lm_head/kernel").T,
        "model.embed_tokens.weight": params.pop("embed_tokens/embedding"),
        "model.norm.weight": params.pop("norm/scale"),
    }
    for name, stack in params.items():
        _, *path, last = name.split("/")
        path += [endings[last]] if last in endings else []
        weights |= {f"model.layers.{n}.{'.'.join(path)}.weight": x.T for n, x in enumerate(stack)}
    return weights
