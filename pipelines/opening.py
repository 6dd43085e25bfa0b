"""Opening the linker or the classifier that a command's options specify."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbgate.atomic_io import PathLike
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.pipelines.providers import mention_providers

if TYPE_CHECKING:
    from kbgate.model.classifier import Classifier


@dataclass(frozen=True)
class InferenceConfig:
    """The options of every pipeline that predicts. ``language`` and ``task`` apply to joint models only."""

    kb: KnowledgeBase | PathLike | None = None
    cnprobase: str | None = None
    device: str | None = None
    language: str | None = None
    task: str | None = None
    threads: int | None = None


def open_linker(kb: KnowledgeBase | PathLike | None, cnprobase: str | None = None) -> Linker:
    """Open a linker over ``kb`` and ``cnprobase``. It finds no mentions if both are None."""
    return Linker(None if kb is None else KnowledgeBase.open(kb), providers=mention_providers(cnprobase))


def load_classifier(model: PathLike, config: InferenceConfig) -> Classifier:
    """Load the directory ``model`` with ``config.kb``, or with the KB that the model records if that is None."""
    from kbgate.model.classifier import Classifier  # imports SciPy, which linking does not need

    providers = mention_providers(config.cnprobase)
    return Classifier.load(model, kb=config.kb, providers=providers, device=config.device, threads=config.threads)
