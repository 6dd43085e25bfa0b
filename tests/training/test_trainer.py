import logging
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kbgate import Classifier, Fact, JointSettings, KbgateError, KnowledgeBase, Linker, Settings
from kbgate.files.corpus import Example
from kbgate.networks.backbones import TransformerBackbone
from kbgate.training.dataset import NO_LABEL
from kbgate.training.loop import TrainingStrategy, copy_trainable_weights
from kbgate.training.trainer import Trainer, fit_model
from tests import tiny

OUT_OF_SCOPE_EXAMPLES = [
    Example(text, "other") for text in ["你好呀", "讲个笑话", "你是谁", "谢谢你", "哈哈哈", "晚安啦", "真无聊"]
]


@pytest.fixture
def linker(trained):
    return Linker(KnowledgeBase.open(trained.kb))


def fit_classifier(examples, linker, dev=(), preset="fast", **overrides):
    return Classifier(fit_model(examples, dev, linker, Settings(preset=preset, **overrides)).model, linker)


def compute_accuracy(classifier, examples):
    predictions = classifier.predict_many([example.text for example in examples])
    return sum(
        prediction.label == example.label for prediction, example in zip(predictions, examples, strict=True)
    ) / len(examples)


def predict_by_type(classifier, text, entity, types=tuple(tiny.REDIRECTS)):
    """Return the label of ``text`` with ``entity`` added as each of ``types`` in turn."""
    linkers = [classifier.linker.with_names([Fact(entity, raw_type)]) for raw_type in types]
    return [classifier.with_linker(linker).predict(text).label for linker in linkers]


@pytest.mark.parametrize(
    ("language", "template", "entity"),
    [("zh", "搜索{}", "雾港来信"), ("en", "search for {}", "Copper Lagoon"), ("ja", "{}を検索", "琥珀ラグーン")],
)
def test_new_entity_routes_by_type_in_each_language(tmp_path, language, template, entity):
    classifier = fit_classifier(
        tiny.build_examples(language), Linker(tiny.build_kb(tmp_path / "kb.sqlite", [language]))
    )
    assert predict_by_type(classifier, template.format(entity), entity) == ["music", "novel", "cookbook"]
    assert compute_accuracy(classifier, tiny.build_examples(language)) == 1


def test_domain_labels_are_learned_without_name_match(tmp_path):
    kb = tiny.build_kb(tmp_path / "kb.sqlite", redirects={"song": "d3", "novel": "d1", "dish": "d2"})
    assert predict_by_type(fit_classifier(tiny.build_examples(), Linker(kb)), "搜索雾港来信", "雾港来信") == [
        "music",
        "novel",
        "cookbook",
    ]


def test_two_label_model_routes_entities_and_reports_unused_domain(linker, caplog):
    classifier = fit_classifier(
        [example for example in tiny.build_examples() if example.label in ("music", "novel")], linker
    )
    assert predict_by_type(classifier, "搜索雾港来信", "雾港来信", ["song", "novel"]) == ["music", "novel"]
    assert "cookbook" in caplog.text


@pytest.mark.parametrize("per_label", [1, 2, 3])
@pytest.mark.parametrize("with_kb", [True, False])
def test_few_shot_model_fits_training_rows_without_abstaining(linker, per_label, with_kb):
    examples = tiny.build_examples(per_label=per_label)
    classifier = fit_classifier(examples, linker if with_kb else Linker(None))
    assert compute_accuracy(classifier, examples) == 1
    assert not any(classifier.predict(example.text).abstain for example in examples)


@pytest.mark.parametrize(
    "overrides",
    [
        {"preset": "accurate"},
        {"preset": "accurate", "fine_tune": False, "fusion": "gtmu-context"},
        {"preset": "accurate", "frozen_twin": True},
        {"preset": "paper"},
        {"preset": "paper", "encoder": "cls", "fusion": "mention"},
    ],
)
def test_network_trains_on_one_row_per_label(trained, linker, overrides):
    classifier = fit_classifier(tiny.build_examples(per_label=1), linker, backbone=trained.bert, epochs=2, **overrides)
    assert 0 < classifier.predict("播放纸月亮").score <= 1


