import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.kb_sources.connectors.word_lists import read_scel

HOMOPHONE_GROUPS = st.lists(st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=3), min_size=1, max_size=5)


def pack_field(data):
    return struct.pack("<H", len(data)) + data


def build_scel(groups, syllables=("zhi", "yue")):
    header = bytearray(b"\x40\x15\x00\x00DCS\x01".ljust(0x1540, b"\0"))
    struct.pack_into("<II", header, 0x120, len(groups), sum(map(len, groups)))
    parts = [header, struct.pack("<I", len(syllables))]
    parts += [struct.pack("<H", index) + pack_field(text.encode("utf-16-le")) for index, text in enumerate(syllables)]
    for words in groups:
        parts += [struct.pack("<H", len(words)), pack_field(b"\0\0\1\0")]
        parts += [pack_field(word.encode("utf-16-le")) + pack_field(bytes(10)) for word in words]
    return b"".join(parts)


@pytest.fixture(scope="module")
def parse_scel(tmp_path_factory):
    path = tmp_path_factory.mktemp("scel") / "words.scel"

    def parse_bytes(data):
        path.write_bytes(data)
        return read_scel(path)

    return parse_bytes


@given(HOMOPHONE_GROUPS, st.lists(st.text("abc", min_size=1), max_size=4), st.binary(max_size=20))
def test_scel_ignores_sections_after_word_table(parse_scel, groups, syllables, trailing_bytes):
    assert parse_scel(build_scel(groups, syllables) + trailing_bytes) == [word for words in groups for word in words]


@given(HOMOPHONE_GROUPS, st.integers(1, 200))
def test_truncated_scel_is_rejected(parse_scel, groups, removed_byte_count):
    with pytest.raises(KbgateError, match=r"truncated|header"):
        parse_scel(build_scel(groups)[:-removed_byte_count])


@given(st.dictionaries(st.integers(0x120, 0x127) | st.integers(0x1540, 0x1590), st.integers(0, 255), min_size=1))
def test_corrupt_scel_yields_declared_word_count_or_error(parse_scel, overwritten_bytes):
    data = bytearray(build_scel([["纸月亮", "纸月"], ["雾港来信"]]))
    for offset, byte in overwritten_bytes.items():
        data[offset] = byte
    try:
        assert len(parse_scel(data)) == struct.unpack_from("<I", data, 0x124)[0]
    except KbgateError as error:
        assert "words.scel" in str(error)


def test_scel_without_word_table_is_rejected(read_file):
    with pytest.raises(KbgateError, match="no word table"):
        read_file("scel", build_scel([]), type="song")


@pytest.mark.parametrize(("file_name", "word_count"), [("tang300.scel", 3563), ("chengyu.scel", 1657)])
def test_recorded_scel_dictionaries_are_parsed(shared, file_name, word_count):
    words = read_scel(shared / "services/recorded/scel" / file_name)
    assert len(words) == word_count
    assert all(map(str.isalpha, words))


def test_jieba_entries_are_split_like_jieba(read_file):
    facts = read_file("jieba", "\ufeff林小满 3 nr\n\nPaper Moon 20\n山海\n雾港 ns\n小满 10 tv_show\n")
    assert facts == [
        ("林小满", "nr"),
        ("Paper Moon", "word"),
        ("山海", "word"),
        ("雾港", "ns"),
        ("小满 10 tv_show", "word"),
    ]


def test_rime_dictionary_skips_header_and_comments(read_file):
    text = "# note\n---\nname: films\n...\n\n紙月亮\tzhi yue liang\t5\n# note\n# no comment\n#1\n"
    assert read_file("rime", text, type="film") == [("紙月亮", "film"), ("#1", "film")]
    with pytest.raises(KbgateError, match="no Rime header"):
        read_file("rime", "紙月亮\n", type="film")


def test_pattern_group_names_are_types(read_file):
    pattern = r"(?P<country>\w+)=(?P<alias>\w*):(?P<city>\w*)"
    assert read_file("pattern", "head\n山国=山海国:雾港;海国=:\n", pattern=pattern) == [
        ("山国", "country", ("山海国",)),
        ("雾港", "city"),
        ("海国", "country"),
    ]
