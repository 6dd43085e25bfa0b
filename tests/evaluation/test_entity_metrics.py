import pytest

from kbgate import Entity, ParsedPrediction
from kbgate.evaluation.entity_metrics import check_ids, compute_entity_metrics
from kbgate.files.corpus import Example, SpanLabel


def build_prediction(*entities, label="music"):
    """Each of ``entities`` is (start, end, slot, id), and its type is its slot."""
    entities = (Entity(start, end, "", slot, slot, id, "", "", "exact", 1, {}, ()) for start, end, slot, id in entities)
    return ParsedPrediction(label, 1, False, False, tuple(entities))


def test_metrics_equal_hand_computed_values():
    gold = Example("", "music", entities=(SpanLabel(0, 2, "city", "origin"), SpanLabel(3, 5, "song", id="7")))
    metrics = compute_entity_metrics(
        [
            (gold, build_prediction((0, 2, "city:origin", None), (3, 5, "song", "7"))),
            (gold, build_prediction((0, 2, "city", None), (3, 6, "song", "8"))),
            (Example("", "chat", entities=()), build_prediction((0, 1, "song", None), label="chat")),
            (Example("", "chat", entities=()), build_prediction()),
            (Example("", "music"), build_prediction((0, 1, "song", "1"))),
        ]
    )
    assert metrics[:-1] == (4, 4 / 9, 6 / 9, 1 / 4, 2, 1 / 2)
    assert compute_entity_metrics([(Example("", "music"), build_prediction())]) == (0, None, None, None, 0, None, [])


@pytest.mark.parametrize(
    ("gold_ids", "song_ids", "expected"),
    [("12", "2", True), ("1", "2", False), ("1", "11", False), ("1", "", False), ("", "", True), ("", "1", False)],
)
def test_gold_ids_need_exactly_one_listed_id(gold_ids, song_ids, expected):
    prediction = build_prediction((0, 1, "singer", "9"), *((1, 2, "song", song_id) for song_id in song_ids))
    assert check_ids(Example("", "music", gold_ids=tuple(gold_ids)), prediction, {"song"}) is expected


def test_id_types_are_inferred_from_gold_ids():
    results = [
        (Example("", "music", gold_ids=("1",)), build_prediction((0, 1, "singer", "9"), (1, 2, "song", "1"))),
        (Example("", "music", gold_ids=()), build_prediction((0, 1, "singer", "9"))),
    ]
    assert compute_entity_metrics(results).id_accuracy == 1
