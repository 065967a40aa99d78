"""In a bucket too, a save is committed only if it opens again."""

import pytest

import jaxresume as jr
from jaxresume.checkpoint import orbax_io
from jaxresume.storage import growing
from tests.support import spoiled_saves as spoiled
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.loops import loop

pytestmark = also_on_s3_in_full


@inside
def test_a_save_that_does_not_open_commits_and_prunes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    run, options = f"{bucket.url}/run", {"every_steps": 2, "every_epochs": None, "keep_last": 1}
    loop(run, stop_at=2, **options)
    before = bucket.objects("run/checkpoints/2/")
    for fault, message in [
        (spoiled.lose_the_merge, "the index of all arrays, is missing"),
        (spoiled.lose_a_file, "which holds values of w, is missing"),
        (spoiled.cut_a_file, "has 1500 bytes"),
        (spoiled.flip_a_bit, "w does not match its digest"),
    ]:
        monkeypatch.setattr(orbax_io, "begin_save", spoiled.spoiling(fault))
        with pytest.raises(jr.SaveFailed, match=f"Could not save step 4: .*{message}"):
            loop(run, steps=4, **options)
        assert bucket.objects("run/checkpoints/2/") == before
        assert not bucket.objects("run/checkpoints/4/")
