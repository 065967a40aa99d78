from jaxresume.storage import growing
from jaxresume.tools.compare import compare
from jaxresume.tools.fork import fork
from jaxresume.tools.records import records
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.loops import loop

pytestmark = also_on_s3_in_full


@inside
def test_a_fork_goes_into_a_bucket_within_it_and_out_again(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    every = loop(tmp_path / "a").seen
    fork(tmp_path / "a", f"{bucket.url}/b", 6)
    fork(f"{bucket.url}/b", f"{bucket.url}/c", 6, ["8"])
    fork(f"{bucket.url}/c", tmp_path / "d", 6)
    assert loop(tmp_path / "d").seen == [every[6], every[8]]
    assert records(f"{bucket.url}/c", 5).records == every[4]
    assert compare(f"{bucket.url}/c", tmp_path / "a").identical
