import json
from operator import attrgetter

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.files.corpus import Example, SpanLabel, read_corpus
from kbgate.files.formats.rasa import RasaResources, read_rasa_resources
from kbgate.files.markup import parse_rasa_markup
from kbgate.files.name_lists import read_names
from kbgate.kb.facts import Fact
from tests.files.serializers import write_file

INTENTS = """\
version: "3.1"
nlu:
- intent: no
  examples: |
    - 12:30

    - 放[纸月亮](song)和[小满]{"entity": "singer", "value": "林小满"}
- intent: chitchat/name
  examples:
  - text: |
      who is [Luna][{"entity": "song"}, {"entity": "app"}]
    metadata: {mood: calm}
  - 010
- regex: number
  examples: |
    - \\d+
"""
INTENT_ROWS = [
    (5, "12:30", "no"),
    (7, "放纸月亮和小满", "no"),
    (10, "who is Luna", "chitchat/name"),
    (13, "010", "chitchat/name"),
]
NAMES = """\
nlu:
- lookup: film
  examples: |
    - 007
- synonym: 纸月亮
  examples: |
    - Paper Moon
- synonym: 饭店
  examples: |
    - 餐厅
"""


def test_intent_examples_are_stripped_of_markup_and_not_type_converted(make_file):
    assert [(row.line, row.text, row.label) for row in read_corpus(make_file("nlu.yml", INTENTS))] == INTENT_ROWS


def test_project_directory_excludes_tests_and_stories(make_file, tmp_path):
    make_file("data/nlu/intents.yml", INTENTS)
    make_file("data/names.yaml", NAMES)
    make_file("data/stories.yml", "stories:\n- story: a\n")
    make_file("tests/nlu.yml", INTENTS)
    make_file("domain.yml", "intents: [no]\n")
    assert len(read_corpus(tmp_path)) == 4
    assert set(read_names(tmp_path)) == {
        Fact("007", "film"),
        Fact("纸月亮", "song", ("Paper Moon",)),
        Fact("林小满", "singer", ("小满",)),
        Fact("饭店", "synonym", ("餐厅",)),
    }


def test_reads_json_examples_synonyms_and_lookups(make_file):
    entity = {"start": 1, "end": 3, "value": "林小满", "entity": "singer"}
    data = {
        "common_examples": [{"text": "放小满", "intent": "music", "entities": [entity]}, {"text": "no intent"}],
        "entity_synonyms": [{"value": "林小满", "synonyms": ["阿满"]}],
        "lookup_tables": [{"name": "film", "elements": ["007"]}],
    }
    path = make_file("nlu.json", json.dumps({"rasa_nlu_data": data}, indent=1))
    assert [(row.line, row.text, row.label) for row in read_corpus(path)] == [(4, "放小满", "music")]
    assert set(read_names(path)) == {
        Fact("007", "film"),
        *(Fact("林小满", "singer", (alias,)) for alias in ("小满", "阿满")),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("nlu:\n- intent: a\n  examples: |\n    - [x]{entity: y}\n", "line 4: the entity markup"),
        ("nlu:\n- intnet: a\n", "line 2: an nlu item must name"),
        ("nlu:\n- intent: a\n examples: b\n", "line 3: this is not valid YAML"),
        ("nlu:\n- &a {intent: a, examples: [x]}\n- *a\n", "alias"),
        ("nlu: " + "[" * 100_000, "line 1: .*nesting"),
        ("stories: []\n", "no nlu section"),
    ],
    ids=range(6),
)
def test_invalid_yaml_reports_cause_and_line(make_file, content, message):
    with pytest.raises(KbgateError, match=message):
        read_corpus(make_file("nlu.yml", content))


@pytest.mark.parametrize("fragment", ["[", "[a](", "[a]{", "[a][{", "[a][ ", "[a](b:", "[a](b:("])
def test_long_unterminated_markup_is_unchanged(fragment):
    assert parse_rasa_markup(fragment * 100_000) == (fragment * 100_000, [])


WORDS = st.text("ab纸 :,", min_size=1, max_size=4)
MARKUP = st.sampled_from(["{}", "[{}](e)", "[{}](e:v)", '[{}]{{"entity": "e"}}', '[{}][{{"entity": "e"}}]'])


@given(st.lists(st.tuples(WORDS, MARKUP), max_size=5))
def test_markup_parser_recovers_text_and_entities(parts):
    text, entities = parse_rasa_markup("".join(markup.format(word) for word, markup in parts))
    assert text == "".join(word for word, _ in parts)
    assert [text[span["start"] : span["end"]] for span in entities] == [
        word for word, markup in parts if markup != "{}"
    ]


