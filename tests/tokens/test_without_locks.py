"""Token stores and their packing plans, on a file system where flock fails."""

import os

from jaxresume.data.files import open_source
from tests.run.test_without_locks import take_locks_away
from tests.tokens.stores import TEXTS, make_store, texts_in


def test_a_store_is_prepared_and_its_plan_is_kept(tmp_path, monkeypatch, cache, logged):
    usual = os.listdir(make_store(tmp_path / "usual"))
    take_locks_away(monkeypatch)
    store = make_store(tmp_path)
    assert (texts_in(store), sorted(os.listdir(store))) == (TEXTS, sorted(usual))
    logged.clear()
    open_source(store, 8, "documents")
    assert not any("Could not" in line for line in logged)
    assert len(list(cache.glob("jaxresume/plans/*/checksums"))) == 1
