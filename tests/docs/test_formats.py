"""The page's layouts and programs fit the runs and the stores that tests/fixtures/ keeps."""

import json
import re
import shutil

import pytest

from tests.support.runs import ROOT
from tests.tokens.stores import documents

PAGE = "docs/reference/formats.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

FIXTURES = ROOT / "tests/fixtures"
WITHOUT_JAXRESUME = "import sys; sys.modules['jaxresume'] = None"
# The page leaves Orbax's own files to Orbax.
OF_ORBAX = {"_CHECKPOINT_METADATA", "orbax.checkpoint", "commit_success.txt"}


def patterns_of(layout):
    """One for each line. An indented line is inside the folder above it."""
    paths, folder = [], ""
    for line in layout.splitlines():
        name = re.split(r" {2,}", line.strip())[0]
        if line.startswith(" "):
            paths = [path for path in paths if path != folder] + [folder + name]
        else:
            paths.append(folder := name)
    for path in paths:
        pattern = re.sub(r"\[.*\]", "", path).replace(".", r"\.")
        pattern = re.sub(r"<[^>]+>|\d{5}", "[0-9a-f]+", pattern)
        pattern = re.sub("^(RUN|DIR)/", "", pattern).replace("SPLIT", "(train|eval)")
        yield pattern + ".+" * path.endswith("/")


def unlisted(folder, layout):
    files = [x for x in folder.rglob("*") if x.is_file() and x.name not in OF_ORBAX]
    assert files
    names, patterns = [str(x.relative_to(folder)) for x in files], list(patterns_of(layout))
    return [name for name in names if not any(re.fullmatch(x, name) for x in patterns)]


@pytest.mark.parametrize("version", [1, 2, 4, 8, 16])
def test_the_layout_of_a_run_has_every_file(reader, version):
    assert unlisted(FIXTURES / f"format-{version}/run", reader.text("RUN/run.json")) == []


def test_the_layouts_of_token_stores_have_every_file(reader):
    for version in (1, 2):
        assert unlisted(FIXTURES / f"tokens-{version}/store", reader.text("bookmark.json")) == []
    assert unlisted(FIXTURES / "tokens-4/store", reader.text("DIR/unfinished-")) == []


def test_stock_orbax_loads_a_checkpoint(reader):
    step = FIXTURES / "format-8/run/checkpoints/7"
    printed = reader.python(
        'items["data"]',
        before=WITHOUT_JAXRESUME,
        after="import jax, json; print(json.dumps([cursor, len(jax.tree.leaves(params))]))",
        replace={"/absolute/RUN/checkpoints/100": step},
        devices=4,
    ).out
    cursor, count = json.loads(printed)
    leaves = json.loads((step / "manifest.json").read_text())["leaves"]
    assert cursor == json.loads((step / "data/data.json").read_text())
    assert count == sum(name.startswith("params/") for name in leaves)


def test_a_step_and_its_frozen_copy_give_the_whole_state(reader):
    run = FIXTURES / "format-2/run"
    manifest = json.loads((run / "checkpoints/7/manifest.json").read_text())
    printed = reader.python(
        "frozen/DIGEST",
        before=WITHOUT_JAXRESUME,
        after="print(len(jax.tree.leaves(step)), len(jax.tree.leaves(state)))",
        replace={"/absolute/RUN": run, "/100": "/7", "DIGEST": manifest["frozen"]["digest"]},
    ).out
    whole = len(manifest["leaves"])
    assert printed.split() == [str(whole - len(manifest["frozen"]["leaves"])), str(whole)]


@pytest.mark.parametrize("version", [1, 2])
def test_numpy_reads_the_documents_of_a_store(reader, version):
    store = shutil.copytree(FIXTURES / f"tokens-{version}/store", reader.folder / "tokens")
    after = "print([document.tolist() for document in documents])"
    printed = reader.python("np.fromfile", before=WITHOUT_JAXRESUME, after=after).out
    assert json.loads(printed) == documents(store)
