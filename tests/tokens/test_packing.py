from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens import packing
from jaxresume.data.tokens.source import open_store
from tests.tokens.stores import STDLIB, contents, documents, make_store

TEXTS = [chr(97 + number % 26) + "xyz" * (number * 7 % 13) for number in range(60)]


def everything(source):
    return source.read(np.arange(len(source)))


@given(st.lists(st.integers(2, 12) | st.integers(2, 90), min_size=1), st.integers(2, 40))
def test_each_prediction_is_made_once_and_what_fits_is_whole(lengths, width):
    lengths = np.array(lengths * 3)
    ends = np.cumsum(lengths)
    plan = packing.make_plan(ends, width)
    pieces = packing.pieces(plan, ends, np.arange(len(plan)))
    assert pieces.lengths.sum(axis=1).max() <= width
    predicted, used = [], pieces.lengths > 0
    for document, start, length in zip(*(a[used] for a in vars(pieces).values()), strict=True):
        assert ends[document] - lengths[document] <= start < start + length <= ends[document]
        assert length == lengths[document] or lengths[document] > width
        predicted += range(start + 1, start + length)
    assert sorted(predicted) == sorted(set(range(ends[-1])) - set(ends - lengths))


def test_the_plan_does_not_depend_on_how_many_lengths_are_read_at_once(monkeypatch):
    ends = np.cumsum(np.random.default_rng(0).integers(2, 50, 500))
    whole = packing.make_plan(ends, 33)
    monkeypatch.setattr(packing, "_CHUNK", 7)
    np.testing.assert_equal(vars(packing.make_plan(ends, 33)), vars(whole))


def test_records_have_segments_positions_and_their_documents(tmp_path):
    out = make_store(tmp_path, TEXTS)
    source, stored, pairs = open_store(out, 24, "documents"), documents(out), Counter()
    batch = everything(source)
    assert (batch["segments"] == 0).any()
    for record, (tokens, segments, positions) in enumerate(zip(*batch.values(), strict=True)):
        np.testing.assert_equal(source[record], {key: batch[key][record] for key in batch})
        numbers = source.about(record)["documents"]
        sizes = np.bincount(segments)
        assert len(sizes) == len(numbers) + 1
        assert segments.tolist() == [*np.repeat(range(1, len(sizes)), sizes[1:]), *[0] * sizes[0]]
        for segment, number in enumerate(numbers, 1):
            piece = tokens[segments == segment].tolist()
            assert positions[segments == segment].tolist() == list(range(len(piece)))
            assert bytes(piece) in bytes(stored[number])
            pairs.update((number, *piece[at : at + 2]) for at in range(len(piece) - 1))
    expected = [(n, *d[at : at + 2]) for n, d in enumerate(stored) for at in range(len(d) - 1)]
    assert pairs == Counter(expected)


@pytest.mark.parametrize("unit", ["line", "paragraph", "file"])
def test_real_text_has_under_one_percent_of_padding(tmp_path, unit):
    prepare([str(STDLIB / "[a-d]*.py")], str(tmp_path / "out"), document=unit)
    for length in (256, 1024):
        segments = everything(open_store(str(tmp_path / "out"), length, "documents"))["segments"]
        assert (segments == 0).mean() < 0.01


def test_a_plan_is_kept_outside_the_store_and_made_again_if_damaged(tmp_path, cache):
    out = make_store(tmp_path, TEXTS)
    before, expected = contents(out), everything(open_store(out, 24, "documents"))
    (file,) = cache.rglob("by_length.npy")
    made = file.stat().st_ino, file.stat().st_mtime_ns
    np.testing.assert_equal(everything(open_store(out, 24, "documents")), expected)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == made
    np.save(file, np.load(file)[::-1])
    np.testing.assert_equal(everything(open_store(out, 24, "documents")), expected)
    assert contents(out) == before


def test_without_a_cache_it_warns_and_packs_the_same(tmp_path, monkeypatch, logged):
    out = make_store(tmp_path, TEXTS)
    expected = everything(open_store(out, 24, "documents"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "in.jsonl"))
    np.testing.assert_equal(everything(open_store(out, 24, "documents")), expected)
    assert "Could not keep the packing plan" in logged[0]
