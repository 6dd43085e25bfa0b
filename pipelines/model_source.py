"""A pipeline's model argument: a directory, or a classifier that is already loaded."""

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.model.classifier import Classifier
from kbgate.model.serialization import list_model_files
from kbgate.pipelines.opening import InferenceConfig, load_classifier
from kbgate.pipelines.providers import mention_providers

type ModelSource = PathLike | Classifier


def open_classifier(model: ModelSource, config: InferenceConfig) -> Classifier:
    """Load ``model``. A loaded classifier keeps its linker, unless ``config`` has a KB or a provider."""
    if not isinstance(model, Classifier):
        return load_classifier(model, config)
    if config.device is not None:
        raise KbgateError(f"device={config.device!r} cannot apply to a loaded Classifier. Pass it to Classifier.load.")
    if config.kb is None and config.cnprobase is None:
        return model
    kb = model.linker.kb if config.kb is None else KnowledgeBase.open(config.kb)
    return model.with_linker(Linker(kb, providers=mention_providers(config.cnprobase) or model.linker.providers))


def list_model_inputs(model: ModelSource, classifier: Classifier) -> list[PathLike]:
    """Return the files that ``classifier`` was opened from, which no output may replace."""
    files: list[PathLike] = [] if isinstance(model, Classifier) else [*list_model_files(model)]
    return [*files, classifier.linker.kb.path] if classifier.linker.kb else files
