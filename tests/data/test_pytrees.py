"""Sources, records and batches that are pytrees, and shapes that vary."""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.digest import as_text, row_digests
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import difference, fingerprint
from jaxresume.data.stream import StreamParts
from tests.support.trees import Example, Pair, Sentences, pad_to_longest

X, Y = np.arange(30.0).reshape(10, 3), np.arange(10)
TREES = {
    "nested": lambda x, y: {"in": {"x": x, "both": (y, y), "list": [x, y]}, "none": None},
    "dict of a tuple": lambda x, y: {"pair": (x, y), "empty": ()},
    "tuple": lambda x, y: (x, y),
    "tuple of like arrays": lambda x, y: (x, -x),
    "tuple with a dict": lambda x, y: ({"x": x}, y, None),
    "namedtuple": Pair,
    "dataclass": lambda x, y: Example(x, {"y": y}),
    "bare array": lambda x, y: x,
}
trees = pytest.mark.parametrize("make", TREES.values(), ids=TREES)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


@trees
@pytest.mark.parametrize("given_as", ["arrays", "records", "a transform", "arrays, transformed"])
def test_a_batch_has_its_records_structure_and_only_a_dict_is_padded(make, given_as):
    source, transform = {
        "arrays": (make(X, Y), None),
        "records": ([make(x, y) for x, y in zip(X, Y, strict=True)], None),
        "a transform": ({"x": X, "y": Y}, lambda record, _: make(record["x"], record["y"])),
        "arrays, transformed": (make(X, Y), lambda record, _: record),
    }[given_as]
    first, _, last = jr.Stream(source, batch_size=4, epochs=1, transform=transform, readers=2)
    order = jr.IndexSampler(10).indices(0, np.arange(10))
    tail = order[8:]
    if isinstance(first, dict):
        assert first.pop("example_mask").all()
        assert last.pop("example_mask").tolist() == [True, True, False, False]
        tail = np.concatenate([tail, order[:2]])
    assert_same(first, make(X[order[:4]], Y[order[:4]]))
    assert_same(last, make(X[tail], Y[tail]))


@pytest.mark.process
def test_reader_processes_take_and_give_classes_that_they_cannot_import():
    Local = collections.namedtuple("Local", "x y")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Result:
        sum: Any

    options = {"transform": lambda pair, _: Result(pair.x + pair.y), "reader_processes": True}
    (batch,) = jr.Stream(Local(X, Y), batch_size=10, epochs=1, shuffle=False, **options)
    assert_same(batch, Result(X + Y[:, None]))


@trees
@pytest.mark.parametrize("by_records", [False, True])
def test_a_mixture_of_trees(make, by_records):
    other = [make(x, y) for x, y in zip(X + 30, Y + 10, strict=True)]
    sources = {"a": make(X, Y), "b": other if by_records else make(X + 30, Y + 10)}
    flat = {"a": {"x": X, "y": Y}, "b": {"x": X + 30, "y": Y + 10}}
    batch, expected = (
        next(iter(jr.Stream(jr.Mixture(x, {"a": 1, "b": 1}), batch_size=6)))
        for x in (sources, flat)
    )
    if isinstance(batch, dict):
        del batch["example_mask"]
    assert_same(batch, make(expected["x"], expected["y"]))


def test_what_was_one_array_in_a_flat_dict_still_is(caplog):
    record = {"ids": [1, 2, 3], "size": (4, 5), "grid": [[1], [2]], "views": (X[0], X[1])}
    (batch,) = jr.Stream([record] * 2, batch_size=2, epochs=1)
    assert [batch[key].shape for key in record] == [(2, 3), (2, 2), (2, 2, 1), (2, 2, 3)]
    (warning,) = caplog.messages
    assert warning.startswith("views in the records is a tuple of arrays of one shape")
    for source in ({"x": list(X), "y": Y.tolist()}, {"x": tuple(X), "y": Y}, ({"x": X[0]},) * 10):
        assert next(iter(jr.Stream(source, batch_size=5)))["x"].shape == (5, 3)


def test_a_namedtuple_of_like_values_in_a_flat_dict_is_still_one_array():
    (batch,) = jr.Stream([{"box": Pair(1.0, 2.0)}] * 2, batch_size=2, epochs=1)
    assert batch["box"].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("records", [tuple(np.eye(5)), (np.ones(3), np.ones(4))])
def test_the_arrays_of_a_tuple_are_still_the_records_of_a_transform(records):
    stream = jr.Stream(
        records, batch_size=2, shuffle=False, transform=lambda x, _: {"length": len(x)}
    )
    assert next(iter(stream))["length"].tolist() == [len(x) for x in records[:2]]


def test_a_list_is_columns_only_if_its_arrays_cannot_be_records(caplog):
    assert_same(open_source([X, Y])[3], [X[3], Y[3]])
    assert (len(open_source(list(X))), caplog.messages) == (10, [])
    assert len(open_source([X, -X])) == 2
    assert "give a tuple" in caplog.text


