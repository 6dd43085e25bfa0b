import random

import numpy as np

from kbgate.model.ngrams import NgramConfig, NgramTable
from kbgate.text.normalization import DEFAULT_NORMALIZATION, normalize_batch
from kbgate.training.hyperparameters import LINEAR
from kbgate.training.svm import fit_svm


def test_svm_separates_more_labels_than_it_fits_exhaustively():
    rng, label_count = random.Random(0), LINEAR.max_exhaustive_labels + 1
    labels = np.arange(3 * label_count) % label_count
    texts = [chr(0x6000 + label) * 2 + "".join(rng.choices("请帮我找查看", k=2)) for label in labels]
    train, test = normalize_batch(texts[label_count:]), normalize_batch(texts[:label_count])
    table = NgramTable.fit(NgramConfig(2, False, DEFAULT_NORMALIZATION), train)
    weights = np.ones(2 * label_count)
    model = fit_svm(table, table.transform(train), labels[label_count:], weights, label_count=label_count, seed=0)
    assert (model.compute_logits(table.transform(test)).argmax(1) == labels[:label_count]).mean() > 0.9
