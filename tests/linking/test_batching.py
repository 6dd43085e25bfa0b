import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate import KbgateError
from kbgate.linking.batching import MAX_BATCH_CHARACTERS, MAX_BATCH_TEXTS, batch_texts


@given(st.lists(st.sampled_from([0, 1, 5_000, 60_000, MAX_BATCH_CHARACTERS + 1]), max_size=12), st.integers(0, 4_100))
def test_batches_keep_order_and_are_bounded(lengths, short_count):
    texts = ["a" * length for length in lengths] + ["b"] * short_count
    batches = list(batch_texts(iter(texts)))
    assert [text for batch in batches for text in batch] == texts
    for batch in batches:
        assert 1 <= len(batch) <= MAX_BATCH_TEXTS
        assert len(batch) == 1 or sum(map(len, batch)) <= MAX_BATCH_CHARACTERS


@pytest.mark.parametrize("convert", [dict, pyarrow.table])
def test_table_is_rejected_with_its_columns(convert):
    with pytest.raises(KbgateError, match=r"one column, got a \w+ with the columns text, label\. Pass the text column"):
        list(batch_texts(convert({"text": ["播放纸月亮"], "label": ["music"]})))