def test_the_leaves_of_a_source_may_be_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    source = {"in": {"x": tmp_path / "x.npy"}, "y": Y}
    assert_same(open_source(source)[3], {"in": {"x": X[3]}, "y": Y[3]})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": {"x": X, "y": Y[:9]}}, "a/x has 10, a/y has 9"),
        ((X, Y[:9]), "item 0 has 10, item 1 has 9"),
        ({"a": {"x": X, "y": 3}}, "a/y in the data holds a single value"),
        ([{"a": {"x": X[0]}}, {"a": {"x": X[0, :2]}}], r"a/x has the shape \(2,\) .* collate="),
        ([{"a": {"x": 1}}, {"a": {"x": None}}], "Only one of them has a/x"),
        ([(1, 2), Pair(1, 2)], r"Record 1 is Pair\['x', 'y'\]\(\*, \*\), but record 0 is tuple"),
        ([{"a": {"x": [[1], [2, 3]]}}], "a/x is a list whose items differ in length"),
        ([(None,)], "holds no array"),
        ([object()], "not an array or a pytree"),
        ([X, X[:, :2]], "make it a tuple"),
    ],
)
def test_an_error_names_the_path_of_the_leaf(source, message):
    with pytest.raises(jr.Refused, match=message):
        next(iter(jr.Stream(source, batch_size=2, shuffle=False)))


def test_a_mixture_refuses_sources_of_different_structures():
    with pytest.raises(jr.Refused, match=r"those of a are tuple.* those of b are Pair"):
        jr.Stream(jr.Mixture({"a": (X, Y), "b": Pair(X, Y)}, {"a": 1, "b": 1}), batch_size=2)


@trees
def test_a_fingerprint_sees_a_changed_leaf(make):
    for opened in (open_source, lambda tree: list(open_source(tree))):
        before, same, other = (fingerprint(opened(make(x, Y))) for x in (X, X.copy(), X + 1))
        assert difference(before, same) is None
        assert difference(before, other)


def digest(batch, rows=Y):
    own = jax.tree.map(lambda leaf: leaf[rows] if leaf.shape[:1] == (10,) else leaf, batch)
    return as_text(int(row_digests(own, rows).sum()))


def test_a_digest_sees_the_structure_and_adds_up_over_hosts():
    batches = [make(X, Y) for make in TREES.values()]
    batches += [[X, Y], (Y, X), (X, Y, None), ((X, Y),), (X,), {"0": X, "1": Y}]
    batches += [{"a/x": X}, {"a": {"x": X}}, {"a": {"y": X}}, Example(X, {"y": Y}, "other")]
    batches += [(X, np.array(1)), (X, np.array(2)), (X, Y[:3]), (X, Y[1:4])]
    assert len({*map(digest, batches)}) == len(batches)
    for batch in batches:
        halves = (int(digest(batch, rows), 16) for rows in (Y[:4], Y[4:]))
        assert as_text(sum(halves)) == digest(batch)


def test_the_digest_of_a_tree_is_frozen():
    assert digest((Example(X, {"y": Y}), Pair(None, [np.array(1.0)]))) == "af7987e0c56e5f75"


def rows_of_host(stream, host, hosts):
    rows = np.arange(4).reshape(hosts, -1)[host]
    return list(StreamParts(stream).iterator({4: rows}, lambda read: read.batch, 0))


def test_collate_sees_the_whole_batch_so_shapes_do_not_depend_on_the_hosts():
    stream = jr.Stream(Sentences(), batch_size=4, epochs=1, collate=pad_to_longest)
    whole, halves = list(stream), [rows_of_host(stream, host, 2) for host in (0, 1)]
    assert len({batch["tokens"].shape for batch in whole}) > 1
    assert_same(jax.tree.map(lambda *parts: np.concatenate(parts), *halves), whole)


def test_hosts_whose_own_rows_agree_still_find_that_the_batch_does_not():
    source = [{"a": {"x": np.zeros(length)}} for length in (1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3)]
    stream = jr.Stream(source, batch_size=4, epochs=1, shuffle=False)
    with pytest.raises(jr.Refused, match=r"a/x has the shape \(3,\) in record 10, but \(2,\)"):
        rows_of_host(stream, 1, 2)


def test_hosts_find_that_their_records_have_different_types():
    def stream(*values):
        return jr.Stream([{"x": x} for x in values], batch_size=4, epochs=1, shuffle=False)

    assert rows_of_host(stream(1, 0.5, 1, 0.5), 1, 2)[0]["x"].tolist() == [1, 0.5]
    with pytest.raises(
        jr.Refused, match=r"x is float64\[\] on this host, but int64\[\] on another"
    ):
        rows_of_host(stream(1, 1, 1, 0.5), 1, 2)


def test_collate_may_work_in_place_and_use_one_buffer():
    source, buffer = [{"x": [1]}, {"x": [2]}], np.zeros((1, 2))

    def collate(records):
        records[0]["x"].append(0)
        buffer[0] = records[0]["x"]
        return buffer

    batches = list(jr.Stream(source, batch_size=1, epochs=2, shuffle=False, collate=collate))
    assert [batch.tolist() for batch in batches] == [[[1, 0]], [[2, 0]]] * 2


@pytest.mark.parametrize(
    ("collate", "error", "message"),
    [
        (lambda records: {"a": {"x": X}}, jr.Refused, "given 2 records, but a/x .* has 10 rows"),
        (lambda records: None, jr.Refused, "must return the batch"),
        (lambda records: next(iter(())), RuntimeError, "collate raised StopIteration"),
        ("longest", jr.Refused, "collate must be a function"),
    ],
)
def test_a_collate_function_that_makes_no_batch(collate, error, message):
    with pytest.raises(error, match=message):
        next(iter(jr.Stream({"x": X}, batch_size=2, collate=collate)))
