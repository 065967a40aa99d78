import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.tokens.source import open_store
from tests.tokens.stores import make_store, write

TEXTS = ["x" * (1 + n * n % 23) for n in range(60)]


@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_they_are_the_windows_with_a_segment_for_each_document(tmp_path, length):
    options = {"batch_size": 16, "epochs": 1, "seed": 3, "sequence_length": length}
    out = make_store(tmp_path, TEXTS)
    masked = jr.Stream(out, packing="masked_windows", **options)
    for plain, batch in zip(jr.Stream(out, **options), masked, strict=True):
        np.testing.assert_equal(batch["tokens"], plain["tokens"])
        assert batch["segments"].dtype == batch["positions"].dtype == np.int32
        for row, tokens in enumerate(batch["tokens"]):
            expected = [(1, 0)]
            for token in tokens[:-1]:
                segment, position = expected[-1]
                expected.append((segment + 1, 0) if token == 0xFF else (segment, position + 1))
            assert (
                list(zip(batch["segments"][row], batch["positions"][row], strict=True)) == expected
            )


def test_they_are_other_data_than_plain_windows(tmp_path):
    out = make_store(tmp_path, TEXTS)
    assert open_store(out, 8, "masked_windows").content != open_store(out, 8).content


def test_data_without_document_ends_is_refused(tmp_path):
    for data in (write(tmp_path / "a.txt", "x" * 500), {"tokens": np.zeros((4, 9), int)}):
        with pytest.raises(jr.Refused, match=r"no document ends.*jaxresume prepare"):
            jr.Stream(data, batch_size=1, packing="masked_windows")
