"""The grouping of cache rows into calls of the attention kernel."""

from hypothesis import given
from hypothesis import strategies as st

from lexkiln.nn.static_kv_cache import group_rows_by_length


@given(st.dictionaries(st.integers(0, 9), st.integers(1, 100), min_size=1))
def test_row_spans_cover_used_slots_with_bounded_excess(lengths_by_row):
    key_lengths = dict(sorted(lengths_by_row.items()))
    spans = group_rows_by_length(key_lengths)
    row_spans = [(span.first_row + offset, span) for span in spans for offset in range(span.row_count)]
    assert [row for row, _ in row_spans] == list(key_lengths)
    for row, span in row_spans:
        assert 0 <= span.key_length - key_lengths[row] < (32 if span.needs_mask else 1)
