"""The model and the knowledge base version in use, and their live reload."""

import copy
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kbgate.errors import KbgateError
from kbgate.formatting import format_list
from kbgate.kb.facts import Fact
from kbgate.kb.records import SourceRecord
from kbgate.linking.linker import Linker
from kbgate.live import BACKOFF_FACTOR, Live, format_reload_error
from kbgate.model.classifier import Classifier
from kbgate.pipelines.opening import InferenceConfig, load_classifier
from kbgate.pipelines.serving.schemas import Name

logger = logging.getLogger(__name__)

MODEL_RETRY_SECONDS = 5.0  # an unchanged model is tried again, since its failure may be due to its knowledge base
# A linker interns each distinct group of names that a fuzzy mention matches, so traffic grows its tables indefinitely.
MAX_INTERNED_CANDIDATES = 200_000
_WARM_UP_NAMES = ("纸月亮", "paper moon")


class ServingSnapshot:
    """An immutable classifier with the sources of its knowledge base version. It is warmed up for ``config``."""

    def __init__(self, classifier: Classifier, config: InferenceConfig) -> None:
        self.classifier, self._config = classifier, config
        self.version = classifier.linker.version
        self.sources: list[SourceRecord] = []
        self.domain_error: str | None = None  # set if the model can use nothing in the knowledge base
        model, linker = classifier.model, classifier.linker
        if kb := linker.kb:
            with kb.at(self.version).open_view() as view:
                self.sources, raw_types = view.get_sources(), view.get_type_counts()
            if model.domains and not linker.providers and not any(map(self._is_usable, raw_types)):
                self.domain_error = (
                    f"{kb.path} has no name in any domain that the model knows ({format_list(model.domains)}). "
                    "Restore its redirects, or retrain the model with it."
                )
        self._warm_up()

    def refreshed(self) -> ServingSnapshot:
        """Return a snapshot of the latest version of the knowledge base, or ``self`` if that is unchanged."""
        if (classifier := self.classifier.refreshed()) is self.classifier:
            return self
        snapshot = self.create_successor(classifier)
        logger.info("Now serving version %d of the knowledge base.", snapshot.version)
        return snapshot

    def limit_interned_candidates(self) -> ServingSnapshot:
        """Return ``self``, or past ``MAX_INTERNED_CANDIDATES``, a copy whose linker has empty tables."""
        if (linker := self.classifier.linker).candidate_count <= MAX_INTERNED_CANDIDATES:
            return self
        snapshot = copy.copy(self)
        snapshot.classifier = self.classifier.with_linker(linker.with_names(()))
        return snapshot

    def create_successor(self, classifier: Classifier) -> ServingSnapshot:
        """Return a snapshot of ``classifier``, unless it would lose all the knowledge that this one has."""
        snapshot = ServingSnapshot(classifier, self._config)
        if snapshot.domain_error and not self.domain_error:
            raise KbgateError(snapshot.domain_error)
        return snapshot

    def apply_names(self, names: Sequence[Name], *, link_only: bool) -> tuple[Classifier, list[str]]:
        """Return a classifier that also links ``names``, and the ignored types, which map to no usable domain."""
        if not names:
            return self.classifier, []
        ignored = {raw_type for raw_type in {name.type for name in names} if not self._is_usable(raw_type, link_only)}
        facts = [name.to_fact() for name in names if name.type not in ignored]
        return self.classifier.with_linker(self.classifier.linker.with_names(facts)), sorted(ignored)

    def _is_usable(self, raw_type: str, link_only: bool = False) -> bool:
        domains, model = set(self.classifier.linker.redirects.get_domains(raw_type.strip())), self.classifier.model
        return bool(domains if link_only or not model.knowledge else domains.intersection(model.domains))

    def _warm_up(self) -> None:
        """Load what the first request would, and validate the default language and task against the model."""
        classifier, task = self.classifier, self._config.task
        for name in _WARM_UP_NAMES:
            classifier.linker.with_names([Fact(name, "name")])
        if classifier.model.uses_fuzzy or any(item.slots for item in classifier.model.tasks.values()):
            classifier.linker.find_near_keys(_WARM_UP_NAMES, None)  # loads or compiles the fuzzy index
        classifier.infer_language_ids([], self._config.language)
        for language_id in range(len(classifier.model.languages)):
            language_ids = np.full(len(_WARM_UP_NAMES), language_id)
            if classifier.linker.providers:  # these texts must not be sent to a mention provider
                classifier.predict_batch(Linker(None).link_batch(_WARM_UP_NAMES), language=language_ids, task=task)
            else:
                classifier.parse_batch(_WARM_UP_NAMES, language=language_ids, task=task)


class LiveSnapshot(Live[ServingSnapshot]):
    """Follows the knowledge base and, if ``model`` is a path, the model. Either can fail while the other reloads."""

    def __init__(self, model: Classifier | Path, config: InferenceConfig) -> None:
        self.model_path = model.absolute() if isinstance(model, Path) else None
        self.model_error: str | None = None
        self.on_reload: Callable[[], None] = lambda: None
        self._config = config
        self._retry_time = float("inf")
        self._signature = self.model_path and _read_signature(self.model_path)
        super().__init__(ServingSnapshot(load_classifier(model, config) if isinstance(model, Path) else model, config))

    @property
    def kb_error(self) -> str | None:
        """Why the knowledge base at the watched path is unusable, or None."""
        return self.error or self.current.domain_error

    def request_reload(self) -> None:
        """Make the polling thread load the model and its knowledge base now, even if no file seems to have changed."""
        self._retry_time = 0
        self.wake_poller()

    def reload(self) -> bool:
        """Reload the model and the knowledge base. Return True if ``current`` changed."""
        previous = self.current
        if self.model_path:
            self._reload_model(self.model_path)
        super().reload()
        self.current = self.current.limit_interned_candidates()
        self.on_reload()
        return self.current is not previous

    def _reload_model(self, path: Path) -> None:
        if (signature := _read_signature(path)) == self._signature and time.monotonic() < self._retry_time:
            return
        self._retry_time, start_time = float("inf"), time.thread_time()
        snapshot, message = self.current, None
        try:
            snapshot = snapshot.create_successor(load_classifier(path, self._config))
        except Exception as error:  # the model in memory remains usable after any error in the files
            message = format_reload_error(error)
        if _read_signature(path) != signature:
            self._signature = None  # the files may be from two models, so the next poll loads them again
            return
        self.current, self._signature = snapshot, signature
        if message is None:
            logger.info("Now serving the model %s.", snapshot.classifier.id)
        else:
            delay = max(MODEL_RETRY_SECONDS, BACKOFF_FACTOR * (time.thread_time() - start_time))
            self._retry_time = time.monotonic() + delay
            if message != self.model_error:
                logger.warning("The model cannot be loaded, so the previous one remains in use: %s", message)
        self.model_error = message


def _read_signature(directory: Path) -> list[tuple[object, ...]]:
    """Return a value that changes when a file in ``directory`` is written or replaced, or a symlink is retargeted."""
    try:
        with os.scandir(directory) as entries:
            statuses = sorted((entry.name, entry.stat()) for entry in entries if not entry.name.startswith("."))
    except OSError:
        return []
    return [(name, item.st_ino, item.st_size, item.st_mtime_ns, item.st_ctime_ns) for name, item in statuses]
