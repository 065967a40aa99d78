"""What every store must do. A new store needs one more test at the end of this file."""

import itertools
import os

import pytest

from jaxresume.checkpoint.folder import Folder
from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import (
    copies,
    files,
    growing,
    inputs,
    lease,
    paths,
    stores,
    transfer,
)
from jaxresume.storage.bucket import Bucket
from jaxresume.storage.lock import Lock, holder
from jaxresume.storage.store import Limits
from tests.support.bucket import inside, on_both
from tests.support.memory_service import MemoryService

CHECKS = {}


def check(function):
    """It is given an empty folder in the store, and one on the disk."""
    CHECKS[function.__name__] = function
    return function


def fill(root, *names):
    for name in names:
        files.make_folder((root / name).parent, parents=True)
        files.write(root / name, name.encode())


def contents(root):
    return {name: files.read(root / name) for name in files.sizes(root)}


@check
def what_is_absent_is_no_error(root, _):
    none = root / "none"
    assert (files.names(none), files.sizes(none), files.exists(none)) == ([], {}, False)
    assert (files.read(none), files.head(none, 1), files.find(none)) == (None, None, None)
    files.remove(none)
    with pytest.raises(SaveFailed, match="No such"):
        files.move(none, root / "other")


@check
def a_folder_is_listed_and_is_no_file(root, _):
    fill(root, "1/d/x", "1/y", "10/y", "1.txt")
    assert (files.names(root), files.numbered(root)) == (["1", "1.txt", "10"], [1, 10])
    assert files.sizes(root / "1") == {"d/x": 5, "y": 3}
    assert (files.read(root / "1"), files.find(root / "1")) == (None, None)
    assert [files.exists(root / name) for name in ("1", "1/y", "1/d/")] == [True] * 3
    assert files.names(root / "1.txt") == []


@check
def a_file_is_replaced_and_read_in_parts(root, _):
    path, store = root / "a", files.store_for(root)
    for content in (b"", b"older and longer", b"0123456789"):
        files.write(path, content)
        assert (files.read(path), files.head(path, 4)) == (content, content[:4])
    found = files.find(path)
    assert (found.path, found.size, files.names(root)) == (os.fspath(path), 10, ["a"])
    assert [store.read_part(found, at, 3) for at in (2, 8, 10)] == [b"234", b"89", b""]
    with store.open(path) as file:
        assert (file.seek(7), file.read(), inputs.head(str(path), 2)) == (7, b"789", b"01")


@check
def a_name_stands_for_a_file_a_folder_or_a_glob(root, _):
    fill(root, "d/b.txt", "d/a/c.md", "d/.hidden")
    expected = {"d": [b"d/a/c.md", b"d/b.txt"], "d/*.txt": [b"d/b.txt"], "d/b.txt": [b"d/b.txt"]}
    for name, content in expected.items():
        found = inputs.match(f"{root}/{name}")
        assert [path.read_bytes() for path in inputs.fetch(found.files)] == content
        assert (found.is_folder, found.is_file) == (name == "d", name == "d/b.txt")
    with pytest.raises(Refused, match="No such file"):
        inputs.match(f"{root}/none")


@check
def a_path_has_a_real_form_and_one_root(root, _):
    assert paths.lies_in(paths.real(root / "a"), root)
    # The parents of a URL go on past its bucket.
    above = itertools.takewhile(lambda folder: not paths.is_root(folder), [root, *root.parents])
    assert [*above][-1].parent in (files.Path("/"), root.parent)


@check
def a_draft_is_no_step_and_is_cleared_away(root, _):
    fill(root, "1/x")
    folder = Folder(root)
    folder.begin(2)
    fill(folder.draft(2), "x")
    assert folder.steps() == [1]
    folder.delete(1)
    Folder(root).clear_leftovers()
    assert files.names(root) == []


@check
def copying_moving_and_removing_leave_names_that_start_alike(root, _):
    fill(root, "1/d/x", "1/y", "10/y", "1.txt")
    files.store_for(root).copy(root / "1", root / "2", last=["y"])
    files.move(root / "10", root / "11")
    files.remove(root / "1")
    files.remove(root / "1")
    files.store_for(root).remove_hidden_folders(root)
    assert contents(root) == {"1.txt": b"1.txt", "11/y": b"10/y", "2/d/x": b"1/d/x", "2/y": b"1/y"}


@check
def a_file_grows_and_never_replaces_another(root, _):
    file = files.Appender(root / "a")
    file.add(b"a")
    file.sync()
    assert files.read(root / "a") == b"a"
    file.add(b"b")
    file.close()

    def write_again():
        other = files.Appender(root / "a")
        other.add(b"c")
        other.close()

    with pytest.raises(SaveFailed):
        write_again()
    assert files.read(root / "a") == b"ab"


@check
def files_go_to_and_from_the_disk(root, disk):
    fill(disk, "a")
    for source, target in ((disk / "a", root / "b/c"), (root / "b/c", root / "d")):
        transfer.copy_file(source, target)
    transfer.copy_file(root / "d", disk / "e")
    (copy,) = copies.fetch([files.find(root / "d")])
    assert (copy.name, copy.read_bytes(), files.read(disk / "e")) == ("d", b"a", b"a")


@check
def many_files_are_read_in_order(root, _):
    names = [str(number) for number in range(11)]
    fill(root, *names[1:])
    found = files.read_each([root / name for name in names])
    assert list(found) == [None, *(name.encode() for name in names[1:])]


@check
def a_lease_is_changed_only_from_the_version_that_was_seen(root, _):
    place, limits = files.store_for(root).lease_place(root), Limits()
    assert place.read(limits) is None
    assert [place.replace(None, content, limits) for content in (b"a", b"b")] == [True, False]
    first = place.read(limits)
    assert [place.replace(first, content, limits) for content in (b"c", b"d")] == [True, False]
    place.delete(first, limits)
    assert (first.content, place.read(limits).content) == (b"a", b"c")
    place.delete(place.read(limits), limits)
    assert (place.read(limits), files.names(root)) == (None, [])


@check
def a_lock_keeps_out_a_second_writer_until_it_is_released(root, _):
    assert (holder(root), holder(root / "none"), files.names(root)) == (None, None, [])
    for _ in range(2):
        lock = Lock(root)
        try:
            lock.sign()
            with pytest.raises(Refused, match=f"is in use by process {os.getpid()} on"):
                Lock(root)
            assert f"process {os.getpid()} on" in holder(root)
            lock.check()
        finally:
            lock.release()
        assert holder(root) is None


def run_check(name, root, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    monkeypatch.setattr(lease, "_RENEWALS_IN_A_TERM", 100)
    folders = files.resolve(f"{root}/my run"), files.resolve(tmp_path / "disk")
    for folder in folders:
        files.make_folder(folder)
    CHECKS[name](*folders)


@pytest.mark.parametrize("name", CHECKS)
def test_on_a_disk(name, tmp_path, monkeypatch):
    run_check(name, tmp_path, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", CHECKS)
@on_both
@inside
def test_in_a_bucket(name, bucket, tmp_path, monkeypatch):
    run_check(name, bucket.url, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", CHECKS)
def test_with_a_provider_that_one_line_adds(name, tmp_path, monkeypatch):
    monkeypatch.setitem(stores.BY_SCHEME, "az://", Bucket(MemoryService()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run_check(name, "az://in-memory", tmp_path, monkeypatch)
