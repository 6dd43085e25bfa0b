"""The byte writer of ``annotate`` must agree with the serializer, and both with the linker."""

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbgate import Classifier, Fact, Linker, Mention
from kbgate.model.annotator import Annotator
from kbgate.pipelines.annotation import jsonl_writer
from kbgate.pipelines.annotation.jsonl_writer import JsonlWriter
from tests.serving.fixtures import build_joint_classifier, trained  # noqa: F401

STRINGS = st.text('ab纸月"\\,\n Ａ🎵\u2028', max_size=8)
TEXTS = st.lists(STRINGS | st.sampled_from(["播放纸月亮", "红烧肉的做法"]), max_size=6)
TYPES = st.integers(0, 99).map(str) | st.sampled_from(["song", "dish"])
FACTS = st.lists(
    st.builds(lambda *fields: Fact(*fields), STRINGS, TYPES, st.lists(STRINGS, max_size=1).map(tuple)), max_size=8
)
# With no redirects each type is a domain, so the domain bit mask exceeds 64 bits.
MANY_TYPE_FACTS = [Fact("纸月", f"type {index}") for index in range(70)]


class FirstCharacterProvider:
    name = "first-character"

    def link_many(self, texts):
        return [[Mention(0, 1, text[0], ("song",), ("music",))] if text[:1].isalpha() else [] for text in texts]


@pytest.fixture(scope="module")
def classifiers(trained):  # noqa: F811
    classifier = Classifier.load(trained / "model")
    return {"single": classifier, "joint": build_joint_classifier(classifier)}


def build_texts(facts):
    return [f"纸月 {fact.name} {' '.join(fact.aliases)}" for fact in facts]


def assert_writer_matches_serializer(annotator, texts):
    results = annotator.annotate_texts(texts)
    expected = b"".join(orjson.dumps(result.to_json()) + b"\n" for result in results)
    writer = JsonlWriter(annotator)
    for _ in range(2):  # the second call uses cached fragments
        assert writer.encode_rows([orjson.dumps({"text": text}) for text in texts], texts) == expected


@given(FACTS, TEXTS)
def test_serializer_matches_linker(facts, texts):
    linker = Linker(None).with_names([*MANY_TYPE_FACTS, *facts])
    texts = [*texts, *build_texts(facts)]
    expected = [
        {
            "text": text,
            "mentions": [
                {"start": mention.start, "end": mention.end, "text": mention.text, "score": mention.score}
                | {"types": list(mention.types), "domains": list(mention.domains)}
                | ({"entities": list(mention.entities)} if mention.entities else {})
                | ({"match": mention.match} if mention.match != "exact" else {})
                for mention in mentions
            ],
            "domains": sorted({domain for mention in mentions for domain in mention.domains}),
        }
        for text, mentions in zip(texts, linker.link_many(texts), strict=True)
    ]
    assert [result.to_json() for result in Annotator(linker).annotate_texts(texts)] == expected


@given(FACTS, TEXTS, st.sampled_from([[], [FirstCharacterProvider()]]), st.booleans())
def test_writer_matches_serializer_for_mentions(facts, texts, providers, spans):
    linker = Linker(None, providers=providers).with_names([*MANY_TYPE_FACTS, *facts])
    assert_writer_matches_serializer(Annotator(linker, spans=spans), [*texts, *build_texts(facts)])


@pytest.mark.parametrize(("model_name", "task"), [("single", None), ("joint", None), ("joint", "intent")])
@given(facts=FACTS, texts=TEXTS, spans=st.booleans(), entities=st.booleans())
@settings(max_examples=30)
def test_writer_matches_serializer_for_predictions(classifiers, model_name, task, facts, texts, spans, entities):
    classifier = classifiers[model_name]
    classifier = classifier.with_linker(classifier.linker.with_names(facts))
    assert_writer_matches_serializer(
        Annotator(classifier, task=task, spans=spans, entities=entities), [*texts, *build_texts(facts)]
    )


def test_writer_matches_serializer_when_cache_overflows(monkeypatch):
    monkeypatch.setattr(jsonl_writer, "_MAX_CACHED_FRAGMENTS", 2)
    facts = [Fact(f"name {index}", f"type {index}") for index in range(10)]
    assert_writer_matches_serializer(Annotator(Linker(None).with_names(facts)), build_texts(facts))
