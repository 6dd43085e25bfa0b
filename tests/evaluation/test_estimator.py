import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

from kbgate import KbgateError
from kbgate.pipelines.estimator import KbgateClassifier
from tests import tiny

TEXTS, LABELS = zip(*((example.text, example.label) for example in tiny.build_examples()), strict=True)


def test_pickled_estimator_predicts_equally_and_follows_kb(kb):
    estimator = KbgateClassifier(kb.path, preset="fast").fit(TEXTS, LABELS)
    restored = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(restored.predict_proba(TEXTS), estimator.predict_proba(TEXTS))
    assert restored.score(TEXTS, LABELS) == 1
    tiny.add_names(kb, ("雾港来信", "song"), ("铜雀迷局", "novel"))
    assert restored.predict(["搜索雾港来信", "搜索铜雀迷局"]).tolist() == ["music", "novel"]
    unfitted = pickle.loads(pickle.dumps(clone(estimator)))
    assert unfitted.get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        unfitted.predict(TEXTS)


def test_model_selection_works_with_integer_labels(kb):
    targets = np.unique(LABELS, return_inverse=True)[1] * 4  # 12 and 16 sort before 4 as strings
    estimator = KbgateClassifier(preset="fast")
    losses = cross_val_score(estimator, np.array(TEXTS), targets, cv=3, scoring="neg_log_loss", error_score="raise")
    assert losses.mean() > -np.log(5)
    search = GridSearchCV(estimator, {"kb": [None, kb.path]}, cv=2, error_score="raise").fit(list(TEXTS), targets)
    assert search.best_params_ == {"kb": kb.path}
    assert search.predict(TEXTS).tolist() == targets.tolist()


@pytest.mark.parametrize(
    ("settings", "texts", "labels", "message"),
    [
        ({"sead": 1}, TEXTS, LABELS, "Did you mean seed"),
        ({"out_of_scope": ["weather"]}, TEXTS, LABELS, "cannot use out_of_scope"),
        (None, {"text": list(TEXTS)}, LABELS, "must be one column"),
        (None, [*TEXTS, " "], [*LABELS, "blank"], "needs a text that is not blank"),
    ],
)
def test_fit_rejects_bad_input(settings, texts, labels, message):
    with pytest.raises(KbgateError, match=message):
        KbgateClassifier(preset="fast", settings=settings).fit(texts, labels)
