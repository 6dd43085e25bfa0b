import pytest

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.name_lists import LONG_NAME, read_names, read_redirects
from kbgate.kb.facts import Fact, Redirect


def test_reads_names_types_and_aliases(make_file):
    path = make_file("a.csv", "名称,类型,别名\n 林小满 ,singer,小满| Xiaoman |\n007,film,\n")
    assert list(read_names(path)) == [Fact("林小满", "singer", ("小满", "Xiaoman")), Fact("007", "film")]


def test_reads_aliases_that_first_appear_in_later_batch(make_file):
    rows_without_aliases = '{"name": "纸月亮", "type": "song"}\n' * 5000
    path = make_file(
        "a.jsonl", rows_without_aliases + '{"name": "林小满", "type": "singer", "aliases": ["小满", 1.10]}'
    )
    assert list(read_names(path))[-1] == Fact("林小满", "singer", ("小满", "1.10"))


def test_skipped_rows_are_counted_by_reason(make_file):
    long_name = "长" * (limits.MAX_NAME_LENGTH + 1)
    names = read_names(
        make_file("a.tsv", f"name\ttype\n纸月亮\tsong\n\n\u3000\tsong\n\u200b\tsong\n山海\t\n{long_name}\tsong\n")
    )
    for _ in range(2):
        assert list(names) == [Fact("纸月亮", "song")]
        assert (names.row_count, names.skipped) == (6, {"blank name": 3, "blank type": 1, LONG_NAME: 1})


def test_plain_list_requires_type(make_file):
    path = make_file("songs.txt", "纸月亮\nHello, Luna\n")
    assert list(read_names(path, type="song")) == [Fact("纸月亮", "song"), Fact("Hello, Luna", "song")]
    with pytest.raises(KbgateError, match="--type song"):
        list(read_names(path))


def test_word_frequency_list_requires_name_column(make_file):
    path = make_file("words.txt", "土豆\t17\n苹果\t11\n")
    with pytest.raises(KbgateError, match="--name-column"):
        list(read_names(path, type="food"))
    assert [fact.name for fact in read_names(path, type="food", options=TableOptions(name_column="1"))] == [
        "土豆",
        "苹果",
    ]


def test_header_is_skipped_when_column_is_selected_by_number(make_file):
    names = read_names(make_file("a.csv", "code,name\n11,北京\n"), type="city", options=TableOptions(name_column="2"))
    assert list(names) == [Fact("北京", "city")]


def test_type_option_overrides_type_column(make_file):
    path = make_file("a.csv", "name,type\n纸月亮,\n林小满,singer\n")
    assert list(read_names(path, type="song")) == [Fact("纸月亮", "song"), Fact("林小满", "song")]


def test_reads_redirects_and_rejects_missing_domain(make_file):
    path = make_file("a.csv", "Type,Domain,Display\nactor,video|music,\nsong,music,音乐\n")
    assert read_redirects(path) == [
        Redirect("actor", "video"),
        Redirect("actor", "music"),
        Redirect("song", "music", "音乐"),
    ]
    with pytest.raises(KbgateError, match="line 3: a rule needs"):
        read_redirects(make_file("b.csv", "type,domain\nsong,music\nfilm,\n"))


@pytest.mark.parametrize(
    ("pattern", "column", "fact_count", "first_name"),
    [
        ("THUOCL_diming.txt", "1", 44804, "中国"),
        ("POI-Scenic-List-latest.csv", "景区名称", 2601, "青铜峡旅游区"),
        ("artists-id-list.csv", "2", 6737, "阿杜"),
        ("company.json", None, 4654, "邵阳液压"),
        ("tv_shows.json", None, 999, "20/20"),
    ],
)
def test_reads_public_name_list(shared, pattern, column, fact_count, first_name):
    (path,) = (shared / "sources").rglob(pattern)
    facts = list(read_names(path, type="any", options=TableOptions(name_column=column)))
    assert (len(facts), facts[0].name) == (fact_count, first_name)
