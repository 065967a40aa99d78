"""Frozen leaves are stored once, checked at each save, and never cost the run."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.checkpoint import manifest, orbax_io, snapshot
from jaxresume.checkpoint.leaves import named
from jaxresume.storage import files
from jaxresume.tools.verify import verify
from tests.support import spoiled_saves as spoiled
from tests.support.frozen_loop import BASE_BYTES, copies, expected, loop, make_state, once_saved
from tests.support.loops import make_stream
from tests.support.runs import bits, flip_a_bit, largest_file, on_disk, steps

full = pytest.mark.full


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen") / "run"
    loop(folder, stop_at=5)
    return folder


@pytest.fixture
def run(stopped, run_dir):
    """A run with checkpoints 4 and 5, in another place than where it was made."""
    return shutil.copytree(stopped, run_dir)


def saved(run, step):
    return json.loads((run / f"checkpoints/{step}/manifest.json").read_text())


def test_they_are_written_once_and_never_copied_on_the_devices(run_dir, monkeypatch):
    written, snapshots = [], []
    begin_save, copy = orbax_io.begin_save, snapshot.copy
    monkeypatch.setattr(
        orbax_io, "begin_save", lambda *x: written.append([*named(x[1])]) or begin_save(*x)
    )
    monkeypatch.setattr(snapshot, "copy", lambda *x: snapshots.extend(named(x[0])) or copy(*x))
    loop(run_dir, stop_at=3)
    assert bits(loop(run_dir).state) == bits(expected())
    assert written == [["base/rows", "base/whole"], *[["adapter"]] * 5]
    assert set(snapshots) == {"adapter", "loss"}
    (copy,) = copies(run_dir)
    reference = {"digest": copy.name, "leaves": written[0], "changed": []}
    assert (saved(run_dir, 8)["format"], saved(run_dir, 8)["frozen"]) == (2, reference)
    assert sum(files.sizes(files.resolve(run_dir / "checkpoints/8")).values()) < BASE_BYTES / 10


def test_a_leaf_that_changes_goes_into_the_steps_until_it_has_settled(run_dir, caplog):
    seen = {}

    def change(run):
        if run.step == 3:
            run.state["base"]["whole"] += 1
        seen[run.step] = bits(run.state)

    loop(run_dir, each=change, keep_last=None)
    assert caplog.text.count("named in `frozen` has changed: base/whole.") == 1
    references = [saved(run_dir, step)["frozen"] for step in (2, 4, 6, 8)]
    assert [x["changed"] for x in references] == [[], ["base/whole"], [], []]
    first, second, third, fourth = (x["digest"] for x in references)
    assert first == second != third == fourth
    for step in (2, 4, 6, 8):
        assert bits(jr.restore(run_dir, step)) == seen[step]


@full
def test_a_leaf_that_always_changes_resumes_exactly(run_dir, tmp_path):
    def decay(run):
        run.state["base"]["rows"] //= 2

    loop(run_dir, each=decay, stop_at=3)
    baseline = loop(tmp_path / "baseline", each=decay, frozen=None, every_steps=None)
    assert bits(loop(run_dir, each=decay).state) == bits(baseline.state)
    assert len(copies(run_dir)) == 1
    plain = saved(tmp_path / "baseline", 8)
    assert (plain["format"], "frozen" in plain) == (1, False)
    assert not (tmp_path / "baseline/frozen").exists()


def test_the_set_may_change_and_a_copy_goes_with_its_last_checkpoint(run):
    (first,) = copies(run)
    loop(run, frozen="base/rows/", stop_at=6)
    assert len(copies(run)) == 2
    assert verify(run).ok
    loop(run, frozen=[], stop_at=7)
    assert len(copies(run)) == 1
    assert not first.exists()
    assert bits(loop(run, frozen=[]).state) == bits(expected())
    assert copies(run) == []


@pytest.mark.parametrize("lost", ["data/data.json", pytest.param("manifest.json", marks=full)])
def test_a_copy_stays_while_a_checkpoint_that_was_set_aside_may_need_it(run, lost, caplog):
    before = copies(run)
    (run / "checkpoints/5" / lost).unlink()
    assert bits(loop(run, frozen=[]).state) == bits(expected())
    assert "Checkpoint 5 is damaged" in caplog.text
    assert copies(run) == before


@full
def test_a_copy_that_this_attempt_has_not_restored_is_read_before_it_is_trusted(run, caplog):
    (first,) = copies(run)
    loop(run, frozen=["base/rows"], stop_at=6, keep_last=None)
    flip_a_bit(largest_file(first))
    loop(run, keep_last=None)
    assert "does not match its digest. Writing it again" in caplog.text
    assert verify(run).ok


@full
def test_runs_that_share_the_folder_by_a_link_prune_none_of_each_others_copies(run, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/frozen").symlink_to(run / "frozen")
    loop(tmp_path / "other", seed=1, stop_at=1)
    assert verify(run).ok
    assert len(copies(run)) == 2


HARM = {
    "a flipped bit": lambda copy: flip_a_bit(largest_file(copy)),
    "no folder": lambda copy: shutil.rmtree(copy.parent),
    "no manifest": lambda copy: (copy / "manifest.json").unlink(),
    "a short file": lambda copy: os.truncate(largest_file(copy), 100),
    "no index": lambda copy: (copy / "state/manifest.ocdbt").unlink(),
}


@pytest.mark.parametrize(
    "harm", [pytest.param(name, marks=[full] * (n > 1)) for n, name in enumerate(HARM)]
)
def test_a_damaged_copy_is_repaired_from_the_initial_state_or_else_refused(run, harm, caplog):
    (copy,) = copies(run)
    HARM[harm](copy)
    before = on_disk(run)
    with pytest.raises(jr.Refused, match=rf"(?s)other values.*Put {copy} back.*init_from"):
        loop(run, seed=1)
    with pytest.raises(jr.Refused, match=r"(?s)could not be made.*/gone.*Put .* back"):
        loop(run, init_from=run.parent / "gone")
    assert on_disk(run) == before
    ended = loop(run, seed=1, init_from=lambda _: make_state(), keep_last=None)
    assert bits(ended.state) == bits(expected())
    assert "resuming from step 5" in caplog.text
    assert (steps(run), copies(run)) == ([4, 5, 6, 8], [copy])
    assert verify(run).ok
    assert not (run / "damaged").exists()
    assert (run / "frozen/damaged" / copy.name).exists() == (harm != "no folder")


@full
def test_a_finished_run_is_repaired_too(run):
    loop(run)
    shutil.rmtree(run / "frozen")
    loop(run)
    assert bits(jr.restore(run)) == bits(expected())
    assert sorted(os.listdir(run / "attempts")) == ["1", "2"]


def test_damage_to_a_step_still_falls_back_and_calls_no_init_from(run):
    flip_a_bit(largest_file(run / "checkpoints/5"))
    assert bits(loop(run, seed=1, init_from=lambda _: 1 / 0).state) == bits(expected())
    assert os.listdir(run / "damaged") == ["5"]


@pytest.mark.parametrize("harm", ["no folder", pytest.param("a short file", marks=full)])
def test_a_copy_that_is_lost_under_a_live_run_is_written_again(run, harm, caplog):
    def lose(now):
        if now.step == 7:
            once_saved(run, 6)
            HARM[harm](*copies(run))

    loop(run, each=lose)
    assert "Writing it again" in caplog.text
    assert bits(jr.restore(run, 6)) == bits(expected(6))
    assert verify(run).ok


def test_a_copy_with_a_wrong_bit_is_never_committed(run_dir, monkeypatch):
    monkeypatch.setattr("jaxresume.checkpoint.draft_check._SAMPLE_LEAVES", 0)
    monkeypatch.setattr(orbax_io, "begin_save", spoiled.spoiling(spoiled.flip_a_bit))
    with pytest.raises(jr.SaveFailed, match=r"the frozen leaves: .* does not match its digest"):
        loop(run_dir)
    assert (steps(run_dir), copies(run_dir)) == ([], [])


@pytest.mark.parametrize("version", ["3", "6", "0"])
def test_a_flipped_bit_in_the_format_number_is_damage(run, version):
    file = run / "checkpoints/5/manifest.json"
    file.write_text(file.read_text().replace('"format": 2', f'"format": {version}'))
    with pytest.raises(manifest.Damaged):
        manifest.read(files.resolve(file.parent))


@pytest.mark.parametrize(
    ("frozen", "message"),
    [
        (["base/row"], "'base/row', which is not in the state. Did you mean base/rows"),
        (["base", "adapter"], "the whole state"),
        ({"base": True, "adapter": False}, "takes names"),
        ([("base", "rows")], "takes names"),
        (True, "takes names"),
    ],
)
def test_bad_names_are_refused_before_anything_is_written(run_dir, frozen, message):
    with pytest.raises(jr.Refused, match=message):
        loop(run_dir, frozen=frozen)
    assert not run_dir.exists()


@full
def test_the_longest_path_that_is_not_refused_works(tmp_path):
    def of_length(length):
        path = str(tmp_path / "lr[0.1]")
        while len(path) < length:
            path += "/" + "x" * (100 if length - len(path) > 200 else length - len(path) - 1)
        return path

    with pytest.raises(jr.Refused, match="leaves no room"):
        loop(of_length(3961))
    loop(of_length(3960), stop_at=1)
    assert verify(of_length(3960)).ok


@full
def test_an_nnx_model_and_its_optimizer_resume_with_a_frozen_layer(run_dir, tmp_path):
    head = nnx.All(nnx.Param, nnx.PathContains(1))

    def make():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(1, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adamw(0.1), wrt=head)

    @nnx.jit
    def update(model, optimizer, ids):
        gradient = nnx.grad(lambda m: (m(ids[:, None]) ** 2).mean(), argnums=nnx.DiffState(0, head))
        optimizer.update(model, gradient(model))

    def train(directory, **options):
        with jr.Run(directory, make, make_stream(), **options) as run:
            for batch in run:
                update(*run.state, batch["id"])
        return bits(run.state)

    train(run_dir, steps=2, frozen="0/layers/0")
    assert train(run_dir, steps=3, frozen="0/layers/0") == train(tmp_path / "plain", steps=3)
    assert len(saved(run_dir, 3)["frozen"]["leaves"]) == 2
    assert saved(run_dir, 3)["frozen"] == saved(run_dir, 2)["frozen"]


def test_the_free_space_that_is_needed_counts_them_once(run_dir, monkeypatch, caplog):
    monkeypatch.setattr(files, "free_space", lambda _: BASE_BYTES)
    loop(run_dir, stop_at=1)
    assert "3 more checkpoints of 8.2 kB each, and 264.2 kB for the frozen leaves" in caplog.text
    caplog.clear()
    loop(run_dir, stop_at=2)
    assert "needs space" not in caplog.text


@full
def test_any_kind_of_leaf_may_be_frozen(run_dir):
    def make():
        odd = {"host": np.arange(6.0), "key": jax.random.key(1), "rate": 0.5, "text": "a"}
        odd |= {"empty": jnp.ones(0), "weak": jnp.asarray(2.0), "mask": [jnp.full(3, -jnp.inf)]}
        model = nnx.Linear(3, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return {"odd": odd, "model": nnx.state(model), "n": jnp.int32(0)}

    for limit in (1, 2):
        with jr.Run(run_dir, make(), make_stream(), steps=limit, frozen=["odd", "model"]) as run:
            for _ in run:
                run.state = {**run.state, "n": run.state["n"] + 1}
    wanted = {**make(), "n": jnp.int32(2)}
    assert bits(run.state) == bits(wanted) == bits(jr.restore(run_dir, like=wanted))
    assert run.state["odd"]["weak"].weak_type
    assert saved(run_dir, 2)["not_finite"] == ["odd/mask/0"]
    assert len(saved(run_dir, 2)["frozen"]["leaves"]) == 5
    assert len(copies(run_dir)) == 1


@full
def test_a_state_that_was_donated_before_the_loop_is_stored_at_the_first_save(run_dir):
    double = jax.jit(lambda state: {**state, "adapter": state["adapter"] * 2}, donate_argnums=0)
    with jr.Run(run_dir, make_state, make_stream(), steps=1, frozen="base") as run:
        state = double(run.state)
        for _ in run:
            run.state = state = double(state)
    assert bits(jr.restore(run_dir)) == bits(state)
    assert len(copies(run_dir)) == 1
