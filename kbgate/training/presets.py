"""The default settings of each preset, which depend on the corpus language."""

import re
from collections.abc import Sequence
from typing import Any

from kbgate.text.language_detection import detect_dominant_script
from kbgate.training.hyperparameters import NETWORK

type SettingValues = dict[str, Any]

_LANGUAGE_SAMPLE_ROWS = 5_000
_ENGLISH_VOCABULARY_SIZE = 5_000
_MIN_ENGLISH_WORD_RATIO = 0.65

_CHINESE_BERT = "google-bert/bert-base-chinese"
_PAPER_BACKBONES = {"zh": _CHINESE_BERT, "en": "google-bert/bert-base-uncased"}
_ACCURATE_BACKBONES: dict[str, SettingValues] = {
    "zh": {"backbone": _CHINESE_BERT, "layers": 6, "backbone_learning_rate": 1.2e-4},
    "en": {"backbone": "sentence-transformers/all-mpnet-base-v2", "fine_tune": False},
    "mul": {"backbone": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "backbone_learning_rate": 1e-4},
}
# A frozen backbone encodes each text once, so it keeps all its layers.
_FROZEN_BACKBONE: SettingValues = {"fine_tune": False, "layers": None, "use_inner_layer": True}
_TEXTCNN: SettingValues = {"encoder": "textcnn", "learning_rate": 1e-3}
_FROZEN_REGULARIZATION: SettingValues = {"dropout": 0.2, "label_smoothing": 0.1}

FROZEN_MEMBER_OVERRIDES = _FROZEN_BACKBONE | _TEXTCNN | _FROZEN_REGULARIZATION | {"head_width": 0, "frozen_twin": False}
JOINT_PAPER_DEFAULTS = {"learning_rate": 0.1, "dropout": 0.5, "batch_size": 16, "epochs": 25, "patience": 4}


def detect_corpus_language(texts: Sequence[str]) -> str:
    """Return "zh" or "en" if nearly all ``texts`` are in that language, and otherwise "mul"."""
    sample = texts[:: len(texts) // _LANGUAGE_SAMPLE_ROWS + 1]
    if (script := detect_dominant_script(sample)) != "latin":
        return "zh" if script == "han" else "mul"
    import wordfreq  # slow to import

    words = re.findall(r"[^\W\d]+", " ".join(sample).lower())
    english = set(wordfreq.top_n_list("en", _ENGLISH_VOCABULARY_SIZE, "small"))
    return "en" if sum(word in english for word in words) >= _MIN_ENGLISH_WORD_RATIO * len(words) else "mul"


def get_paper_defaults(language: str, *, fine_tune: bool) -> SettingValues:
    """Return the best configuration of the knowledge-gate paper, with a BERT for ``language``."""
    backbone = _PAPER_BACKBONES.get(language, "google-bert/bert-base-multilingual-cased")
    defaults = _TEXTCNN | {"backbone": backbone, "fusion": "gtmu", "batch_size": 25, "fine_tune": fine_tune}
    return defaults if fine_tune else defaults | _FROZEN_REGULARIZATION


def get_backbone_defaults(language: str, backbone: str | None) -> SettingValues:
    """Return the ``accurate`` defaults. A depth or learning rate tuned for one backbone applies to no other."""
    tuned = _ACCURATE_BACKBONES[language]
    return {"label_smoothing": 0.05, "quantize": True} | (tuned if backbone in (None, tuned["backbone"]) else {})


def get_accurate_defaults(language: str, row_count: int, explicit: SettingValues) -> SettingValues:
    """Return the single-task ``accurate`` defaults that suit the user's ``explicit`` settings."""
    defaults = get_backbone_defaults(language, explicit.get("backbone"))
    if not (defaults | explicit).get("fine_tune", True):
        return defaults | _FROZEN_BACKBONE | {"head_width": 768, "dropout": 0.25, "batch_size": 64}
    # A small corpus benefits from all of BERT's layers. For a larger one, their cached states would exhaust memory.
    is_default_network = defaults.get("backbone") == _CHINESE_BERT and explicit.get("encoder", "mean") == "mean"
    return defaults | {"frozen_twin": is_default_network and row_count <= NETWORK.small_corpus_rows}
