"""Look at a run directory from outside."""

import json
import os
import warnings
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxresume.checkpoint.leaves import is_key, named
from jaxresume.tools.history import history as read_history

ROOT = Path(__file__).parents[2]


def history(run):
    return list(read_history(run))


def steps(run):
    folder = Path(run) / "checkpoints"
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isdigit())


def lines(run, kind):
    """What each attempt wrote to one of its journals, superseded or not."""
    files = Path(run).glob(f"attempts/*/{kind}/*.jsonl")
    ordered = sorted(files, key=lambda file: (int(file.parents[1].name), int(file.stem)))
    return [json.loads(text) for file in ordered for text in file.read_text().split("\n")[1:-1]]


def saves(run):
    return [line["step"] for line in lines(run, "saves")]


def ending(run, attempt):
    return json.loads((Path(run) / f"attempts/{attempt}/end.json").read_text())


def bits(tree):
    """Each leaf's type and bytes, so that == compares bit for bit."""
    arrays = {
        name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in named(tree).items()
    }
    return {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in arrays.items()}


def saved_state(run, step=None):
    """A checkpoint's state as stock Orbax loads it, with the leaves of its frozen copy."""
    path = Path(run) / "checkpoints" / str(step or steps(run)[-1])
    state = _by_stock_orbax(path / "state")
    if frozen := json.loads((path / "manifest.json").read_text()).get("frozen"):
        copy = _by_stock_orbax(Path(run) / "frozen" / frozen["digest"] / "state")
        return jax.tree.map(
            lambda a, b: b if a is None else a, state, copy, is_leaf=lambda x: x is None
        )
    return state


def _by_stock_orbax(path):
    checkpointer = ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(path).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    with warnings.catch_warnings(action="ignore"):
        return checkpointer.restore(path, restore_args=as_numpy)


def assert_same_run(run, baseline):
    assert history(run) == history(baseline) != []
    assert steps(run)[-1] == steps(baseline)[-1]
    assert bits(saved_state(run)) == bits(saved_state(baseline)) != {}


def on_disk(folder):
    files = (path for path in Path(folder).rglob("*"))
    return {
        str(path): path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns) for path in files
    }


def flip_a_bit(file, at=0.5):
    content = bytearray(file.read_bytes())
    content[int(len(content) * at)] ^= 0x04
    file.write_bytes(content)


def largest_file(checkpoint):
    return max(checkpoint.glob("state/**/d/*"), key=lambda file: file.stat().st_size)
