"""Route short utterances with a knowledge base that changes daily."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kbgate.errors import KbgateError
    from kbgate.highlighting import highlight
    from kbgate.kb.facts import Fact
    from kbgate.kb.store import KnowledgeBase
    from kbgate.linking.linker import Linker
    from kbgate.linking.mentions import Mention
    from kbgate.live import Live
    from kbgate.model.classifier import Classifier
    from kbgate.model.results import Entity, EntityCandidate, ParsedPrediction, Prediction
    from kbgate.model.type_features import TypeVectorizer
    from kbgate.training.settings import JointSettings, Settings

__all__ = [
    "Classifier",
    "Entity",
    "EntityCandidate",
    "Fact",
    "JointSettings",
    "KbgateError",
    "KnowledgeBase",
    "Linker",
    "Live",
    "Mention",
    "ParsedPrediction",
    "Prediction",
    "Settings",
    "TypeVectorizer",
    "highlight",
]

# Each name is imported on first use, to keep CLI startup fast.
_MODULE_BY_NAME = {
    "Classifier": "model.classifier",
    "Entity": "model.results",
    "EntityCandidate": "model.results",
    "Fact": "kb.facts",
    "JointSettings": "training.settings",
    "KbgateError": "errors",
    "KnowledgeBase": "kb.store",
    "Linker": "linking.linker",
    "Live": "live",
    "Mention": "linking.mentions",
    "ParsedPrediction": "model.results",
    "Prediction": "model.results",
    "Settings": "training.settings",
    "TypeVectorizer": "model.type_features",
    "highlight": "highlighting",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'kbgate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kbgate.{_MODULE_BY_NAME[name]}"), name)
