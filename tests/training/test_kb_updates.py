"""A trained model routes names that are added to the KB later, without regressions on other texts."""

from importlib import resources

import pytest

from kbgate import Classifier, Fact, Settings
from kbgate.files.corpus import read_corpus
from kbgate.pipelines.importing import import_names, import_redirects
from kbgate.pipelines.train import train

DEMO = resources.files("kbgate.demo_data")
COMMON_PHRASES = ["明天天气", "打电话", "怎么做", "火车票", "下雨", "我想看", "打开", "多少钱", "今天"]
NOISE_TEXTS = ["呃那个嗯", "zzkq vv", "啊啊啊啊", "qwrt", "嗯哼哈", "xjv kkp zz", "……", "的了着过", "", "囧槑烎"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kb-updates")
    import_redirects(DEMO / "redirects.tsv", directory / "kb.sqlite")
    import_names(DEMO / "names.tsv", directory / "kb.sqlite")
    train(DEMO / "utterances.tsv", directory / "model", kb=directory / "kb.sqlite", settings=Settings(preset="fast"))
    return Classifier.load(directory / "model")


def add_names(classifier, names, *types):
    return classifier.with_linker(
        classifier.linker.with_names(Fact(name, raw_type) for name in names for raw_type in types)
    )


@pytest.mark.parametrize("template", ["{}", "搜索{}", "帮我找一下{}"])
@pytest.mark.parametrize(
    ("raw_type", "label"), [("song", "music"), ("film", "video"), ("novel", "novel"), ("game", "app")]
)
def test_label_follows_type_of_new_entity(classifier, template, raw_type, label):
    prediction = add_names(classifier, ["雾港来信"], raw_type).predict(template.format("雾港来信"))
    assert (prediction.label, prediction.abstain) == (label, False)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("明天天气怎么样", "weather"),
        ("给妈妈打电话", "telephone"),
        ("茄子怎么做", "cookbook"),
        ("播放明天天气这首歌", "music"),
    ],
)
def test_common_phrase_added_as_song_routes_only_song_requests(classifier, text, label):
    assert add_names(classifier, COMMON_PHRASES, "song").predict(text).label == label


def test_common_phrases_added_as_songs_change_few_labels(classifier):
    texts = [example.text for example in read_corpus(DEMO / "utterances.tsv")]
    pairs = zip(
        classifier.predict_many(texts), add_names(classifier, COMMON_PHRASES, "song").predict_many(texts), strict=True
    )
    assert sum(before.label != after.label for before, after in pairs) <= 0.005 * len(texts)


@pytest.mark.parametrize(("text", "label"), [("我要听雾港来信", "music"), ("看小说雾港来信", "novel")])
def test_context_disambiguates_entity_with_two_types(classifier, text, label):
    assert add_names(classifier, ["雾港来信"], "song", "novel").predict(text).label == label


def test_classifier_abstains_on_noise(classifier):
    assert sum(prediction.abstain for prediction in classifier.predict_many(NOISE_TEXTS)) >= 0.9 * len(NOISE_TEXTS)


def test_many_coincidental_mentions_do_not_route_long_message(classifier):
    updated = add_names(classifier, ["明天", "天气", "下雨", "周末", "温度"], "song")
    texts = ["，".join(["明天天气怎么样", "周末会下雨吗", "温度是多少"] * count) for count in (1, 10, 100)]
    assert {prediction.label for prediction in updated.predict_many(texts)} == {"weather"}


def test_related_mentions_support_each_others_types(classifier):
    ambiguous = [Fact("顾青岚", "singer"), Fact("顾青岚", "actor"), Fact("雾港来信", "film"), Fact("雾港来信", "song")]
    for raw_type, label in ("song", "music"), ("film", "video"):
        linker = classifier.linker.with_names([*ambiguous, Fact("雾港来信", raw_type, related=("顾青岚",))])
        predictions = classifier.with_linker(linker).predict_many(["顾青岚的雾港来信", "看电影顾青岚的雾港来信"])
        assert [prediction.label for prediction in predictions] == [label, "video"]


def test_clear_wording_overrides_incomplete_kb(classifier):
    assert add_names(classifier, ["雾港来信"], "novel").predict("播放雾港来信这首歌").label == "music"


def test_requests_added_as_songs_are_not_confidently_misrouted(classifier):
    texts = ["后天会不会下雪", "给老周打个电话", "订一张去成都的机票", "冬瓜怎么做好吃"]
    pairs = zip(classifier.predict_many(texts), add_names(classifier, texts, "song").predict_many(texts), strict=True)
    assert all(after.label == before.label or after.abstain for before, after in pairs)


def test_spaces_between_chinese_words_change_nothing(classifier):
    assert classifier.predict("明天 天气 怎么样") == classifier.predict("明天天气怎么样")


def test_classifier_abstains_on_repeated_characters(classifier):
    assert all(prediction.abstain for prediction in classifier.predict_many(["歌" * 12, "雨" * 9, "电影" * 8]))
