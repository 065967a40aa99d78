"""Buckets with a hierarchical namespace, and buckets that bill for what was deleted."""

import pytest

import jaxresume as jr
from jaxresume.checkpoint.folder import Folder
from jaxresume.storage import files
from jaxresume.storage.gcs import client
from tests.bucket.test_runs import assert_ends_on_the_baseline, run_in
from tests.support.bucket import inside
from tests.support.loops import loop


class FolderService:
    """Stands in for the gRPC service that gcsfs asks about folders. The emulator has none."""

    def __init__(self, bucket):
        from google.api_core import exceptions
        from google.cloud import storage_control_v2

        self._bucket, self._errors, self._types = bucket, exceptions, storage_control_v2
        self._root = f"projects/_/buckets/{bucket.name}/folders/"
        self.may_delete = True

    def _existing(self, request):
        key = request.name.removeprefix(self._root).rstrip("/") + "/"
        if key not in self._bucket.folders():
            raise self._errors.NotFound(key)
        return key

    def _folder(self, key):
        return self._types.Folder(name=self._root + key)

    async def get_storage_layout(self, **_):
        return self._types.StorageLayout(hierarchical_namespace={"enabled": True})

    async def get_folder(self, request, **_):
        return self._folder(self._existing(request))

    async def create_folder(self, request, **_):
        self._bucket.make_folder(request.folder_id)

    async def delete_folder(self, request, **_):
        key = self._existing(request)
        if not self.may_delete:
            raise self._errors.PermissionDenied("no")
        below = [name for name in self._bucket.folders() if name.startswith(key)]
        if below != [key] or self._bucket.objects(key):
            raise self._errors.FailedPrecondition(f"{key} is not empty")
        self._bucket.delete_folder(key)

    async def list_folders(self, request, **_):
        async def pages():
            for key in self._bucket.folders():
                if key.startswith(request.prefix):
                    yield self._folder(key)

        return pages()


def make_hierarchical(bucket, monkeypatch):
    store, service = client.orbax_file_system(), FolderService(bucket)
    assert type(store).__name__ == "ExtendedGcsFileSystem"
    monkeypatch.setattr(store, "_serves_control_api", lambda: True)
    monkeypatch.setattr(store, "_storage_control_client", service)
    return service


@pytest.mark.parametrize("left", ["an unfinished step", "only its empty folders"])
@inside
def test_a_step_whose_save_was_cut_short_is_saved_again(bucket, tmp_path, monkeypatch, said, left):
    make_hierarchical(bucket, monkeypatch)
    run = run_in(bucket, monkeypatch)
    # From the middle of this save on, the process changes nothing there, as after a kill.
    bucket.fault(r"^(write|delete) run/checkpoints/6/(manifest.json|commit_success.txt)", 403)
    bucket.fault(r"^delete run/checkpoints/6", 403)
    with pytest.raises(jr.SaveFailed):
        loop(run)
    bucket.heal()
    assert bucket.objects("run/checkpoints/6/state/")
    if left == "only its empty folders":
        bucket.delete("run/checkpoints/6")

    assert len(loop(run).seen) == 6
    assert_ends_on_the_baseline(bucket, tmp_path)
    assert not [name for name in bucket.folders() if name.startswith("run/checkpoints/3/")]
    assert not any("empty folders" in message for message in said)


@inside
def test_a_step_that_was_set_aside_leaves_no_folder(bucket, monkeypatch):
    make_hierarchical(bucket, monkeypatch)
    for name in ("5/state/d/a", "50/state/a"):
        bucket.put(f"steps/{name}", b"a")
    root = files.resolve(bucket.url)
    Folder(root / "steps").set_aside(5, root / "damaged")
    left = [name for name in bucket.folders() if name.startswith("steps/")]
    assert left == ["steps/", "steps/50/", "steps/50/state/"]


@inside
def test_a_prune_that_may_not_delete_folders_warns_and_goes_on(bucket, monkeypatch, said):
    make_hierarchical(bucket, monkeypatch).may_delete = False
    bucket.put("steps/5/state/a", b"a")
    Folder(files.resolve(f"{bucket.url}/steps")).delete(5)
    assert bucket.objects() == {}
    assert "storage.folders.delete" in said[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, None),
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, "billed for 7 more days"),
        ({"versioning": {"enabled": True}}, "--no-versioning"),
        ({"storageClass": "COLDLINE"}, "at least 90 days"),
    ],
)
@inside
def test_billing_for_deleted_checkpoints_is_warned_of(bucket, said, settings, message):
    bucket.configure(**settings)
    Folder(files.resolve(f"{bucket.url}/steps")).try_storage()
    assert [message in line for line in said] == ([True] if message else [])
    assert bucket.objects() == {}


@inside
def test_a_run_needs_no_right_to_see_the_settings_of_its_bucket(bucket, said):
    bucket.fault("^describe", 403)
    Folder(files.resolve(f"{bucket.url}/steps")).try_storage()
    assert said == [f"could not see whether {bucket.url} has soft delete on: HTTP 403, Forbidden"]