def test_paper_gate_routes_by_type(trained, linker):
    overrides = {"fusion": "gtmu", "gate_depth": 1, "encoder": "mean", "dropout": 0, "learning_rate": 0.05}
    classifier = fit_classifier(
        tiny.build_examples(), linker, preset="paper", backbone=trained.bert, epochs=8, patience=8, **overrides
    )
    assert predict_by_type(classifier, "搜索雾港来信", "雾港来信") == ["music", "novel", "cookbook"]


def test_frozen_hidden_states_are_computed_once_across_epochs_and_fits(trained, linker, monkeypatch):
    call_counts, compute_states = Counter(), TransformerBackbone._compute_states

    def count_and_compute_states(backbone, token_ids, mask):
        call_counts.update(tuple(ids[is_token].tolist()) for ids, is_token in zip(token_ids, mask, strict=True))
        return compute_states(backbone, token_ids, mask)

    monkeypatch.setattr(TransformerBackbone, "_compute_states", count_and_compute_states)
    backbone_cache = {}
    for seed in range(2):
        settings = Settings(preset="paper", backbone=trained.bert, epochs=3, seed=seed)
        fit_model(tiny.build_examples(), [], linker, settings, backbone_cache)
    assert len(call_counts) >= len(tiny.build_examples())
    assert set(call_counts.values()) == {1}


def test_refit_adds_validation_split_but_not_dev_rows():
    examples = [Example(chr(0xAC00 + index) * 3, "ab"[index % 2]) for index in range(40)]
    assert compute_accuracy(fit_classifier(examples, Linker(None)), examples) == 1
    assert compute_accuracy(fit_classifier(examples[:20], Linker(None), dev=examples[20:]), examples[20:]) < 0.8


@pytest.fixture
def runs(monkeypatch):
    """The in-scope row count, initial weights and final weights of each fit and refit."""
    records, run_epochs = [], TrainingStrategy.run_epochs

    def run_recorded_epochs(strategy, *arguments):
        row_count = sum((dataset.rows.labels != NO_LABEL).sum() for dataset in strategy.train.values())
        initial = copy_trainable_weights(strategy.network)
        epochs = run_epochs(strategy, *arguments)
        records.append(
            SimpleNamespace(row_count=row_count, initial=initial, final=copy_trainable_weights(strategy.network))
        )
        return epochs

    monkeypatch.setattr(TrainingStrategy, "run_epochs", run_recorded_epochs)
    return records


@pytest.mark.parametrize("encoder", ["mean", "textcnn"])
def test_refit_restarts_from_pretrained_weights_on_all_rows(trained, runs, encoder):
    examples = tiny.build_examples()
    classifier = fit_classifier(
        examples, Linker(None), preset="accurate", backbone=trained.bert, epochs=1, encoder=encoder
    )
    first, second = runs
    assert first.row_count < second.row_count == len(examples)
    torch.testing.assert_close(first.initial, second.initial, atol=0, rtol=0)
    means = {name: (first.final[name] + second.final[name]) / 2 for name in first.final}
    final = copy_trainable_weights(classifier.model.neural.backend.network)
    torch.testing.assert_close(final, means if encoder == "mean" else second.final, atol=0, rtol=0)


@pytest.mark.parametrize("preset", ["accurate", "paper"])
def test_joint_refit_restarts_from_initial_weights_on_all_rows(trained, cells, runs, preset):
    network_settings = {"word_width": 8, "lstm_width": 8} if preset == "paper" else {"backbone": trained.bert}
    model = Trainer(cells, Linker(None), JointSettings(preset=preset, epochs=1, **network_settings)).fit().model
    first, second = runs
    assert first.row_count < second.row_count == sum(len(cell.train) for cell in cells)
    torch.testing.assert_close(first.initial, second.initial, atol=0, rtol=0)
    torch.testing.assert_close(copy_trainable_weights(model.neural.backend.network), second.final, atol=0, rtol=0)


def test_trainer_links_training_rows_once(trained, linker, monkeypatch):
    batches, link_batch = [], linker.link_batch
    monkeypatch.setattr(linker, "with_names", Linker(linker.kb).with_names)  # augmentation links with other names

    def record_exact_search(texts, *, fuzzy=False):
        batches.extend([] if fuzzy else [texts])
        return link_batch(texts, fuzzy=fuzzy)

    monkeypatch.setattr(linker, "link_batch", record_exact_search)
    examples = tiny.build_examples()
    fit_classifier(examples, linker, preset="accurate", backbone=trained.bert, epochs=1, frozen_twin=True)
    counts = Counter(text for texts in batches for text in texts)
    assert {counts[example.text] for example in examples} == {1}


