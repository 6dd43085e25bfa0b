import pytest

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.corpus import Example, read_corpus, read_texts


def get_pairs(examples):
    return [(example.text, example.label) for example in examples]


def test_examples_record_path_and_line(make_file):
    first, second = (
        make_file("a.csv", "utt,intent\n 放歌 , music\n"),
        make_file("b.jsonl", '\n{"query": "你好", "label": 7}'),
    )
    assert read_corpus([first, second]) == [
        Example("放歌", "music", str(first), 2),
        Example("你好", "7", str(second), 2),
    ]


def test_labels_are_nfc_normalized(make_file):
    assert {example.label for example in read_corpus(make_file("a.csv", "text,label\na,バス\nb,ハ\u3099ス\n"))} == {
        "バス"
    }


def test_reads_fasttext_lines(make_file):
    path = make_file("a.train", "__label__music play it\n\nis it raining __label__weather\n__label__no , no thanks\n")
    assert get_pairs(read_corpus(path)) == [("play it", "music"), ("is it raining", "weather"), ("no thanks", "no")]


def test_reads_directory_with_one_file_per_label(make_file, tmp_path):
    make_file("data/train_music.txt", "\ufeffmessage\r\nplay it, now\r\n")
    make_file("data/train_train.txt", "a ticket\n")
    make_file("data/README.txt", "about")
    assert get_pairs(read_corpus(tmp_path / "data")) == [
        ("message", "music"),
        ("play it, now", "music"),
        ("a ticket", "train"),
    ]


def test_common_prefix_that_is_not_a_split_stays_in_label(make_file, tmp_path):
    make_file("alarm_set.txt", "wake me")
    make_file("alarm_stop.txt", "be quiet")
    assert [example.label for example in read_corpus(tmp_path)] == ["alarm_set", "alarm_stop"]


def test_label_directory_rejects_unknown_suffix(make_file, tmp_path):
    make_file("music.txt", "play it")
    make_file("weather.list", "is it cold")
    with pytest.raises(KbgateError, match=r"weather\.list"):
        read_corpus(tmp_path)


def test_rejects_directory_of_splits(make_file, tmp_path):
    for split in ("train", "test"):
        make_file(f"{split}.csv", "text,label\na,b\n")
    with pytest.raises(KbgateError, match="splits"):
        read_corpus(tmp_path)


def test_read_texts_allows_missing_labels(make_file):
    assert get_pairs(read_texts(make_file("a.txt", "放歌\n你好\n"))) == [("放歌", None), ("你好", None)]
    assert get_pairs(read_texts(make_file("a.csv", "text,label\n放歌,music\n你好,\n"))) == [
        ("放歌", "music"),
        ("你好", None),
    ]


def test_rows_without_text_are_skipped_with_warning(make_file, caplog):
    assert get_pairs(read_corpus(make_file("a.csv", "text,label\n,a\nb,c\n"))) == [("b", "c")]
    assert "1 row(s) with no text, the first on line 2" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,b\nc,\n", "line 3: the text has no label"),
        ("text,label\n", "no labelled texts"),
        ("text\na\n", "no label column"),
        ("__label__a one\n__label__a __label__b two\n", r"line 2: .*multi-label"),
        (f"text,label\n{'a' * (limits.MAX_TEXT_LENGTH + 1)},b\n", "line 2: the text exceeds the limit"),
    ],
    ids=range(5),
)
def test_rejects_invalid_corpus(make_file, content, message):
    with pytest.raises(KbgateError, match=message):
        read_corpus(make_file("a.csv", content))


@pytest.mark.parametrize(
    ("name", "row_count", "first_label"),
    [
        ("rasa-en.yml", 578, "check_human"),
        ("rasa-zh.yml", 202, "greet"),
        ("rasa-zh.json", 42, "greet"),
        ("smp2017-file-per-label", 770, "app"),
        ("massive-en-head.jsonl", 300, "alarm_set"),
        ("massive-ja.xlsx", 16521, "alarm_set"),
    ],
)
def test_reads_third_party_corpus(shared, name, row_count, first_label):
    examples = read_corpus(shared / "formats" / name)
    assert (len(examples), examples[0].label) == (row_count, first_label)
    assert not [example for example in examples if any(markup in example.text for markup in ("](", "]{", "\ufeff"))]


@pytest.mark.parametrize(
    ("name", "message"), [("fasttext-multilabel.txt", r"line 1: .*multi-label"), ("smp2018-broken.json", "line 9198")]
)
def test_rejects_unusable_third_party_corpus(shared, name, message):
    with pytest.raises(KbgateError, match=message):
        read_corpus(shared / "formats" / name)
