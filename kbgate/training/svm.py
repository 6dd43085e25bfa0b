"""The one-vs-rest SVM on L2-normalized TF-IDF n-grams."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.svm import LinearSVC

from kbgate.model.ngrams import UNSEEN, NgramFeatures, NgramModel, NgramTable
from kbgate.progress import track_task
from kbgate.training.dataset import NO_LABEL, IntArray
from kbgate.training.hyperparameters import LINEAR


def fit_svm(
    table: NgramTable,
    ngrams: NgramFeatures,
    labels: IntArray,
    row_weights: NDArray[Any],
    *,
    label_count: int,
    seed: int,
) -> NgramModel:
    """Fit a classifier of ``labels``. A row with ``NO_LABEL`` is a negative example of every label."""
    features = csr_matrix(ngrams.to_sparse_matrix(len(table.idf_weights)), dtype=np.float64, copy=True)
    features.data[features.indices == UNSEEN] = 0  # an unseen n-gram is evidence for no label
    features.sum_duplicates()
    features.eliminate_zeros()
    features.data /= ngrams.norms.repeat(np.diff(features.indptr))
    weights = np.zeros((features.shape[1], label_count), np.float32)
    bias = np.full(label_count, -1, np.float32)
    if label_count > LINEAR.max_exhaustive_labels:
        for label, rows in _iter_label_subsets(features, labels, np.random.default_rng(seed)):
            subset = features[rows]
            columns, indices = np.unique(subset.indices, return_inverse=True)
            subset = csr_matrix((subset.data, indices.astype(np.int32), subset.indptr), shape=(len(rows), len(columns)))
            svm = _run_solver(subset, labels[rows] == label, row_weights[rows], seed)
            weights[columns, label], bias[label] = svm.coef_[0], svm.intercept_[0]
        return NgramModel(table, weights, bias)
    svm = _run_solver(features, labels, row_weights, seed)
    signs = np.array([-1, 1]) if len(svm.classes_) == 2 else 1  # two classes share one hyperplane
    is_label = svm.classes_ != NO_LABEL
    weights[:, svm.classes_[is_label]] = (svm.coef_.T * signs)[:, is_label]
    bias[svm.classes_[is_label]] = (svm.intercept_ * signs)[is_label]
    return NgramModel(table, weights, bias)


def _run_solver(features: csr_matrix, targets: NDArray[Any], row_weights: NDArray[Any], seed: int) -> LinearSVC:
    svm = LinearSVC(dual=True, tol=LINEAR.svm_tolerance, max_iter=LINEAR.svm_max_iterations, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # about many labels for few rows, and about convergence
        return svm.fit(features, targets, row_weights)


def _iter_label_subsets(
    features: csr_matrix, labels: IntArray, rng: np.random.Generator
) -> Iterator[tuple[int, IntArray]]:
    """Yield each label with its rows, the other rows nearest to its centroid, and a random sample of the rest.

    Distant rows are not support vectors, so omitting them makes the solver's cost linear in the number of labels.
    """
    by_column, distinct_labels = features.tocsc(), np.unique(labels[labels != NO_LABEL]).tolist()
    with track_task("Fitting labels", len(distinct_labels)) as advance:
        for label in distinct_labels:
            positives, negatives = (labels == label).nonzero()[0], (labels != label).nonzero()[0]
            centroid = np.asarray(features[positives].sum(0)).ravel()
            columns = centroid.nonzero()[0]
            columns = columns[np.argsort(-centroid[columns])[: LINEAR.centroid_columns]]
            similarities = (by_column[:, columns] @ centroid[columns])[negatives]
            count = min(max(LINEAR.negative_rows, len(positives)), len(negatives))
            nearest = negatives[np.argpartition(-similarities, count - 1)[:count]]
            yield label, np.unique(np.concatenate([positives, nearest, rng.choice(negatives, count)]))
            advance(1)