def assert_valid_or_rejected(path):
    """Assert that each reader returns complete records, or raises a KbgateError that names ``path``."""
    for read, fields in ((read_corpus, attrgetter("text", "label")), (read_names, attrgetter("name", "type"))):
        try:
            records = list(read(path))
        except KbgateError as error:
            assert str(path) in str(error)
        else:
            assert all(all(fields(record)) for record in records)


def load_intents(source):
    """Return the nlu items that PyYAML loads from ``source``, except regexes, or None if it has no such list."""
    try:
        items = yaml.load(source, yaml.CBaseLoader)["nlu"]
        return [item for item in items if not (item.keys() == {"regex", "examples"} and item["regex"] == "number")]
    except yaml.YAMLError, TypeError, KeyError, AttributeError:
        return None


def is_valid_yaml(source):
    try:
        list(yaml.compose_all(source, yaml.CBaseLoader))
    except yaml.YAMLError:
        return False
    return True


@settings(max_examples=300)
@given(st.integers(0, len(INTENTS)), st.integers(0, 12), st.text('[](){}"-:|&*! \n1a', max_size=6))
@example(position=len(INTENTS) - 1, deleted_count=0, inserted="[{:|&*")  # inside the regex
@example(position=0, deleted_count=0, inserted="[")
def test_edited_yaml_is_accepted_if_intents_are_intact_and_rejected_if_invalid(
    tmp_path_factory, position, deleted_count, inserted
):
    source = INTENTS[:position] + inserted + INTENTS[position + deleted_count :]
    path = write_file(tmp_path_factory.getbasetemp() / "fuzz.yml", source)
    if load_intents(source) == load_intents(INTENTS):
        assert [(row.text, row.label) for row in read_corpus(path)] == [row[1:] for row in INTENT_ROWS]
        assert list(read_names(path)) == [Fact("林小满", "singer", ("小满",))]
    elif not is_valid_yaml(source):
        with pytest.raises(KbgateError, match=r"fuzz\.yml, line \d+: this is not valid YAML"):
            read_corpus(path)
    else:
        assert_valid_or_rejected(path)


# YAML indicators are literal text inside a block scalar.
BLOCK_TEXTS = st.text('(){}"-:|&*!# 1a纸', min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.sampled_from(["intent", "lookup"]), st.lists(BLOCK_TEXTS, min_size=1, max_size=4))
def test_yaml_block_examples_are_read_verbatim(tmp_path_factory, kind, texts):
    source = f"nlu:\n- {kind}: a\n  examples: |\n" + "".join(f"    - {text}\n" for text in texts)
    path = write_file(tmp_path_factory.getbasetemp() / "block.yml", source)
    if kind == "intent":
        assert read_corpus(path) == [Example(text, "a", str(path), line) for line, text in enumerate(texts, 4)]
    else:
        assert list(read_names(path)) == [Fact(text, "a") for text in texts]


