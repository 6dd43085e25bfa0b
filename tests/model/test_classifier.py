"""Properties of ``Classifier`` that hold for every preset."""

import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from kbgate import Classifier, Fact, KbgateError, Linker
from kbgate.model.backends import OnnxBackend
from kbgate.networks.torch_backend import TorchBackend, load_network
from kbgate.pipelines.predict import predict
from tests import tiny
from tests.serving.fixtures import build_joint_classifier

LONG_TEXT = "播放纸月亮然后看小说剑落长安，" * 334
TEXTS = ["播放纸月亮", "搜索从没见过的名字", "雨", "play paper moon", "红烧肉和剑落长安", LONG_TEXT[:300], ""]


@pytest.fixture(scope="module", params=["fast", "accurate", "paper"])
def classifier(request, trained):
    return Classifier.load(getattr(trained, request.param), device="cpu")


def predict_probabilities(classifier, texts):
    [output] = classifier.predict_batch(classifier.linker.link_batch(texts)).values()
    return output.probabilities


def test_edge_case_texts_get_finite_scores_and_truncation_is_flagged(classifier):
    predictions = classifier.predict_many(["", "\u200b", "雨", " \n", "a\0b", "\ud83c放", "🎵" * 9, LONG_TEXT])
    assert all(math.isfinite(prediction.score) and 0 <= prediction.score <= 1 for prediction in predictions)
    assert [prediction.truncated for prediction in predictions] == [False] * 7 + [classifier.model.neural is not None]
    assert classifier.predict_many([]) == []


def test_prediction_is_independent_of_batch(classifier):
    expected = np.concatenate([predict_probabilities(classifier, [text]) for text in TEXTS])
    np.testing.assert_allclose(predict_probabilities(classifier, [LONG_TEXT, *TEXTS])[1:], expected, atol=1e-4)


def test_row_order_is_preserved_across_batches(trained):
    classifier = Classifier.load(trained.fast)
    labels = [prediction.label for prediction in classifier.predict_many(iter(TEXTS[:3] * 1500))]
    assert labels == [classifier.predict(text).label for text in TEXTS[:3]] * 1500


def test_concurrent_predictions_match_sequential_predictions(classifier):
    texts = [*TEXTS, LONG_TEXT] * 6
    shared_classifier = Classifier(classifier.model, Linker(classifier.linker.kb))
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(shared_classifier.predict, texts))
    expected = [classifier.predict(text) for text in texts]
    assert [prediction.label for prediction in threaded] == [prediction.label for prediction in expected]
    assert [prediction.score for prediction in threaded] == approx(
        [prediction.score for prediction in expected], abs=1e-6
    )


def test_unknown_domain_is_ignored_with_one_warning(classifier, tmp_path, caplog):
    kb = tiny.build_kb(tmp_path / "kb.sqlite", redirects=tiny.REDIRECTS | {"poem": "poetry"})
    before = classifier.with_linker(Linker(kb))
    tiny.add_names(kb, ("秋江夜泊", "poem"))
    after, texts = before.refreshed(), ["搜索秋江夜泊", "秋江夜泊和纸月亮"]
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            np.testing.assert_allclose(
                predict_probabilities(after, texts), predict_probabilities(before, texts), atol=1e-6
            )
    assert after.linker.link("秋江夜泊")[0].domains == ("poetry",)
    assert caplog.messages == ["The model was not trained with the domain 'poetry', so it is ignored until retraining."]


def test_explanation_matches_predictions_with_names_removed(classifier):
    text, facts = "找一下雾港来信和铜雀迷局", [Fact("雾港来信", "song"), Fact("铜雀迷局", "novel")]

    def extend_classifier(*known_facts):
        return classifier.with_linker(classifier.linker.with_names(known_facts))

    explanation = extend_classifier(*facts).explain(text)
    labels = next(iter(classifier.model.tasks.values())).labels
    label_index = labels.index(explanation.prediction.label)
    for ranking, known_facts in ((explanation.with_knowledge, facts), (explanation.without_knowledge, [])):
        scores = predict_probabilities(extend_classifier(*known_facts), [text])[0]
        assert [item.label for item in ranking] == [labels[index] for index in np.argsort(-scores)[:3]]
        assert [item.score for item in ranking] == approx(sorted(scores, reverse=True)[:3], abs=1e-4)
    for effect, removed_fact, other_fact in zip(explanation.mentions, facts, facts[::-1], strict=True):
        scores = predict_probabilities(extend_classifier(other_fact), [text])[0]
        assert (effect.mention.text, effect.label_without) == (removed_fact.name, labels[scores.argmax()])
        assert effect.effect == approx(explanation.prediction.score - scores[label_index], abs=1e-4)


