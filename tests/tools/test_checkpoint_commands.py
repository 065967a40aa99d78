"""The Orbax command line, on what stock Orbax wrote and on our own checkpoints."""

import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from orbax.checkpoint import v1
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.checkpoint import zarr_io
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.leaves import is_key
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import entries
from jaxresume.cli.main import app
from jaxresume.run.checkpoints import checkpoints
from jaxresume.storage import files
from jaxresume.tools.diff import diff
from jaxresume.tools.export import export
from jaxresume.tools.inspect import inspect
from jaxresume.tools.verify import verify
from tests.support.loops import loop
from tests.support.runs import ROOT, bits, flip_a_bit, largest_file, on_disk, saved_state
from tests.tools.saved import LAYOUTS, save_once, tree

TRAINED = ROOT / "tests/fixtures/format-1/run"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Saved on eight devices. This process has four."""
    folder = tmp_path_factory.mktemp("stock")
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "8"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run(
        [sys.executable, "-m", "tests.tools.saved", folder], env=env, cwd=ROOT, check=True
    )
    return folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    loop(run, keep_last=2, keep_every_steps=4)
    return run


@pytest.fixture
def run(finished, run_dir):
    """Its steps are 4, 8 and 9."""
    return shutil.copytree(finished, run_dir)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(entries, "_PIECE_ELEMENTS", 1000)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_stock_checkpoint_is_described_and_restored(stock, layout, small_pieces):
    restored = jr.restore(stock / layout)
    assert bits(restored) == bits(tree())
    assert jax.tree.structure(restored) == jax.tree.structure(tree())
    assert [key.dtype for key in restored["keys"]] == [key.dtype for key in tree()["keys"]]
    assert isinstance(restored["params"]["rows"], jax.Array)
    assert type(restored["count"]) is int
    seen = {
        leaf.name: (leaf.dtype, leaf.shape, leaf.bytes) for leaf in inspect(stock / layout).leaves
    }
    assert seen["params/columns"] == ("bfloat16", [3, 16], 96)
    assert seen["keys/1"] == ("key<rbg>", [2], 32)
    code, said = command("verify", stock / layout)
    assert code == 0
    assert "changed values cannot be detected" in said
    assert diff(stock / layout, stock / "v1").differences == []


@pytest.mark.parametrize("layout", ["v0-manager", "v1-manager"])
def test_steps_of_a_stock_manager_are_chosen_by_number_or_metric(stock, layout):
    path = stock / layout
    rows = checkpoints(path)
    assert [(row.step, row.metrics) for row in rows] == [(0, {"loss": 1}), (10, {"loss": 2})]
    chosen = [inspect(path, step).path for step in (0, "best", "latest", "max:loss")]
    assert chosen == [rows[0].path] * 2 + [rows[1].path] * 2
    with pytest.raises(jr.Refused, match="one of: loss"):
        inspect(path, "max:accuracy")


def test_several_items_go_under_their_names(stock, tmp_path):
    assert inspect(stock / "items").items == {"data/metadata": {"next_index": 5}}
    assert jr.restore(stock / "items", only="model/name") == "tiny"
    export(stock / "items", tmp_path / "all")
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "all")["model"]["name"] == "tiny"
    export(stock / "items", tmp_path / "all.npz")
    with np.load(tmp_path / "all.npz") as file:
        assert (sorted(file), file["model/name"]) == (
            ["model/name", "model/w", "optimizer/mu"],
            "tiny",
        )


def test_exports_load_in_the_libraries_that_own_their_formats(stock, tmp_path, small_pieces):
    for name in ("a.safetensors", "a.npz", "orbax"):
        export(stock / "v0", tmp_path / name)
    assert bits(safetensors.numpy.load_file(tmp_path / "a.safetensors")) == bits(tree())
    widened = tree()
    widened["params"]["columns"] = widened["params"]["columns"].astype("float32")
    with np.load(tmp_path / "a.npz") as file:
        assert bits(dict(file)) == bits(widened)
    loads = (ocp.StandardCheckpointer().restore, v1.load)
    for load in loads:
        assert bits(load(tmp_path / "orbax")) == bits(tree())
        placed = load(tmp_path / "orbax", tree(shift=1))
        assert bits(placed) == bits(tree())
        assert is_key(placed["keys"][1])
    assert diff(tmp_path / "orbax", stock / "v0").differences == []
    assert sorted(os.listdir(tmp_path)) == ["a.npz", "a.safetensors", "orbax"]


def test_every_kind_of_leaf_of_ours_passes_its_digest_in_pieces(run_dir, tmp_path, small_pieces):
    state = {
        "deep": jnp.arange(2 * 3 * 1500.0).reshape(2, 3, 1500),
        "double": np.linspace(0, 1, 2500),
        "complex": jnp.arange(1200) * 1j,
        "mask": jnp.arange(2001) % 3 == 0,
        "half": jnp.arange(1111, dtype="bfloat16"),
        "empty": jnp.zeros((0, 3)),
        "key": jax.random.key(1),
        "python": [True, 2, 0.5],
    }
    wanted = bits({**state, "n": jnp.int32(1)})
    save_once(run_dir, state)
    assert verify(run_dir).ok
    assert bits(jr.restore(run_dir)) == wanted
    assert not jax.config.jax_enable_x64
    for name in ("a.safetensors", "a.npz", "orbax"):
        export(run_dir, tmp_path / name)
    assert bits(safetensors.numpy.load_file(tmp_path / "a.safetensors")) == wanted
    assert bits(v1.load(tmp_path / "orbax")) == wanted
    with np.load(tmp_path / "a.npz") as file:
        assert bits(dict(file)) | {"half": wanted["half"]} == wanted
    values = inspect(run_dir, only="deep", statistics=True).leaves[0].statistics
    assert (values.min, values.max, values.mean) == (0, 8999, pytest.approx(4499.5))
    assert values.std == pytest.approx(np.arange(9000).std())


def test_a_subtree_is_cast_and_placed_like_a_given_tree(stock, tmp_path):
    params = jax.tree.map(lambda x: x.astype("float16"), tree()["params"])
    assert bits(jr.restore(stock / "v1", only="params", dtype=jnp.float16)) == bits(params)
    placed = jr.restore(stock / "v1", only="params", like=params)
    assert placed["rows"].sharding == params["rows"].sharding
    both = jr.restore(stock / "v1", only=["wide", "keys/1"], dtype="float16")
    assert bits(both) == {name: bits(tree())[name] for name in ("wide", "keys/1")}
    export(stock / "v1", tmp_path / "w.safetensors", only="params/", dtype="float16")
    assert bits(safetensors.numpy.load_file(tmp_path / "w.safetensors")) == bits(params)
    with pytest.raises(jr.Refused, match=r"rows is stored as float32\[64, 96\]"):
        jr.restore(stock / "v1", only="params", like={"rows": jnp.zeros(3)})


def test_a_cast_that_would_overflow_is_refused(run_dir, tmp_path):
    save_once(run_dir, {"mask": jnp.array([-jnp.inf]), "w": jnp.array([1.0, 1e6])})
    with pytest.raises(jr.Refused, match=r"w holds 1e\+06"):
        export(run_dir, tmp_path / "w.npz", dtype="float16")
    assert os.listdir(tmp_path) == ["run"]


def test_the_listing_says_why_each_step_was_saved_and_is_kept(run):
    rows = json.loads(command("checkpoints", run, "--json")[1])
    told = [(row["step"], row["epoch"], row["offset"], row["kept_for"]) for row in rows]
    assert told == [
        (4, 1, 4, ["milestone"]),
        (8, 2, 8, ["recent", "milestone"]),
        (9, 3, 0, ["recent"]),
    ]
    assert rows[0]["saved_for"] == ["milestone"]
    assert checkpoints(run / "checkpoints") == checkpoints(run)
    assert inspect(run, 4).iterator["examples"] == 14
    flip_a_bit(run / "checkpoints/8/manifest.json")
    assert [bool(row.problem) for row in checkpoints(run)] == [False, True, False]


def test_best_goes_by_the_evaluations_in_the_history():
    assert [sorted(row.metrics) for row in checkpoints(TRAINED)] == [[], ["accuracy", "loss"]]
    best = jr.restore(TRAINED, "best", only="params")
    assert bits(best) == bits(saved_state(TRAINED, 7)["params"])


def test_a_flipped_bit_is_named_and_never_exported(run, tmp_path):
    flip_a_bit(largest_file(run / "checkpoints/9"))
    code, said = command("verify", run, "--json")
    problems = [[p["leaf"] for p in one["problems"]] for one in json.loads(said)["checkpoints"]]
    assert (code, problems) == (1, [[], [], ["w"]])
    assert command("verify", run, "--step", 8)[0] == 0
    (tmp_path / "w.npz").write_bytes(b"mine")
    before = on_disk(tmp_path)
    for use in (
        lambda: export(run, tmp_path / "w.npz", overwrite=True),
        lambda: jr.restore(run),
        lambda: diff(run, run, 8, 9),
    ):
        with pytest.raises(Damaged, match="9 is damaged: w does not match its digest"):
            use()
    assert on_disk(tmp_path) == before


def test_no_file_of_ours_can_be_lost_unnoticed(run):
    step = run / "checkpoints/9"
    for name in files.sizes(files.resolve(step)):
        content = (step / name).read_bytes()
        (step / name).unlink()
        assert not verify(step).ok, name
        (step / name).write_bytes(content)
    assert verify(step).ok


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 100)])
@pytest.mark.parametrize(("layout", "pattern"), [("v0-files", "params.rows/3.0"), ("v1", "**/d/*")])
def test_a_stock_array_that_does_not_read_is_named(stock, tmp_path, layout, pattern, harm):
    copy = shutil.copytree(stock / layout, tmp_path / "copy")
    harm(max(copy.glob(pattern), key=lambda file: file.stat().st_size))
    assert "params/rows" in [problem.leaf for problem in verify(copy).checkpoints[0].problems]


def test_diff_tells_values_types_and_structure_apart(tmp_path):
    same = {"nan": jnp.array([jnp.nan])}
    a = {**same, "w": jnp.array([3.0, 0, 4]), "cast": jnp.ones(2), "shape": jnp.ones(2), "a": 1}
    b = {**same, "w": jnp.array([3.0, 0, 3]), "cast": jnp.ones(2, "bfloat16"), "shape": jnp.ones(3)}
    runs = save_once(tmp_path / "a", a), save_once(tmp_path / "b", b)
    found = {each.name: each for each in diff(*runs).differences}
    assert sorted(found) == ["a", "cast", "shape", "w"]
    assert vars(found["w"].distance) == {"changed": 1, "elements": 3, "max_abs": 1, "relative": 0.2}
    assert (found["cast"].distance.changed, found["shape"].distance, found["a"].b) == (
        0,
        None,
        None,
    )
    code, said = command("diff", *runs)
    assert (code, "int64[], only in A" in said) == (1, True)
    assert command("diff", *runs, "--only", "nan")[0] == 0


@pytest.fixture
def prune_at_first_read(run, monkeypatch):
    def arm(step):
        folder, pieces = Folder(files.resolve(run / "checkpoints")), zarr_io.Stored.pieces

        def pruned_first(stored):
            if step in folder.steps():
                folder.delete(step)
            return pieces(stored)

        monkeypatch.setattr(zarr_io.Stored, "pieces", pruned_first)

    return arm


def test_a_step_pruned_under_the_reader_is_not_damage(run, prune_at_first_read):
    prune_at_first_read(4)
    result = verify(run)
    assert (result.ok, len(result.checkpoints)) == (True, 2)
    prune_at_first_read(9)
    assert jr.restore(run)["count"] == 8
    prune_at_first_read(8)
    with pytest.raises(jr.Refused):
        verify(run, 8)


def test_nothing_is_overwritten_unasked_and_some_things_never(run, tmp_path):
    for out in (tmp_path / "w.npz", tmp_path / "orbax"):
        export(run, out, 4)
        with pytest.raises(jr.Refused, match="--overwrite"):
            export(run, out)
        export(run, out, overwrite=True)
    assert jr.restore(tmp_path / "orbax")["count"] == np.load(tmp_path / "w.npz")["count"] == 9
    before = on_disk(tmp_path)
    for out in (run, run / "checkpoints/4", run / "checkpoints/9/w.npz", run / "attempts"):
        with pytest.raises(jr.Refused):
            export(run, out, overwrite=True)
    assert on_disk(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("checkpoints RUN/nowhere", "There is nothing at"),
        ("verify RUN/attempts", "is not a run, a folder of steps or an Orbax checkpoint"),
        ("inspect RUN/run.json", "is not a run"),
        ("inspect RUN/checkpoints/5", "The steps beside it are 4, 8, 9"),
        ("inspect RUN --step 5", "has no step 5. Choose from: 4, 8, 9"),
        ("inspect RUN --step last", "is not a step"),
        ("inspect RUN --step best", "No step has a value for 'loss'"),
        ("inspect RUN --only cont", "Did you mean count?"),
        ("restore RUN --out RUN/w.pt", "Cannot write a .pt file"),
        ("restore RUN --out RUN/w.npz --dtype int8", "not a floating-point dtype"),
        ("restore RUN --out RUN/w.npz --dtype bfloat16", "cannot hold bfloat16"),
    ],
)
def test_a_mistake_is_refused_in_one_line(finished, arguments, message):
    with pytest.raises(jr.Refused) as refusal:
        command(*(word.replace("RUN", str(finished)) for word in arguments.split()))
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.process
def test_the_command_needs_no_accelerator(processes, finished, tmp_path):
    out = tmp_path / "w.safetensors"
    arguments = ("restore", finished, "--out", out, "--json")
    done = processes.jaxresume(*arguments, env={"JAX_PLATFORMS": "cuda"}).ends(0)
    assert (json.loads(done.out)["checked"], done.err) == ("digests", "")
    assert bits(safetensors.numpy.load_file(out)) == bits(saved_state(finished))


def test_an_index_that_does_not_decompress_is_damage_to_verify_and_to_a_resume(run):
    (index,) = run.glob("checkpoints/9/state/d/*")
    content = index.read_bytes()
    flip_a_bit(index, at=(content.index(b"\x28\xb5\x2f\xfd") + 0.5) / len(content))
    assert not verify(run, 9).ok
    loop(run, keep_last=2, keep_every_steps=4)
    assert os.listdir(run / "damaged") == ["9"]
