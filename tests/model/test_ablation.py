import pytest

from kbgate import Classifier
from kbgate.evaluation.route_changes import Router


def test_router_without_knowledge_ignores_exact_and_fuzzy_mentions(trained):
    classifier, texts = Classifier.load(trained.accurate, device="cpu"), ["搜索万古丹尊", "搜索万谷丹尊"]
    assert classifier.model.uses_fuzzy
    predictions = Router(classifier, "label", use_knowledge=False).predict_batch(texts)
    for text, prediction in zip(texts, predictions, strict=True):
        explanation = classifier.explain(text)
        assert explanation.mentions
        assert prediction[:2] == pytest.approx(explanation.without_knowledge[0], abs=1e-5)