KEYS = st.sampled_from(
    ["text", "intent", "entities", "start", "end", "entity", "value", "synonyms", "name", "elements"]
)
VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.just("ab"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


STRINGS = st.text('ab纸"\\]},', min_size=1, max_size=4)
STRING_LISTS = st.lists(STRINGS, min_size=1, max_size=3)
VALID_SECTIONS = {
    "common_examples": st.fixed_dictionaries({"text": STRINGS, "intent": STRINGS}, optional={"entities": VALUES}),
    "entity_synonyms": st.fixed_dictionaries({"value": STRINGS, "synonyms": STRING_LISTS}, optional={"text": VALUES}),
    "lookup_tables": st.fixed_dictionaries({"name": STRINGS, "elements": STRING_LISTS}, optional={"text": VALUES}),
}


@given(
    st.fixed_dictionaries({name: st.lists(item, min_size=1, max_size=3) for name, item in VALID_SECTIONS.items()}),
    st.dictionaries(st.sampled_from(list(VALID_SECTIONS)), VALUES, min_size=1),
)
def test_json_is_accepted_if_required_fields_are_valid(tmp_path_factory, sections, arbitrary_sections):
    path = write_file(tmp_path_factory.getbasetemp() / "fuzz.json", json.dumps({"rasa_nlu_data": sections}))
    expected_rows = [(item["text"], item["intent"]) for item in sections["common_examples"]]
    assert [(row.text, row.label) for row in read_corpus(path)] == expected_rows
    facts = list(read_names(path))
    lookups = [Fact(name, item["name"]) for item in sections["lookup_tables"] for name in item["elements"]]
    assert [fact for fact in facts if not fact.aliases] == lookups
    synonyms = {(item["value"], (alias,)) for item in sections["entity_synonyms"] for alias in item["synonyms"]}
    assert synonyms <= {(fact.name, fact.aliases) for fact in facts}
    assert_valid_or_rejected(write_file(path, json.dumps({"rasa_nlu_data": sections | arbitrary_sections})))


def make_intent(*lines):
    return "nlu:\n- intent: a\n  examples: |\n" + "".join(f"    {line}\n" for line in lines)


def test_markup_gives_spans_with_roles_groups_and_values(make_file):
    source = make_intent(
        '- to [LA]{"entity": "city", "role": "to", "group": "2", "value": "Los Angeles"}',
        "- play [Help (Live)](song:Help (Remix)) (loudly)",
        "- hello",
    )
    assert [(row.text, row.entities) for row in read_corpus(make_file("nlu.yml", source))] == [
        ("to LA", (SpanLabel(3, 5, "city", "to", "2", "Los Angeles"),)),
        ("play Help (Live) (loudly)", (SpanLabel(5, 16, "song", value="Help (Remix)"),)),
        ("hello", ()),
    ]


def test_project_without_markup_has_unknown_spans(make_file, tmp_path):
    make_file("data/chat.yml", make_intent("- hello"))
    assert [row.entities for row in read_corpus(tmp_path)] == [None]
    make_file("data/music.yml", make_intent("- [Luna](song)"))
    assert [row.entities for row in read_corpus(tmp_path)] == [(), (SpanLabel(0, 4, "song"),)]


def test_line_without_dash_is_skipped_with_warning(make_file, caplog):
    assert [row.text for row in read_corpus(make_file("nlu.yml", make_intent("- x", "y", "- z")))] == ["x", "z"]
    assert "line 5: the line does not start with '-'" in caplog.text


def test_unicode_escapes_are_decoded_only_in_ascii_file(make_file):
    escaped = r"- \u7eb8 \ud83c\udfb5 \U0001F3B5 \\u0041 \ud83c \u000a"
    assert read_corpus(make_file("a.yml", make_intent(escaped)))[0].text == r"纸 🎵 🎵 \\u0041 \ud83c \u000a"
    assert read_corpus(make_file("b.yml", make_intent(escaped, "- 纸")))[0].text == escaped[2:]


def test_synonym_takes_type_of_sibling_synonym(make_file):
    source = make_intent("- a [diner](venue)") + "- synonym: restaurant\n  examples: |\n    - eatery\n    - diner\n"
    assert {fact.type for fact in read_names(make_file("nlu.yml", source))} == {"venue"}


MARKDOWN = """\
<!-- two
lines -->
## intent:music
- play [Luna](song) <!-- - not this -->
* play [PM](song:Paper Moon)

## regex:code
- [0-9]{5}
## lookup:film
+ 007
  films.txt
"""


@pytest.mark.parametrize("name", ["data/nlu.md", "nlu.txt"])
def test_reads_markdown(make_file, name):
    path = make_file(name, MARKDOWN)
    assert [(row.line, row.text, row.label, row.entities[0].slot) for row in read_corpus(path)] == [
        (4, "play Luna", "music", "song"),
        (5, "play PM", "music", "song"),
    ]
    assert list(read_names(path, type="any")) == [Fact("007", "any"), Fact("Paper Moon", "any", ("PM",))]


def test_markdown_without_names_is_not_a_name_list(make_file):
    with pytest.raises(KbgateError, match="no Rasa lookup tables"):
        list(read_names(make_file("nlu.md", "## intent:greet\n- hello\n"), type="song"))


def test_resources_hold_synonyms_regexes_and_ignored_kinds(make_file, tmp_path):
    make_file("bot/data/nlu.md", MARKDOWN)
    make_file("bot/data/stories.md", "## happy path\n* greet\n  - utter_greet\n")
    make_file("bot/data/nlu.yml", INTENTS + "responses: {}\n")
    assert read_rasa_resources([tmp_path / "bot", make_file("a.csv", "text,label\n"), "-"]) == RasaResources(
        {"pm": "Paper Moon", "小满": "林小满"},
        [("code", "[0-9]{5}"), ("number", r"\d+")],
        {"lookup tables in separate files": 1, "metadata blocks": 1, "responses sections": 1},
    )
