from hypothesis import given, settings
from hypothesis import strategies as st

from jaxresume.data.cursor import Batching, Cursor


@settings(max_examples=500)
@given(
    st.integers(1, 12),
    st.integers(1, 7),
    st.sampled_from(["pad", "drop", "carry"]),
    st.integers(0, 20),
    st.lists(st.tuples(st.integers(0, 50), st.integers(1, 15)), max_size=3),
)
def test_no_batch_touches_a_gap_and_the_steps_left_are_right(size, batch, tail, start, stretches):
    batching = Batching(size, min(batch, size) if tail == "drop" else batch, tail, epochs=4)
    gaps = tuple((divmod(at, size), divmod(at + count, size)) for at, count in sorted(stretches))
    cursor = Cursor(*divmod(start, size), gaps=gaps)
    left = batching.steps_left(cursor)
    while span := batching.span(cursor):
        end = batching.after_batch(span.start).position
        assert all(end <= first or span.start.position >= again for first, again in gaps)
        cursor, left = Cursor.from_state(span.end.to_state()), left - 1
        assert batching.steps_left(cursor) == left
    assert left == 0
