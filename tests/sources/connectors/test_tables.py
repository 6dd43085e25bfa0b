import json

import pytest

from kbgate.errors import KbgateError

POEMS = [
    {"title": "雾港", "by": {"name": "林小满"}, "lines": ["海风吹来一封信，好。"], "year": 2020},
    {"title": "007", "by": [{"name": "安娜"}, {"name": None}], "lines": []},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
def test_name_list_is_read_in_each_encoding(read_file, encoding):
    text = "曲库清单\r\n名称;类型;别名\r\n纸月亮;歌曲;月亮|纸月\r\n\r\n雾港来信;小说;\r\n"
    facts = read_file("table", text.encode(encoding), "songs.csv")
    assert facts == [("纸月亮", "歌曲", ("月亮", "纸月")), ("雾港来信", "小说")]


def test_columns_are_selected_by_number_or_header(read_file):
    assert read_file("table", "游戏\t山海\n工具\t小满\n", name_column=2, type_column=1) == [
        ("山海", "游戏"),
        ("小满", "工具"),
    ]
    facts = read_file("table", "Song,Artist\nPaper Moon,Luna\n", columns={"Song": "song", "Artist": "singer"})
    assert facts == [("Paper Moon", "song"), ("Luna", "singer")]


@pytest.mark.parametrize("text", [json.dumps({"data": POEMS}), "\n".join(map(json.dumps, POEMS))])
def test_json_columns_support_nested_lists_and_name_rules(read_file, text):
    verses = {"type": "verse", "split": "[，。]", "min_length": 2}
    facts = read_file("json", text, "poems.json", columns={"title": "poem", "by.name": "poet", "lines": verses})
    assert facts == [
        ("雾港", "poem"),
        ("007", "poem"),
        ("林小满", "poet"),
        ("安娜", "poet"),
        ("海风吹来一封信", "verse"),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"columns": {"titel": "poem"}}, "no column 'titel'. It has 'title'"),
        ({"columns": {"title": "poem", "by.nam": "poet"}}, "No names were found in 'by.nam'"),
        ({}, "with type, such as"),
    ],
)
def test_column_errors_name_manifest_keys(read_file, keys, message):
    with pytest.raises(KbgateError, match=message):
        read_file("json", json.dumps(POEMS), "poems.json", **keys)


def test_name_rules_split_strip_exclude_and_shorten(read_file):
    rules = {"split": "/", "strip": r"\(.*\)", "exclude": "^市辖区$", "shorten": "市$"}
    facts = read_file("table", "雾港市(旧)/山海\n市辖区\n", type="city", **rules)
    assert facts == [("雾港市", "city", ("雾港",)), ("山海", "city")]
