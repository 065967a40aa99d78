import pytest

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.training import patterns

Q, NORM, EMBED = "layers/self_attn/q_proj/kernel", "layers/input_layernorm/scale", "embed/embedding"
ONE, TEN = "blocks/1/norm/scale", "blocks/10/qkv/kernel"
NAMES, STACKED = [Q, NORM, EMBED, "norm/scale", ONE, TEN], [Q, NORM]
LEAST = {"run_dir": "r", "task": {"name": "mlp"}, "data": {"batch_size": 2}, "train": {"steps": 1}}


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["q_proj", "*q_proj*", ".*q_proj.*", "?_proj", "*_proj/kernel", Q, f"params/{Q}"], [Q]),
        (["layers/*/q_proj/kernel", "layers.*.self_attn.q_proj", "params.layers.self_attn"], [Q]),
        (["embed", "embed/", "embed*", "*/embed/*"], [EMBED]),
        (["blocks/1", "blocks/1/*", "blocks.1", "blocks/[0-3]", "params/blocks/1"], [ONE]),
        (["norm"], ["norm/scale", ONE]),
        (["params/norm"], ["norm/scale"]),
        (["*norm", "scale"], [NORM, "norm/scale", ONE]),
        (["*", "params", "params/*"], NAMES),
    ],
)
def test_a_pattern_matches_whole_parts_of_a_name(spellings, expected):
    for pattern in spellings:
        assert patterns.find("key", pattern, dict.fromkeys(NAMES, ()), STACKED) == expected, pattern


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("qproj", f"The nearest names: {Q}, "),
        ("proj", "must match whole parts"),
        ("p*", "matches none"),
        ("", "matches none"),
        ("blocks/2", "The nearest names: blocks/"),
        ("layers/0", "stacked: layers/self_attn.* Write 'layers' for all"),
        ("layers/[0-3]/*", "stacked"),
        ("model.layers.11.self_attn.q_proj", "Write 'layers/self_attn/q_proj' for all"),
    ],
)
def test_a_pattern_that_matches_nothing_is_explained(pattern, message):
    with pytest.raises(jr.Refused, match=f"^train.freeze: .*{message}"):
        patterns.find("train.freeze", pattern, dict.fromkeys(NAMES, ()), STACKED)


def test_one_pattern_needs_no_list_and_no_quotes_on_the_command_line():
    train = load(LEAST, ["train.freeze=*norm", "train.lora.targets=q_proj"]).train
    assert (train.freeze, train.lora.targets) == (["*norm"], ["q_proj"])
    assert load(LEAST, ["train.freeze=null", "train.lora={}"]).train.freeze == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lora.rnk=4", r"unknown key train\.lora\.rnk\. Did you mean rank"),
        ("train.lora.rank=0", r"train\.lora\.rank must be greater"),
        ("train.lora.alpha=0", r"train\.lora\.alpha must be greater"),
        ("train.lora.targets=[]", r"train\.lora\.targets must name a weight"),
        ("train.lora=true", r"train\.lora must be a section"),
        ("train.freeze=[0]", r"train\.freeze must be a pattern"),
        ("train.freeze=false", r"train\.freeze must be a pattern"),
        ("train.freeze=[*norm, head]", r"Put quotes around text that begins with \*"),
    ],
)
def test_a_bad_key_is_named(override, message):
    with pytest.raises(jr.Refused, match=message):
        load(LEAST, [override])


@pytest.mark.parametrize(("name", "table"), [("llama", "embed_tokens"), ("gpt", "tokens")])
def test_the_head_of_a_tied_model_points_to_its_embedding(tmp_path, name, table):
    (tmp_path / "a.txt").write_text("text " * 99)
    tied = ["task.tie_embeddings=true"] * (name == "llama")
    small = [f"task.name={name}", "task.layers=1", f"run_dir={tmp_path}/run", "data.batch_size=4"]
    overrides = [*small, *tied, f"data.train={tmp_path}/a.txt", "train.lora.also_train=[lm_head]"]
    with pytest.raises(jr.Refused, match=f"tied to the embedding, .* Write '{table}'"):
        jr.train(LEAST, overrides)
