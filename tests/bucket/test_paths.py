"""Unusual names and old layouts in a bucket."""

import pytest

import jaxresume as jr
from jaxresume.run.checkpoints import checkpoints
from jaxresume.tools.verify import verify
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.loops import loop, make_stream
from tests.support.runs import ROOT, bits

pytestmark = also_on_s3_in_full

FIXTURES = ROOT / "tests/fixtures"
OLD = ["orbax-0.2", "orbax-0.4-items", "flax-0.7", "flax-0.7-files"]


@inside
def test_old_and_unmerged_checkpoints_are_read_in_a_bucket(bucket):
    for name in ("unmerged/two-hosts", *(f"old-libraries/{x}" for x in OLD)):
        bucket.upload(FIXTURES / name, name)
        url = f"{bucket.url}/{name}"
        assert [(row.step, row.bytes) for row in checkpoints(url)] == [
            (row.step, row.bytes) for row in checkpoints(FIXTURES / name)
        ]
        assert verify(url).ok
        assert bits(jr.restore(url)) == bits(jr.restore(FIXTURES / name))


@inside
def test_a_path_in_a_bucket_works_or_is_refused(bucket):
    is_gcs = bucket.scheme == "gs"
    for name in ("a b%2F{é}", "a\\c:+&=" if is_gcs else "c+&=gs:", "x.__lock"):
        loop(f"{bucket.url}/{name}", make_stream(epochs=1))
        assert verify(f"{bucket.url}/{name}").ok
    before = bucket.objects()
    own = "logs:" if is_gcs else "a\\c"
    for name in ("lr[0.1]", "a\nb", "a\tb", own, "caf\udce9", "n" * 897):
        with pytest.raises(jr.Refused):
            loop(f"{bucket.url}/{name}")
    assert bucket.objects() == before
