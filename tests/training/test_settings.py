import pytest

from kbgate import JointSettings, KbgateError, Settings
from kbgate.training.presets import detect_corpus_language
from tests import tiny


@pytest.fixture
def load_settings(tmp_path):
    def write_and_load(text, encoding="utf-8", **options):
        (tmp_path / "settings.toml").write_text(text, encoding)
        return Settings.from_toml(tmp_path / "settings.toml", **options)

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_override_file_and_file_overrides_preset(load_settings, encoding):
    text = 'preset = "paper"\nseed = 3\nfusion = "glu"\nbatch_size = 8\nout_of_scope = ["闲聊"]\n'
    settings = load_settings(text, encoding, seed=5, fusion=None).resolve_preset("zh")
    assert (settings.seed, settings.fusion, settings.batch_size, settings.encoder) == (5, "glu", 8, "textcnn")
    assert settings.out_of_scope == ("闲聊",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "epoch is not a known key.*epochs"),
        ("gate_depth = 6", "gate_depth.*5. Got 6"),
        ('fusion = "gmu"', "fusion.*gtmu.*Got 'gmu'"),
        ("learning_rate = nan", "learning_rate.*Got nan"),
        ("target_precision = 95", "target_precision.*Got 95"),
        ("seed: 3", "not valid TOML.*line 1"),
    ],
)
def test_invalid_setting_error_names_file_and_value(load_settings, text, message):
    with pytest.raises(KbgateError, match=rf"settings\.toml.*{message}"):
        load_settings(text)


def test_invalid_option_error_omits_file(load_settings):
    with pytest.raises(KbgateError, match=r"^Setting fusion.*Got 'gmu'"):
        load_settings("seed = 3", fusion="gmu")


@pytest.mark.parametrize(
    "setting",
    [
        *({"backbone": "some/model"}, {"encoder": "han"}, {"fusion": "gtmu"}),
        *({"learning_rate": 0.1}, {"quantize": True}, {"patience": 2}),
    ],
)
def test_fast_preset_rejects_transformer_settings(setting):
    with pytest.raises(KbgateError, match=f"cannot use {next(iter(setting))}"):
        Settings(preset="fast", **setting).resolve_preset("zh")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (Settings(gate_depth=2), "gate_depth"),
        (Settings(type_dropout=0.2), "type_dropout"),
        (Settings(preset="paper", backbone_learning_rate=1e-3), "backbone_learning_rate"),
        (JointSettings(lstm_width=10), "lstm_width"),
        (JointSettings(preset="paper", layers=2), "layers"),
    ],
)
def test_setting_without_effect_is_rejected(settings, name):
    with pytest.raises(KbgateError, match=f"cannot use {name} ="):
        settings.resolve_preset(*["zh"] * isinstance(settings, Settings))


def test_paper_preset_matches_paper_and_fine_tunes_only_cls():
    paper = Settings(preset="paper").resolve_preset("zh")
    assert (paper.fine_tune, paper.encoder, paper.fusion, paper.gate_depth) == (False, "textcnn", "gtmu", 3)
    assert (paper.backbone, paper.batch_size, paper.learning_rate) == ("google-bert/bert-base-chinese", 25, 0.001)
    assert Settings(preset="paper", encoder="cls").resolve_preset("zh").fine_tune


@pytest.mark.parametrize(("languages", "expected"), [("zh", "zh"), ("en", "en"), ("ja", "mul"), ("zh en", "mul")])
def test_detect_corpus_language_uses_script(languages, expected):
    assert (
        detect_corpus_language([row.text for name in languages.split() for row in tiny.build_examples(name)])
        == expected
    )


def test_detect_corpus_language_distinguishes_german_from_english():
    texts = ["spiel mir ein Lied vor", "wie wird das Wetter morgen", "ruf bitte meine Mutter an"]
    assert detect_corpus_language(texts) == "mul"


@pytest.mark.parametrize(
    ("language", "row_count", "overrides", "expected"),
    [
        ("zh", 3_000, {}, [(True, 6), (False, None)]),
        ("zh", 30_000, {}, [(True, 6)]),
        ("zh", 3_000, {"frozen_twin": False, "layers": 4}, [(True, 4)]),
        ("zh", 3_000, {"fine_tune": False}, [(False, None)]),
        ("zh", 3_000, {"backbone": "custom"}, [(True, None)]),
        ("en", 3_000, {}, [(False, None)]),
    ],
)
def test_frozen_member_is_default_only_for_small_chinese_corpus(language, row_count, overrides, expected):
    members = Settings(**overrides).resolve_preset(language, row_count).get_ensemble_members()
    assert [(member.fine_tune, member.layers) for member in members] == expected


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [(None, 1e-4), ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 1e-4), ("custom", 5e-5)],
)
def test_joint_and_single_task_learning_rates_depend_on_backbone(backbone, expected):
    joint, single = JointSettings(backbone=backbone).resolve_preset(), Settings(backbone=backbone).resolve_preset("mul")
    assert joint.backbone_learning_rate == single.backbone_learning_rate == expected