def test_explain_handles_zero_and_hundreds_of_mentions(trained):
    without_mentions, with_mentions = predict(Classifier.load(trained.fast), ["今天多少度", LONG_TEXT], explain=True)
    assert without_mentions["explanation"]["with_knowledge"] == without_mentions["explanation"]["without_knowledge"]
    assert (without_mentions["explanation"]["mentions"], len(with_mentions["explanation"]["mentions"])) == ([], 50)


def test_onnx_logits_match_torch_logits(trained):
    exported = Classifier.load(trained.accurate, device="cpu")
    assert isinstance(exported.model.neural.backend, OnnxBackend)
    network_config = json.loads((trained.accurate / "kbgate-model.json").read_bytes())["neural"]["network"]
    backend = TorchBackend(load_network(trained.accurate, network_config), torch.device("cpu"))
    torch_branch = replace(exported.model.neural, backend=backend)
    inputs = TEXTS, np.ones((len(TEXTS), 3), np.float32), np.zeros(len(TEXTS), np.int64)
    np.testing.assert_allclose(
        exported.model.neural.compute_logits(*inputs)[0], torch_branch.compute_logits(*inputs)[0], atol=1e-4
    )


def test_accurate_is_quantized_and_unpadded_and_paper_is_not(trained):
    for model, is_quantized in ((trained.accurate, True), (trained.paper, False)):
        assert (b'"I8"' in (model / "network.safetensors").read_bytes()) == is_quantized
        assert Classifier.load(model, device="cpu").model.neural.allow_padding != is_quantized


def test_network_runs_only_on_rows_below_cascade_threshold(trained):
    classifier = Classifier.load(trained.accurate, device="cpu")
    [(name, task)] = classifier.model.tasks.items()

    def predict_with_threshold(threshold):
        calibrations = {
            language: replace(calibration, cascade_threshold=threshold)
            for language, calibration in task.calibrations.items()
        }
        model = replace(classifier.model, tasks={name: replace(task, calibrations=calibrations)})
        return Classifier(model, classifier.linker).predict_batch(classifier.linker.link_batch(TEXTS))[name]

    linear, ensemble, cascade = map(predict_with_threshold, (0, 2, 0.8))
    is_deferred = linear.probabilities.max(1) < 0.8
    assert 0 < is_deferred.sum() < len(TEXTS)
    assert cascade.used_network.tolist() == is_deferred.tolist()
    expected = np.where(is_deferred[:, None], ensemble.probabilities, linear.probabilities)
    np.testing.assert_allclose(cascade.probabilities, expected, atol=1e-5)


def test_bare_string_and_unknown_task_are_rejected_with_hint(trained):
    classifier = Classifier.load(trained.fast)
    with pytest.raises(KbgateError, match="call predict"):
        classifier.predict_many("播放纸月亮")
    with pytest.raises(KbgateError, match="not a joint model"):
        classifier.predict("播放纸月亮", task="intent")


def test_probabilities_and_top_labels_agree_with_predictions(trained):
    classifier = Classifier.load(trained.fast)
    predictions, probabilities = classifier.predict_many(TEXTS), classifier.predict_proba(TEXTS)
    assert [classifier.get_labels()[index] for index in probabilities.argmax(1)] == [row.label for row in predictions]
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert classifier.predict_proba([]).shape == (0, len(classifier.get_labels()))
    for prediction, (first, second) in zip(predictions, classifier.predict_top_k(TEXTS, 2), strict=True):
        assert first == prediction[:2]
        assert second.score <= first.score


def test_text_of_ambiguous_script_abstains_in_any_batch(trained):
    classifier, ambiguous = build_joint_classifier(Classifier.load(trained.fast)), "включи музыку"
    for texts in ([ambiguous], [ambiguous] * 2 + ["播放纸月亮"], ["播放纸月亮"] * 2000 + [ambiguous]):
        abstentions = [prediction.abstain for prediction in classifier.predict_many(texts, task="domain")]
        assert abstentions == [text == ambiguous for text in texts]
    for method in (classifier.predict, classifier.parse, classifier.explain):
        with pytest.raises(KbgateError, match="Pass --language"):
            method(ambiguous, task="domain")


@pytest.mark.parametrize("options", [{"min_length": 3}, {"casefold": False, "simplify": False}])
def test_model_keeps_its_features_after_kb_configure(trained, tmp_path, options):
    texts, kb = ["播放纸月亮", "明天天氣怎麼樣", "ＯＫ，红烧肉怎么做"], tiny.build_kb(tmp_path / "kb.sqlite")
    before = Classifier.load(trained.fast, kb=kb)
    with kb.change("configure") as change:
        change.set_folding(replace(before.linker.normalization, **options))
    np.testing.assert_allclose(before.refreshed().predict_proba(texts), before.predict_proba(texts), atol=1e-6)
