"""The corpora and the trained models that several benchmarks share."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import DATA_DIR, WORK_DIR, ResourceUsage, ensure_benchmark_kb, run_kbgate
from kbgate import Classifier, KnowledgeBase, Linker
from kbgate.evaluation.metrics import compute_metrics, predict_examples
from kbgate.files.corpus import read_corpus
from kbgate.pipelines.exporting import snapshot
from kbgate.pipelines.importing import import_names

SMP_TRAINING = [DATA_DIR / "smp2017" / "train.jsonl", DATA_DIR / "smp2017" / "dev.jsonl"]
SMP_TEST = DATA_DIR / "smp2017" / "test.jsonl"
NEW_TITLES = DATA_DIR / "new_titles" / "test"
SEEDS = (0, 1, 2)


def ensure_smp_model(preset: str, seed: int = 0) -> Path:
    """Return the path of a model trained on SMP's train and dev with data/kb, training it if it is missing."""
    if not get_smp_model_path(preset, seed).exists():
        train_smp_model(preset, seed)
    return get_smp_model_path(preset, seed)


def get_smp_model_path(preset: str, seed: int) -> Path:
    """Return the directory of the SMP model for ``preset`` and ``seed``."""
    return WORK_DIR / f"smp-{preset}-{seed}"


def train_smp_model(preset: str, seed: int) -> ResourceUsage:
    """Train the SMP model for ``preset`` and ``seed`` in a subprocess, replacing any existing one."""
    options = "--kb", ensure_benchmark_kb(), "--preset", preset, "--seed", seed
    return run_kbgate("train", *SMP_TRAINING, "-o", get_smp_model_path(preset, seed), "--overwrite", *options)


def build_new_titles_linker() -> Linker:
    """Return a linker for a copy of data/kb into which the new titles were imported."""
    return build_extended_linker("new-titles", NEW_TITLES / "additions.tsv")


def build_extended_linker(name: str, file: Path) -> Linker:
    """Return a linker for the copy ``name`` of data/kb, into which ``file`` was imported."""
    path = WORK_DIR / f"kb-{name}.sqlite"
    if not path.exists():
        snapshot(KnowledgeBase.open(ensure_benchmark_kb()), path)
    import_names(file, path, source="added 0")
    return Linker(KnowledgeBase.open(path))


def compute_accuracy(classifier: Classifier, file: Path) -> float:
    """Return the percentage of the rows in ``file`` that are classified correctly."""
    return to_percent(compute_metrics(predict_examples(classifier, read_corpus(file))).accuracy)


def to_percent(ratio: float) -> float:
    """Return ``ratio`` as a percentage with two decimals."""
    return round(100 * ratio, 2)


def format_mean_range(values: Sequence[float]) -> str:
    """Format the mean of ``values``, and their range if there are several."""
    return f"{statistics.mean(values):.2f}" + f" ({min(values):.2f}–{max(values):.2f})" * (len(values) > 1)
