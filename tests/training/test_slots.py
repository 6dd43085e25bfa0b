"""Training, saving and running the slot tagger."""

import itertools
import re

import numpy as np
import pytest

from kbgate import Classifier, Fact, KbgateError, Linker, Settings
from kbgate.files.corpus import Example, SpanLabel
from kbgate.model import slots
from kbgate.training.saving import save_model
from kbgate.training.slot_augmentation import tie_slots_to_types
from kbgate.training.slots import MAX_SLOT_COUNT
from kbgate.training.trainer import fit_model
from tests import tiny

CITIES = ["北京", "上海", "广州", "成都", "杭州", "武汉"]
SLOT_BY_TYPE = {"song": "song_name", "novel": "name", "dish": "food"}


def build_span_examples():
    """Return the tiny corpus with its names labeled, and train requests whose cities are not in the KB."""
    slot_by_name = {name: SLOT_BY_TYPE[raw_type] for raw_type, names in tiny.get_names().items() for name in names}
    examples = []
    for example in tiny.build_examples():
        matches = re.finditer("|".join(slot_by_name), example.text)
        spans = tuple(SpanLabel(*match.span(), slot_by_name[match[0]]) for match in matches)
        examples.append(Example(example.text, example.label, entities=None if example.label == "weather" else spans))
    spans = SpanLabel(1, 3, "city", "from"), SpanLabel(4, 6, "city", "to")
    return examples + [
        Example(f"从{a}到{b}的火车", "train", entities=spans) for a, b in itertools.permutations(CITIES, 2)
    ]


@pytest.fixture(scope="module")
def kb(tmp_path_factory):
    return tiny.build_kb(tmp_path_factory.mktemp("slots") / "kb.sqlite")


@pytest.fixture(scope="module", params=["fast", "accurate"])
def classifiers(request, kb, tmp_path_factory):
    """The model as trained, and as saved and loaded."""
    directory, examples = tmp_path_factory.mktemp(request.param), build_span_examples()
    values = {"backbone": str(tiny.save_bert(directory / "bert")), "epochs": 1} if request.param == "accurate" else {}
    model = fit_model(examples, [], Linker(kb), Settings(preset=request.param, **values)).model
    save_model(model, directory / "model", [example.text for example in examples])
    return Classifier(model, Linker(kb)), Classifier.load(directory / "model")


def tag_texts(classifier, texts, label, names=(), min_probability=0.5):
    task = classifier.model.tasks["label"]
    matches = classifier.linker.with_names(names).link_with_overlaps(texts)
    spans = task.slots.tag(*matches, np.full(len(texts), task.labels.index(label)))
    return {
        (texts[row][start:end], task.slots.slot_names[slot_id]): probability
        for row, start, end, slot_id, probability in zip(*spans, strict=True)
        if probability > min_probability
    }


def test_tagger_learns_roles_of_values_outside_kb(classifiers):
    assert set(tag_texts(classifiers[1], ["从南昌到 西宁 的火车"], "train")) == {
        ("南昌", "city:from"),
        ("西宁", "city:to"),
    }


def test_new_title_raises_probability_of_its_span_without_retraining(classifiers):
    short, long = (
        tag_texts(classifiers[1], ["播放雾港来信全集"], "music", [Fact(title, "song")], 0)
        for title in ("雾港来信", "雾港来信全集")
    )
    assert short["雾港来信", "song_name"] > long.get(("雾港来信", "song_name"), 0) + 0.1
    assert long["雾港来信全集", "song_name"] > short.get(("雾港来信全集", "song_name"), 0) + 0.1


def test_saved_tagger_equals_trained_tagger_in_any_batch(classifiers, monkeypatch):
    monkeypatch.setattr(slots, "CASCADE_THRESHOLD", 2)  # the network runs on every row
    trained, loaded = classifiers
    assert (loaded.model.tasks["label"].slots.network is None) == (loaded.model.settings["preset"] == "fast")
    texts = ["来首 Night Bus 吧", "", "我要听逆光海岸", "\ud800", "放" * 2_000]
    alone = {}
    for text in texts:
        alone |= tag_texts(loaded, [text], "music")
    assert ("逆光海岸", "song_name") in alone
    assert tag_texts(loaded, texts, "music") == pytest.approx(alone, abs=1e-4)
    assert tag_texts(trained, texts[:4], "music") == pytest.approx(tag_texts(loaded, texts[:4], "music"), abs=0.03)
    assert tag_texts(loaded, [], "music") == tag_texts(loaded, [""], "music") == {}


def test_large_batch_is_split_without_changing_spans(classifiers, monkeypatch):
    texts = ["我要听逆光海岸", "", "播放纸月亮这首歌", "来首晚风邮差", "放一首蓝色站台"]
    expected = [prediction.entities for prediction in classifiers[1].parse_many(texts)]
    monkeypatch.setattr(slots, "MAX_LATTICE_SIZE", 1)
    actual = [prediction.entities for prediction in classifiers[1].parse_many(texts)]
    assert [[entity.text for entity in row] for row in actual] == [
        ["逆光海岸"],
        [],
        ["纸月亮"],
        ["晚风邮差"],
        ["蓝色站台"],
    ]
    assert [entity.score for row in actual for entity in row] == pytest.approx(
        [entity.score for row in expected for entity in row], abs=1e-4
    )


def test_slots_are_tied_to_types_of_their_values(classifiers):
    task = classifiers[1].model.tasks["label"]
    actual = {
        name: task.slots.get_slot_types(i, task.labels.index("weather")) for i, name in enumerate(task.slots.slot_names)
    }
    assert actual == {"city:from": (), "city:to": (), "food": ("dish",), "name": ("novel",), "song_name": ("song",)}


def test_slots_are_tied_by_name_without_matching_values(kb):
    values = {(slot, 0): ["未收录"] for slot in ("SongName", "favorite_dish:old", "song_language", "title")}
    weights = tie_slots_to_types(
        values, ["novel"], Linker(kb), {name: [domain] for name, domain in tiny.REDIRECTS.items()}
    )
    assert [list(types) for types in weights.values()] == [["song"], ["dish"], [], ["novel"]]


def test_span_labels_do_not_change_intent_scores(kb):
    examples, texts = build_span_examples(), ["搜索纸月亮", "从南昌到西宁"]
    models = [
        fit_model(rows, [], Linker(kb), Settings(preset="fast")).model
        for rows in (examples, [Example(example.text, example.label) for example in examples])
    ]
    assert models[1].tasks["label"].slots is None
    assert Classifier(models[0], Linker(kb)).predict_many(texts) == Classifier(models[1], Linker(kb)).predict_many(
        texts
    )


def test_too_many_slots_are_rejected():
    examples = [
        Example(f"row {i}", str(i % 2), entities=(SpanLabel(0, 3, f"s{i}"),)) for i in range(MAX_SLOT_COUNT + 1)
    ]
    with pytest.raises(KbgateError, match="501 slots"):
        fit_model(examples, [], Linker(None), Settings(preset="fast"))
