"""File systems that cannot do what a save needs are found by the trial at the start."""

import errno
import os

import pytest

from jaxresume.checkpoint.folder import Folder
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import files, mounts
from tests.support.loops import loop


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my bucket/run/checkpoints").mkdir(parents=True)
    return Folder(files.resolve(tmp_path / "my bucket/run/checkpoints"))


def rename_only_files(monkeypatch, number):
    """Like gcsfuse, it does rename a folder with no file in it."""
    rename = os.rename

    def limited(source, target):
        if any(names for _, _, names in os.walk(source)):
            raise OSError(number, os.strerror(number), os.fspath(source))
        rename(source, target)

    monkeypatch.setattr(os, "rename", limited)


def mount(monkeypatch, tmp_path, *lines):
    root = str(tmp_path.resolve()).replace(" ", "\\040")
    table = ["/dev/sda1 / ext4", *(line.replace("TMP", root) for line in lines)]
    (tmp_path / "mounts").write_text("".join(f"{line} rw 0 0\n" for line in table))
    monkeypatch.setattr(mounts, "_TABLE", tmp_path / "mounts")


@pytest.mark.parametrize(
    ("number", "who"),
    [
        (errno.EMFILE, "gcsfuse"),
        (errno.ENOSYS, "this file system"),
        (errno.EXDEV, "this file system"),
    ],
)
def test_one_that_cannot_rename_a_folder_is_refused(folder, monkeypatch, number, who):
    rename_only_files(monkeypatch, number)
    with pytest.raises(Refused, match=f"{who} cannot do that .* as gs://BUCKET/PATH"):
        folder.try_storage()
    assert os.listdir(folder.path) == []


def test_an_error_that_may_pass_is_no_refusal(folder, monkeypatch):
    rename_only_files(monkeypatch, errno.EIO)
    with pytest.raises(SaveFailed, match="Input/output error"):
        folder.try_storage()


def test_any_other_rename_on_gcsfuse_points_to_a_url(folder, monkeypatch):
    rename_only_files(monkeypatch, errno.EMFILE)
    files.write(folder.path / "a", b"a")
    with pytest.raises(SaveFailed, match=r"Too many open files\. gcsfuse .* gs://"):
        files.move(folder.path, folder.path.parent / "other")


@pytest.mark.parametrize(
    ("lines", "warned"),
    [
        ([], False),
        ([r"name TMP/my\040bucket fuse.gcsfuse"], True),
        (["gcsfuse TMP fuse"], True),
        (["name TMP/my fuse.gcsfuse"], False),
        ([r"none TMP/my\040bucket/run tmpfs", "name TMP fuse.gcsfuse"], False),
    ],
)
def test_a_gcsfuse_that_renames_is_warned_of(folder, monkeypatch, tmp_path, caplog, lines, warned):
    mount(monkeypatch, tmp_path, *lines)
    (tmp_path / "link").symlink_to(folder.path)
    Folder(files.resolve(tmp_path / "link")).try_storage()
    assert ("gs://BUCKET/PATH" in caplog.text) == warned
    assert os.listdir(folder.path) == []


def test_a_run_is_refused_before_its_first_step(run_dir, monkeypatch):
    rename_only_files(monkeypatch, errno.EMFILE)
    with pytest.raises(Refused, match="gs://"):
        loop(run_dir, each=lambda _: pytest.fail("It took a step."))
