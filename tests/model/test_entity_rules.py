from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.model.entity_rules import EntityRules
from kbgate.model.results import Entity

RULES = EntityRules({"nyc": "New York"}, [("zip", r"\b\d{5}\b"), ("order", r"ab-\d+"), ("pin", r"\b\d{4,5}\b|")])


def build_entity(text, part, slot, score=0.5, name=None, match=None):
    start = text.index(part)
    return Entity(start, start + len(part), part, slot, None, None, name, None, match, score, {}, ())


@pytest.mark.parametrize(
    ("text", "predicted", "expected"),
    [
        ("AB-12 to 10115", [], [("AB-12", "order"), ("10115", "zip")]),
        ("from ab-12", [("12", "order:old")], [("ab-12", "order:old")]),
        ("send 10115", [("10115", "amount", 0.9)], [("10115", "amount")]),
        ("send 10115", [("10115", "amount", 0.5)], [("10115", "zip")]),
        ("code 10115", [("10115", "pin", 0.4)], [("10115", "pin")]),
        ("Rome 10115", [("Rome", "city")], [("Rome", "city"), ("10115", "zip")]),
    ],
)
def test_regex_matches_are_merged_with_predicted_entities(text, predicted, expected):
    rules = EntityRules.from_json(RULES.to_json())
    [entities] = rules.add_regex_entities([text], [tuple(build_entity(text, *fields) for fields in predicted)])
    assert [(entity.text, entity.slot) for entity in entities] == expected


@given(st.lists(st.sampled_from(["ab-", "1", "10115", " "])), st.sampled_from(["zip", "city"]), st.floats(0, 1))
def test_merged_entities_are_ordered_and_disjoint(parts, slot, score):
    text = "".join(parts) + " ab-10115"
    [entities] = RULES.add_regex_entities([text], [(build_entity(text, "011", slot, score),)])
    assert entities and all(entity.text == text[entity.start : entity.end] != "" for entity in entities)
    assert all(first.end <= second.start for first, second in pairwise(entities))


@pytest.mark.parametrize(
    ("text", "name", "match", "expected"),
    [
        ("NYC", None, None, "New York"),
        ("new york", None, None, "New York"),
        ("nyc", "NYC", "exact", "New York"),
        ("nyc", "New York City Blues", "exact", "New York City Blues"),
        ("nyc", "Nice", "typo", "New York"),
        ("pariss", "Paris", "typo", "Paris"),
        ("Madrid", None, None, "Madrid"),
    ],
)
def test_value_comes_from_alias_synonym_record_or_text(text, name, match, expected):
    assert RULES.resolve_value(build_entity(text, text, "city", name=name, match=match)) == expected


def test_backtracking_regex_times_out_and_others_still_apply(caplog):
    rules, text = EntityRules({}, [("slow", r"(a|aa)+$"), ("zip", r"\d{5}")]), "a" * 80 + " 10115"
    rows = rules.add_regex_entities([text, text], [(), ()])
    assert [[entity.slot for entity in row] for row in rows] == [["zip"], ["zip"]]
    assert caplog.text.count("'slow' is skipped") == 1


def test_invalid_regex_is_rejected_by_name():
    with pytest.raises(KbgateError, match="The regex 'zip' has the invalid pattern"):
        EntityRules({}, [("zip", "(")])