def test_model_without_kb_is_text_only_and_logs_it(linker, caplog):
    with caplog.at_level(logging.INFO):
        classifier = fit_classifier(tiny.build_examples(), Linker(None))
    assert "text-only" in caplog.text
    assert classifier.with_linker(linker).predict("搜索纸月亮") == classifier.predict("搜索纸月亮")


def test_trainer_rejects_kb_without_usable_domain(linker):
    with pytest.raises(KbgateError, match="No training row mentions a name"):
        fit_classifier(
            [example for example in tiny.build_examples() if example.label in ("weather", "telephone")], linker
        )


@pytest.mark.parametrize("in_dev", [False, True])
def test_out_of_scope_rows_abstain_and_label_is_never_predicted(linker, in_dev):
    examples = tiny.build_examples()
    train, dev = (
        (examples[::2], examples[1::2] + OUT_OF_SCOPE_EXAMPLES) if in_dev else (examples + OUT_OF_SCOPE_EXAMPLES, [])
    )
    predictions = fit_classifier(train, linker, dev, out_of_scope=["other"]).predict_many(
        [example.text for example in OUT_OF_SCOPE_EXAMPLES]
    )
    assert "other" not in {prediction.label for prediction in predictions}
    assert sum(prediction.abstain for prediction in predictions) >= 0.8 * len(
        OUT_OF_SCOPE_EXAMPLES
    )  # the target precision allows a few


def test_out_of_scope_rows_are_weighted_by_corpus_ratio():
    # 4% of the rows are indistinguishable from in-scope rows, so accepting every row still meets the target of 95%.
    labels = ["a", "b"] * 500 + ["other"] * 41
    examples = [Example(f"{'放歌' if n % 2 else '天气'}{n * 7919 % 9000}", label) for n, label in enumerate(labels)]
    predictions = fit_classifier(examples, Linker(None), out_of_scope=["other"]).predict_many(
        [f"放歌{n}" for n in range(4000, 4100)]
    )
    assert sum(prediction.abstain for prediction in predictions) < 50


def test_calibration_excludes_dev_rows_that_are_in_training():
    examples = [Example(chr(0xAC00 + index) * 3, "abcd"[index % 4]) for index in range(80)]
    assert (
        fit_model(examples[:60], examples, Linker(None), Settings(preset="fast")).held_out["any/label"].accuracy < 0.5
    )


def test_out_of_scope_only_dev_file_does_not_cause_abstention(linker):
    classifier = fit_classifier(tiny.build_examples(), linker, OUT_OF_SCOPE_EXAMPLES, out_of_scope=["other"])
    assert not any(prediction.abstain for prediction in classifier.predict_many(["播放纸月亮", "给爸爸打电话"]))


@pytest.mark.parametrize("per_label", [1, 3, 16])
def test_two_label_model_abstains_on_noise(per_label):
    examples = [row for row in tiny.build_examples(per_label=per_label) if row.label in ("weather", "telephone")]
    assert all(
        prediction.abstain
        for prediction in fit_classifier(examples, Linker(None)).predict_many(["", "zzkq vv", "呃那嗯"])
    )


def test_trainer_rejects_unused_out_of_scope_label(linker):
    with pytest.raises(KbgateError, match="No row has the out-of-scope label 'othre'"):
        fit_classifier(tiny.build_examples() + OUT_OF_SCOPE_EXAMPLES, linker, out_of_scope=["othre"])


def test_trainer_reports_and_ignores_dev_rows_with_unknown_label(linker, caplog):
    dev = [*tiny.build_examples()[::2], replace(OUT_OF_SCOPE_EXAMPLES[0], path="dev.csv", line=7)]
    assert (
        fit_model(tiny.build_examples()[1::2], dev, linker, Settings(preset="fast")).held_out["any/label"].row_count
        == len(dev) - 1
    )
    assert "dev.csv, line 7, 'other'" in caplog.text


def test_seed_determines_network(trained, linker):
    examples, settings = tiny.build_examples(per_label=4), {"preset": "paper", "backbone": trained.bert, "epochs": 1}
    first, repeated, other = (
        fit_classifier(examples, linker, seed=seed, **settings).predict("雨") for seed in (0, 0, 1)
    )
    assert first == repeated != other
