"""Fits the weights in ``kbgate.model.entities_selection`` on dev splits, with fast models that saw no span label."""

from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.entities import convert_smp_spans, ensure_songs_kb
from benchmarks.harness import DATA_DIR, WORK_DIR, ensure_benchmark_kb
from benchmarks.models import to_percent
from kbgate import Classifier, Settings
from kbgate.files.corpus import Example, read_corpus
from kbgate.model.entities_selection import GATE_FEATURES, MIN_MENTION_PROBABILITY, MentionSelector, SelectionFeatures
from kbgate.pipelines.train import train

CAIS_WEIGHT = 0.2  # nearly all its rows are requests for songs
L2_PENALTY = 0.1


def extract_rows(name: str, training_file: Path, dev_file: Path, kb: Path) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the features of the mentions in ``dev_file``, whether each is a gold span, and the gold span count."""
    if not (path := WORK_DIR / f"selection-{name}").exists():
        examples = [Example(example.text, example.label) for example in read_corpus(training_file)]
        train(examples, path, kb=kb, settings=Settings(preset="fast"))
    classifier = Classifier.load(path)
    examples = [example for example in read_corpus(dev_file) if example.entities is not None]
    gold = {(row, span.start, span.end) for row, example in enumerate(examples) for span in example.entities or ()}
    batch = classifier.linker.link_batch([example.text for example in examples])
    [(task, output)] = classifier.predict_batch(batch).items()
    features, is_known = MentionSelector(classifier.model, task).extract_features(batch, output.probabilities.argmax(1))
    is_gold = np.array([span in gold for span in zip(batch.rows, batch.starts, batch.ends, strict=True)])
    return np.array(features, float).T[is_known], is_gold[is_known], len(gold)


def fit_weights(features: np.ndarray, is_gold: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    def compute_loss(weights: np.ndarray) -> float:
        margins = (features @ weights) * np.where(is_gold, 1, -1)
        return float(row_weights @ np.logaddexp(0, -margins) + L2_PENALTY * weights @ weights / 2)

    return np.asarray(minimize(compute_loss, np.zeros(features.shape[1])).x)


def main() -> None:
    smp, cais = DATA_DIR / "smp2017", (DATA_DIR / "cais" / "train.jsonl", DATA_DIR / "cais" / "dev.jsonl")
    parts = {
        "smp": extract_rows("smp", smp / "train.jsonl", convert_smp_spans(smp / "dev.jsonl"), ensure_benchmark_kb()),
        "cais": extract_rows("cais", *cais, ensure_benchmark_kb()),
        "songs": extract_rows("songs", *cais, ensure_songs_kb()),
    }
    features, is_gold = (np.concatenate([part[column] for part in parts.values()]) for column in (0, 1))  # type: ignore[misc]
    row_weights = np.concatenate(
        [np.full(len(part[1]), 1 if name == "smp" else CAIS_WEIGHT) for name, part in parts.items()]
    )
    for excluded in ((), GATE_FEATURES):
        weights = fit_weights(features * ~np.isin(SelectionFeatures._fields, excluded), is_gold, row_weights)
        print(SelectionFeatures(*weights.round(2).tolist()))
        for name, (part_features, part_is_gold, gold_count) in parts.items():
            is_kept = expit(part_features @ weights) >= MIN_MENTION_PROBABILITY
            print(f"  {name}: span F1 {to_percent(2 * (is_kept & part_is_gold).sum() / (is_kept.sum() + gold_count))}")


if __name__ == "__main__":
    main()
