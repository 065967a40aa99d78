"""`jaxresume examples`, from a checkout. tests/test_examples.py runs it from a wheel."""

import os
import tarfile

import pytest
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume import shipped
from jaxresume.cli.main import app
from jaxresume.tools.examples import FOLDERS, SOURCE_ARCHIVE, copy_examples
from tests.support.runs import ROOT


def test_every_file_is_copied_and_the_scripts_are_executable(tmp_path):
    written = copy_examples(f"{tmp_path}/new/folder").written
    found = (path for name in FOLDERS for path in (ROOT / name).rglob("*") if path.is_file())
    originals = {str(path.relative_to(ROOT)): path for path in found if path.suffix != ".pyc"}
    assert set(written) == {*originals, SOURCE_ARCHIVE}
    for name, original in originals.items():
        copy = tmp_path / "new/folder" / name
        assert copy.read_bytes() == original.read_bytes()
        assert os.access(copy, os.X_OK) == os.access(original, os.X_OK), name
    with tarfile.open(tmp_path / "new/folder" / SOURCE_ARCHIVE) as archive:
        assert {"pyproject.toml", "jaxresume/trainer.py", *originals} < set(archive.getnames())


def test_nothing_is_overwritten(tmp_path, caplog):
    count = len(copy_examples(str(tmp_path)).written)
    (tmp_path / "configs/demo.yaml").write_text("mine")
    for name in ("gpu.yaml", "own_task.yaml"):
        (tmp_path / "configs" / name).unlink()
    (tmp_path / "configs/gpu.yaml").symlink_to(tmp_path / "nowhere")
    assert CliRunner().invoke(app, ["examples", str(tmp_path)]).stdout.splitlines() == [
        f"wrote 1 file to {tmp_path}",
        f"already there, and identical: {count - 3}",
        "kept your configs/demo.yaml, which differs from the installed one",
        "kept your configs/gpu.yaml, which differs from the installed one",
    ]
    assert (tmp_path / "configs/demo.yaml").read_text() == "mine"
    assert not (tmp_path / "nowhere").exists()
    assert not caplog.text


def test_an_archive_of_another_version_gets_a_warning(tmp_path, caplog):
    (tmp_path / "tpu_scripts").mkdir()
    (tmp_path / SOURCE_ARCHIVE).write_text("older")
    assert copy_examples(str(tmp_path)).different == [SOURCE_ARCHIVE]
    assert "differs from the installed jaxresume" in caplog.text


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("gs://bucket/a", "Give a folder on this machine"),
        (f"{ROOT}/pyproject.toml", "Not a directory. Give a folder that can be written"),
        (str(ROOT), "is where the examples come from"),
        ("", "Cannot use the path"),
    ],
    ids=["bucket", "file", "checkout", "empty"],
)
def test_a_folder_that_cannot_take_them_is_refused(folder, message):
    with pytest.raises(jr.Refused, match=message):
        copy_examples(folder)


def test_an_installation_that_lacks_them_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "IN_A_WHEEL", tmp_path)
    with pytest.raises(jr.Refused, match=r"configs is missing\. Install jaxresume again"):
        copy_examples(f"{tmp_path}/copy")
    assert not (tmp_path / "copy").exists()
