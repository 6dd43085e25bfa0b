import pickle
import pkgutil

import pytest

from kbgate import Classifier, Fact
from tests.project.source_tree import PYPROJECT

TEXT = "播放林小满的雾港来信"


@pytest.fixture
def nlp(slot_model, records_kb):
    spacy = pytest.importorskip("spacy")
    pkgutil.resolve_name(PYPROJECT["project"]["entry-points"]["spacy_factories"]["kbgate"])
    nlp = spacy.blank("zh")
    nlp.add_pipe("kbgate", config={"model": str(slot_model), "kb": str(records_kb.path)})
    return nlp


def get_entities(doc):
    return [(span.text, span.label_, span.kb_id_) for span in doc.ents]


def test_component_sets_cats_and_entities_with_ids(nlp, slot_model, records_kb):
    doc, empty, weather = nlp.pipe([TEXT, "", "明天天气如何"], batch_size=2)
    expected = Classifier.load(slot_model).parse(TEXT)
    assert max(doc.cats.items(), key=lambda item: item[1]) == ("music", pytest.approx(expected.score))
    assert get_entities(doc) == [("林小满", "singer_name", ""), ("雾港来信", "song_name", "s1")]
    assert (empty.ents, weather.ents, weather._.kbgate["label"]) == ((), (), "weather")
    with records_kb.change("add") as change:
        change.add([Fact("海风邮局", "song", id="s2")])
    assert get_entities(nlp("播放海风邮局")) == [("海风邮局", "song_name", "s2")]


def test_entities_expand_to_tokens_and_replace_only_overlapping_entities(nlp):
    from spacy.tokens import Doc

    doc = Doc(nlp.vocab, words=["播放", "林小满的雾港", "来信"], spaces=[False] * 3, ents=["B-VERB", "B-X", "I-X"])
    assert get_entities(nlp(doc)) == [("播放", "VERB", ""), ("林小满的雾港", "singer_name", "")]


def test_pipeline_survives_saving_and_pickling(nlp, tmp_path):
    import spacy

    nlp.to_disk(tmp_path / "nlp")
    component = pickle.loads(pickle.dumps(nlp.get_pipe("kbgate")))
    expected = get_entities(nlp(TEXT))
    assert get_entities(spacy.load(tmp_path / "nlp")(TEXT)) == get_entities(component(nlp.make_doc(TEXT))) == expected
