"""A token store in a bucket is the store that it is on a disk."""

from pathlib import Path

import numpy as np
import pytest

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens.source import is_store, open_store
from jaxresume.errors import Refused
from tests.support.bucket import inside
from tests.tokens.stores import make_store, texts_in


@inside
def test_a_store_is_read_from_a_bucket(bucket, tmp_path):
    out = make_store(tmp_path, map(str, range(300)), eval_fraction=0.2)
    bucket.upload(Path(out), "store")
    assert is_store(f"{bucket.url}/store/")
    assert not is_store(f"{bucket.url}/other")
    for part, packing in (("", "documents"), ("/eval", "windows")):
        there, here = (open_store(at + part, 9, packing) for at in (f"{bucket.url}/store", out))
        assert there.content == here.content
        np.testing.assert_equal(there.read(np.arange(5)), here.read(np.arange(5)))
    bucket.put("store/train/ends.bin", b"short")
    with pytest.raises(Refused, match=f"{bucket.url}/store is damaged: ends.bin has 5 bytes"):
        open_store(f"{bucket.url}/store", 9)


@inside
def test_text_is_read_from_a_bucket(bucket, tmp_path):
    for name in ("b.txt", "a.txt", "README.md"):
        bucket.put(f"text/{name}", name.encode())
    prepare([f"{bucket.url}/text", f"{bucket.url}/text/*.md"], str(tmp_path / "out"))
    assert texts_in(tmp_path / "out") == ["a.txt", "b.txt", "README.md"]
