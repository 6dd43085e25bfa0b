"""A scikit-learn estimator."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.row_batch import normalize_category
from kbgate.linking.batching import batch_texts
from kbgate.model.classifier import Classifier
from kbgate.pipelines.train import train
from kbgate.training.settings import Settings

_MODEL_DIRECTORY = "model"


class KbgateClassifier(ClassifierMixin, BaseEstimator):
    """Classifies texts with the knowledge base at ``kb``. ``settings`` holds other fields of ``Settings``.

    ``fit`` sets ``classes_`` and ``classifier_``. A pickle holds the model and the path of the KB, not its names.
    """

    def __init__(
        self,
        kb: PathLike | None = None,
        *,
        preset: str = "accurate",
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.kb = kb
        self.preset = preset
        self.seed = seed
        self.settings = settings

    def fit(self, X: Iterable[str], y: ArrayLike) -> Self:  # noqa: N803
        """Train on the texts ``X`` and the labels ``y``, which are strings or integers."""
        settings = Settings().with_overrides(**{"preset": self.preset, "seed": self.seed, **(self.settings or {})})
        if settings.out_of_scope:
            raise KbgateError("KbgateClassifier predicts every label of y, so it cannot use out_of_scope. Remove it.")
        texts, targets = [text for batch in batch_texts(X) for text in batch], column_or_1d(y, warn=True)
        check_consistent_length(texts, targets)
        check_classification_targets(targets)
        classes, class_indices = np.unique(targets, return_inverse=True)
        # The model learns from the labels' names, so they are not replaced by indices.
        labels = [normalize_category(str(value)) for value in classes]
        with TemporaryDirectory() as directory:
            rows = [(text, labels[index]) for text, index in zip(texts, class_indices, strict=True)]
            path = train(rows, Path(directory, _MODEL_DIRECTORY), kb=self.kb, settings=settings).model
            files = {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}
            classifier = Classifier.load(path, device=settings.device)
        if sorted(labels) != sorted(model_labels := classifier.get_labels()):
            raise KbgateError("Each label of y needs a text that is not blank, and must differ by more than spaces.")
        self.classes_, self.classifier_, self._model_files = classes, classifier, files
        self._columns = [model_labels.index(label) for label in labels]
        return self

    def predict_proba(self, X: Iterable[str]) -> NDArray[np.float64]:  # noqa: N803
        """Return ``[text, class]`` probabilities in the order of ``classes_``, with the KB's latest version."""
        check_is_fitted(self)
        self.classifier_ = self.classifier_.refreshed()
        probabilities = self.classifier_.predict_proba(X)[:, self._columns].astype(np.float64)
        return probabilities / probabilities.sum(1, keepdims=True)  # scikit-learn's metrics check this in float64

    def predict(self, X: Iterable[str]) -> NDArray[Any]:  # noqa: N803
        """Return the most probable class of each text, even where the model would abstain."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "classifier_"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model_files" in state:
            with TemporaryDirectory() as directory:
                for name, contents in self._model_files.items():
                    (file := Path(directory, _MODEL_DIRECTORY, name)).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(contents)
                device = (self.settings or {}).get("device")
                self.classifier_ = Classifier.load(Path(directory, _MODEL_DIRECTORY), device=device)
