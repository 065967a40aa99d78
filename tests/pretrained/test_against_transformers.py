"""The same models in `transformers` and `peft`. One test downloads SmolLM2-135M-Instruct."""

import json

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.tasks.huggingface import llama_config, model_folder
from jaxresume.tools.export import export
from tests.pretrained.models import QWEN2, TEXT, text_config
from tests.support.runs import history

pytestmark = pytest.mark.full

LLAMA = {"name": "llama"}
LLAMA3 = {"rope_parameters": {**QWEN2["rope_scaling"], "rope_theta": 500.0}}
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 16))
LEARNING = {"name": "adamw", "learning_rate": 0.01}


@pytest.fixture
def gap(torch):
    def gap(ours, theirs, tokens=TOKENS):
        with torch.no_grad():
            logits = theirs(torch.tensor(tokens)).logits.numpy()
        print(f"largest difference: {(largest := np.abs(ours(tokens) - logits).max()):.2g}")
        return largest

    return gap


@pytest.mark.parametrize(
    ("kind", "dtype", "keys"),
    [
        ("llama", "bfloat16", {**LLAMA3, "tie_word_embeddings": True}),
        ("llama", "float32", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
        ("qwen2", "float16", {"tie_word_embeddings": True}),
        ("qwen3", "float32", {"head_dim": 16, "attention_bias": True}),
        ("mistral", "float32", {"head_dim": 4, "sliding_window": 16}),
    ],
)
def test_logits_in_and_out(torch, make, load, gap, tmp_path, monkeypatch, kind, dtype, keys):
    model = make(kind, getattr(torch, dtype), **keys)
    mesh = {"data": 1, "fsdp": 2, "tensor": 2}
    config = text_config(tmp_path, LLAMA, init_from=model, mesh=mesh)
    ours = jr.train(config).model
    assert gap(ours, load(model)) < 1e-4
    monkeypatch.setattr(model_folder, "_LARGEST_FILE", 30_000)
    export(tmp_path / "run", tmp_path / "out", transformers=True)
    again = load(tmp_path / "out")
    assert gap(ours, again) < 1e-4
    assert type(again) is type(load(model))
    assert getattr(again.config, "sliding_window", None) == keys.get("sliding_window")


@pytest.mark.parametrize("kind", llama_config.ARCHITECTURES)
def test_missing_keys_get_the_defaults_of_transformers(transformers, kind):
    spelled_out = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    assert llama_config.read("a", spelled_out) == llama_config.read("b", {"model_type": kind})


def test_a_model_that_was_trained_from_scratch_goes_out(load, gap, tmp_path):
    task = {**LLAMA, "layers": 2, "width": 32, "kv_heads": 1, "qk_norm": True}
    ours = jr.train(text_config(tmp_path, task, steps=3, optimizer=LEARNING)).model
    export(tmp_path / "run", tmp_path / "out", transformers=True)
    theirs = load(tmp_path / "out")
    assert (theirs.config.model_type, theirs.config.max_position_embeddings) == ("qwen3", 16)
    assert gap(ours, theirs) < 1e-4


def test_five_steps_of_adamw_have_the_losses_of_pytorch(torch, make, load, tmp_path):
    model, rows = make("qwen2", **LLAMA3), np.random.default_rng(1).integers(0, 32, (20, 17))
    np.savez(tmp_path / "rows.npz", tokens=rows)
    optimizer = {**LEARNING, "weight_decay": 0.1, "b2": 0.95, "decay_only_matrices": True}
    config = text_config(tmp_path, LLAMA, steps=5, init_from=model, optimizer=optimizer)
    config["data"] = {"train": str(tmp_path / "rows.npz"), "batch_size": 4, "shuffle": False}
    jr.train(config)
    ours = [row["loss"] for row in history(tmp_path / "run") if "loss" in row]

    theirs, losses = load(model).train(), []
    groups = [  # Only matrices decay.
        {"params": [x for x in theirs.parameters() if (x.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, 0.1), (False, 0.0))
    ]
    adamw = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for batch in torch.tensor(rows).split(4):
        loss = theirs(batch, labels=batch).loss
        adamw.zero_grad()
        loss.backward()
        adamw.step()
        losses.append(loss.item())
    print(f"largest difference in a loss: {np.abs(np.subtract(ours, losses)).max():.2g}")
    np.testing.assert_allclose(ours, losses, atol=1e-5, rtol=0)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("qwen3", {}),
        ("qwen2", {"targets": ["embed_tokens", "lm_head", "k_proj"], "also_train": "v_proj/bias"}),
        ("llama", {"targets": ["up_proj"], "also_train": ["lm_head", "params/norm"]}),
        ("gpt2", {}),
        ("gpt2", {"targets": ["blocks/1/mlp_out", "qkv"], "also_train": "mlp_norm"}),
    ],
)
def test_adapters_alone_and_merged(make, load, gap, tmp_path, kind, lora):
    peft = pytest.importorskip("peft")
    model, task = make(kind), {"name": "gpt"} if kind == "gpt2" else LLAMA
    train = {"lora": {"rank": 4, "alpha": 10, **lora}, "ema_decay": 0.5}
    config = text_config(tmp_path, task, 3, init_from=model, optimizer=LEARNING, train=train)
    ours = jr.train(config).model
    export(tmp_path / "run", tmp_path / "merged", transformers=True)
    export(tmp_path / "run", tmp_path / "adapters", peft=True)
    assert gap(ours, load(model)) > 0.05
    assert gap(ours, load(tmp_path / "merged")) < 1e-4
    assert gap(ours, peft.PeftModel.from_pretrained(load(model), tmp_path / "adapters")) < 1e-4
    assert gap(ours, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapters")) < 1e-4


@pytest.mark.process
def test_smollm2_in_and_out(processes, torch, transformers, load, gap, tmp_path):
    name, chats = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "chats.jsonl"
    turns = [{"role": "user", "content": "Name a fruit."}, {"role": "assistant", "content": "Fig."}]
    chats.write_text((json.dumps({"messages": turns}) + "\n") * 8)
    store = f"--out={tmp_path}/tokens"
    processes.jaxresume("prepare", chats, store, f"--tokenizer={name}", "--chat").ends(0)
    config = text_config(tmp_path, LLAMA, init_from=name, train={"lora": {"targets": "q_proj"}})
    config["data"] = {"train": f"{tmp_path}/tokens", "batch_size": 4, "sequence_length": 48}
    ours = jr.train(config | {"mesh": {"data": 1, "fsdp": 4}}).model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = np.array([tokenizer(TEXT.read_text())["input_ids"][:64]])
    # After thirty layers, float32 itself is off by about 1e-4. So the reference is in float64.
    exact = load(name).double()
    rounding = gap(lambda x: load(name)(torch.tensor(x)).logits.detach().numpy(), exact, tokens)
    assert gap(ours, exact, tokens) < min(3 * rounding, 5e-4)

    export(tmp_path / "run", tmp_path / "adapters", peft=True)
    adapters = json.loads((tmp_path / "adapters/adapter_config.json").read_text())
    assert (adapters["base_model_name_or_path"], len(adapters["revision"])) == (name, 40)
    export(tmp_path / "run", tmp_path / "out", transformers=True, dtype="bfloat16")
    theirs, own = (
        load(tmp_path / "out"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert gap(ours, theirs, tokens) < 5e-4
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    prompts = [
        one.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        for one in (own, tokenizer)
    ]
    assert prompts[0]["input_ids"].tolist() == prompts[1]["input_ids"].tolist()
    answer = own.decode(theirs.generate(**prompts[0], max_new_tokens=40)[0])
    assert answer.endswith("Paris.<|im_end|>")
