import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kbgate import Fact, Linker, Mention, TypeVectorizer
from kbgate.model.type_features import TypeSetEncoder

FACTS = [Fact("山海", "song"), Fact("山海", "film"), Fact("海风", "novel"), Fact("来信", "song"), Fact("风来", "app")]
LINKER = Linker(None).with_names(FACTS)


def make_mention(*domains):
    return Mention(0, 2, "山海", ("raw",), domains)


def test_transform_encodes_union_of_domains_without_counts():
    sentences = [[make_mention("video", "music"), make_mention("music")], [], [make_mention("app")]]
    vectorizer = TypeVectorizer.fit(sentences)
    assert vectorizer.vocabulary == ("app", "music", "video")
    assert vectorizer.transform(sentences).tolist() == [[0, 1, 1], [0, 0, 0], [1, 0, 0]]


def test_explicit_vocabulary_keeps_order_and_ignores_unknown_domains():
    vectorizer = TypeVectorizer(["video", "music", "video"])
    assert vectorizer.transform([[make_mention("music", "poetry")]]).tolist() == [[0, 1]]
    assert vectorizer.transform([]).shape == (0, 2)
    assert TypeVectorizer([]).transform([[make_mention("music")]]).shape == (1, 0)


@given(
    st.lists(st.lists(st.sampled_from(["山海", "海风", "来信", "风", "来", "放"])).map("".join), max_size=5),
    st.lists(st.sampled_from(["song", "film", "novel", "unused"]), unique=True),
)
def test_type_set_encoder_matches_type_vectorizer(texts, domains):
    actual = TypeSetEncoder(domains, ["song"]).compute_type_vectors(LINKER.link_batch(texts))
    np.testing.assert_array_equal(actual, TypeVectorizer(domains).transform(LINKER.link_many(texts)), strict=True)
