"""Where a check stops short of what a launch does, and says so."""

import shutil

import huggingface_hub.constants
import pytest

import jaxresume as jr
from jaxresume import dry_run
from jaxresume.checkpoint.reading import read, safetensors_file
from jaxresume.config.load import load
from jaxresume.dry_run import Machines
from jaxresume.tools.check.check import check
from tests.check.test_agreement import HERE, agree
from tests.pretrained.models import qwen2_tensors, text_config, write_model
from tests.support.configs import mlp_config
from tests.support.runs import ROOT, steps

LLAMA = {"name": "llama"}


@pytest.mark.full
def test_pretrained_weights_are_compared_and_not_read(tmp_path, monkeypatch):
    tensors = qwen2_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    config = text_config(tmp_path, LLAMA, init_from=write_model(tmp_path / "model", tensors))
    with monkeypatch.context() as patch:
        patch.delattr(safetensors_file.Tensor, "rows")
        found = check(load(config, ["train.lora={}"]), HERE)
    assert "names and shapes fit" in found.unchecked[0]
    del tensors["model.norm.weight"]
    write_model(tmp_path / "model", tensors)
    assert "lacks the weights model.norm.weight" in agree(config, [], tmp_path)[1]


def test_weights_on_the_hub_are_not_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    download = huggingface_hub.hf_hub_download

    def from_the_cache(*arguments, **options):
        assert options["local_files_only"]
        return download(*arguments, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_the_cache)
    repository, commit = tmp_path / "models--some--model", "a" * 40
    write_model(repository / "snapshots" / commit, qwen2_tensors())
    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / "tokenizer.json").touch()
    config = load(text_config(tmp_path, LLAMA, init_from=f"some/model@{commit}"))
    assert "names and shapes fit" in check(config, HERE).unchecked[0]
    (repository / "snapshots" / commit / "model.safetensors").unlink()
    assert "would have to be downloaded" in check(config, HERE).unchecked[0]


def test_a_familys_own_loader_is_not_called(tmp_path):
    loader = "load_weights=lambda *_: 1 / 0, is_pretrained=bool"
    source = (ROOT / "tests/support/task.py").read_text()
    (tmp_path / "mine.py").write_text(f"{source}\nfamily = jr.Family(make_task, {loader})\n")
    config = {**mlp_config(tmp_path), "task": {"name": f"{tmp_path}/mine.py:family"}}
    assert "own load_weights" in check(load(config, ["init_from=x"]), HERE).unchecked[0]


@pytest.mark.process
def test_a_checkpoint_that_is_pruned_meanwhile_is_no_damage(job, run_dir, tmp_path, monkeypatch):
    shutil.copytree(job.baseline, run_dir)
    older, newest = steps(run_dir)
    (run_dir / f"checkpoints/{newest}").rename(tmp_path / "coming")
    look = read.check

    def look_after_a_save(path, step):
        if step == older:
            (tmp_path / "coming").rename(run_dir / f"checkpoints/{newest}")
            shutil.rmtree(path)
        return look(path, step)

    monkeypatch.setattr(read, "check", look_after_a_save)
    found = check(load(job.config, [f"run_dir={run_dir}"]), HERE)
    assert (found.step, found.damaged) == (newest, [])


@pytest.mark.parametrize(
    "remote",
    ["data.train=/mnt/a.npz", "data.eval=~/a.npz", "data.train=${stdlib}/*.py", "init_from=../a"],
)
def test_a_remote_file_is_left_out_and_the_rest_is_checked(tmp_path, monkeypatch, remote):
    config = mlp_config(tmp_path)
    monkeypatch.chdir(tmp_path)
    own = ["run_dir=run", "data.train=train.npz", "data.eval=eval.npz", remote]
    machines = Machines("tpu", 4, is_this_one=False, is_remote=True)
    own.append("optimizer.groups=[{match: '*kernel', name: muon}]")
    assert "remote file" in check(load(config, own), machines).unchecked[0]
    for mistake, message in {
        "optimizer.lr=3": "optimizer.lr",
        "optimizer.groups=[{match: bias, weight_decy: 0}]": "optimizer.groups.0.weight_decy",
        "task.width=3": "task.width",
        "mesh.fsdp=3": "do not fit the 4 devices",
        "data.batch_size=6": "does not divide",
    }.items():
        with pytest.raises(jr.Refused, match=message):
            check(load(config, [*own, mistake]), machines)


def test_only_a_check_declines_a_large_download():
    dry_run.require_small("gs://b/a.npz", 10**9)
    with dry_run.active(HERE), pytest.raises(dry_run.CannotCheck, match=r"has 1\.0 GB"):
        dry_run.require_small("gs://b/a.npz", 10**9)
