"""Each change to a folder of steps, cut short after every number of requests."""

import contextlib
import itertools

import pytest

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.manifest import Manifest
from jaxresume.errors import Refused, SaveFailed
from jaxresume.run.resume import init_from
from jaxresume.storage import files
from tests.support.bucket import also_on_s3_in_full, inside

pytestmark = also_on_s3_in_full

WRITTEN = {"state/d/a": b"a", "state/_METADATA": b"b", "commit_success.txt": b"c"}
FOREIGN = {"notes/a": b"mine", "5.old/a": b"mine", "50/a": b"mine"}


def save(folder, step):
    folder.begin(step)
    for name, content in WRITTEN.items():
        files.write(folder.draft(step) / name, content)
    folder.commit(Manifest(step, {}, {}, [], manifest.list_files(folder.draft(step)), RunFacts()))


def is_whole(path):
    with contextlib.suppress(manifest.Damaged):
        manifest.check_files(path, manifest.read(path))
        return True
    return False


def cuts(bucket, tmp_path, change, saved):
    """The run after each cut: in the bucket, and copied out. The last change is not cut."""
    for count in itertools.count():
        run = files.resolve(f"{bucket.url}/{count}")
        for name, content in FOREIGN.items():
            bucket.put(f"{count}/checkpoints/{name}", content)
        if saved:
            save(Folder(run / "checkpoints"), 5)
        bucket.fault("^(write|copy|delete)", 403, after=count)
        with contextlib.suppress(SaveFailed):
            change(Folder(run / "checkpoints"), run)
        was_cut = bucket.struck()
        bucket.heal()
        copy = files.resolve(bucket.download(str(count), tmp_path / str(count)))
        for place in (run, copy):
            folder = Folder(place / "checkpoints")
            yield folder, place
            assert [files.read(folder.path / name) for name in FOREIGN] == [b"mine"] * 3
        if not was_cut:
            assert count > len(WRITTEN)
            return


@pytest.mark.parametrize("saving", [True, False])
@inside
def test_a_step_is_whole_or_absent_wherever_a_save_or_a_prune_ends(bucket, tmp_path, saving):
    def change(folder, _):
        save(folder, 5) if saving else folder.delete(5)

    for folder, _ in cuts(bucket, tmp_path, change, saved=not saving):
        listed = 5 in folder.steps()
        assert is_whole(folder.of(5)) or not listed
        left = files.sizes(folder.of(5))
        assert set(WRITTEN) <= set(left) or "commit_success.txt" not in left
        if not listed:
            with pytest.raises(Refused):
                init_from.find(folder.of(5))
        folder.clear_leftovers()
        assert files.names(folder.path) == ["5"] * listed + ["5.old", "50", "notes"]


@inside
def test_a_step_being_set_aside_is_never_lost(bucket, tmp_path):
    def change(folder, run):
        folder.set_aside(5, run / "damaged")

    for folder, run in cuts(bucket, tmp_path, change, saved=True):
        folder.clear_leftovers()
        if 5 in folder.steps():
            change(folder, run)
        kept = files.names(run / "damaged")
        assert kept in (["5"], ["5", "5.2"])
        assert all(is_whole(run / "damaged" / name) for name in kept)
        assert files.names(folder.path) == ["5.old", "50", "notes"]


@inside
def test_a_save_never_writes_over_a_folder_that_it_did_not_make(bucket):
    bucket.put("steps/5/a", b"mine")
    folder = Folder(files.resolve(f"{bucket.url}/steps"))
    with pytest.raises(SaveFailed, match="is there already"):
        folder.begin(5)
    folder.clear_leftovers()
    assert bucket.objects() == {"steps/5/a": b"mine"}


@inside
def test_neither_the_probe_nor_a_late_write_to_a_failed_save_becomes_a_step(bucket):
    folder = Folder(files.resolve(f"{bucket.url}/steps"))
    files.write(folder.draft(0), b"probe")
    folder.begin(5)
    assert folder.steps() == []
    folder.clear_leftovers()
    bucket.put("steps/5/state/d/late", b"from another host")
    assert folder.steps() == []
    Folder(folder.path).clear_leftovers()
    assert bucket.objects() == {}
