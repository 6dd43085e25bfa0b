"""Prediction speed against fastText and fine-tuned BERT, including linking with data/kb. Every row is distinct."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence

from benchmarks.baselines import BertBaseline, FastTextBaseline, ensure_fine_tuned_bert
from benchmarks.harness import UNLABELED_TEXTS, ResultStore, run_kbgate, run_timed
from benchmarks.models import NEW_TITLES, SMP_TEST, ensure_smp_model, to_percent
from kbgate import Classifier
from kbgate.files.corpus import Example, read_corpus, read_texts

type Predict = Callable[[Sequence[str]], Sequence[object]]

BASELINES: dict[str, type[FastTextBaseline | BertBaseline]] = {"fastText": FastTextBaseline, "BERT": BertBaseline}
MEMORY_RUNS = {"unlabelled": ("fast", "fastText", "accurate"), "SMP test": ("accurate", "BERT")}


def compare_throughput(texts: Sequence[str], system: Predict, baseline: Predict, rounds: int) -> dict[str, float]:
    """Run both systems alternately for ``rounds`` rounds, and compare their median throughputs."""
    seconds = [[_time_call(predict, texts) for predict in (system, baseline)] for _ in range(rounds)]
    median, baseline_median = map(statistics.median, zip(*seconds, strict=True))
    rate, baseline_rate = len(texts) / median, len(texts) / baseline_median
    return {"rows per second": round(rate), "baseline": round(baseline_rate), "ratio": round(rate / baseline_rate, 2)}


def compare_latency(texts: Sequence[str], system: Predict, baseline: Predict) -> dict[str, float]:
    """Compare the median latencies of single-text calls."""
    seconds = ([_time_call(predict, [text]) for text in texts] for predict in (system, baseline))
    system_ms, baseline_ms = (1000 * statistics.median(times) for times in seconds)
    return {"ms": round(system_ms, 3), "baseline": round(baseline_ms, 3), "ratio": round(baseline_ms / system_ms, 2)}


def compute_deferred_percentage(classifier: Classifier, texts: Sequence[str]) -> float:
    """Return the percentage of ``texts`` that reach the transformer."""
    results = (classifier.predict_batch(mentions) for mentions in classifier.link_batches(texts))
    return to_percent(sum(int(batch.used_network.sum()) for tasks in results for batch in tasks.values()) / len(texts))


def _time_call(predict: Predict, texts: Sequence[str]) -> float:
    start_time = time.perf_counter()
    predict(texts)
    return time.perf_counter() - start_time


def _score_labels(labels: Sequence[str], examples: Sequence[Example]) -> float:
    return to_percent(statistics.mean(label == row.label for label, row in zip(labels, examples, strict=True)))


def read_unlabeled_texts() -> list[str]:
    """Return the distinct unlabelled texts."""
    return list(dict.fromkeys(row.text for row in read_texts(UNLABELED_TEXTS)))


def run_system(system: str, dataset: str) -> None:
    """Load ``system`` and predict ``dataset``, so that the parent process can measure the peak memory."""
    texts = [row.text for row in read_corpus(SMP_TEST)] if dataset == "SMP test" else read_unlabeled_texts()
    if system in BASELINES:
        BASELINES[system]().predict(texts)
    else:
        Classifier.load(ensure_smp_model(system), device="cpu").predict_many(texts)


def main() -> None:
    """Run every comparison."""
    results = ResultStore("prediction")
    test, titles = read_corpus(SMP_TEST), read_corpus(NEW_TITLES / "utterances.jsonl")
    test_texts, unlabeled_texts = [row.text for row in test], read_unlabeled_texts()
    # Train first, so that the measured processes do not.
    ensure_fine_tuned_bert()
    for preset in ("fast", "accurate"):
        ensure_smp_model(preset)
    # A child process inherits its parent's peak memory, so these run before this process loads a model.
    for dataset, systems in MEMORY_RUNS.items():
        for system in systems:
            usage = run_timed(sys.executable, "-m", "benchmarks.prediction", system, dataset)
            results.save(f"{system} alone, {dataset}", usage.to_json())
    for preset in ("fast", "accurate"):
        runs = [run_kbgate("predict", ensure_smp_model(preset), "我想听周杰伦的晴天") for _ in range(5)]
        results.save(f"kbgate predict, {preset}", sorted(runs, key=lambda usage: usage.seconds)[2].to_json())

    fast, fasttext = Classifier.load(ensure_smp_model("fast")), FastTextBaseline()
    results.save("fast, unlabelled", compare_throughput(unlabeled_texts, fast.predict_many, fasttext.predict, rounds=9))
    results.save("fast, one text", compare_latency(test_texts, fast.predict_many, fasttext.predict))

    accurate, bert = Classifier.load(ensure_smp_model("accurate"), device="cpu"), BertBaseline()
    for name, texts, rounds in (("SMP test", test_texts, 3), ("a twentieth of unlabelled", unlabeled_texts[::20], 1)):
        throughput = compare_throughput(texts, accurate.predict_many, bert.predict, rounds)
        throughput["reach the transformer"] = compute_deferred_percentage(accurate, texts)
        results.save(f"accurate, {name}", throughput)
    results.save("accurate, one text", compare_latency(test_texts, accurate.predict_many, bert.predict))
    for name, baseline in (("fastText", fasttext), ("fine-tuned BERT", bert)):
        scores = (_score_labels(baseline.predict([row.text for row in rows]), rows) for rows in (test, titles))
        results.save(f"accuracy of {name}", dict(zip(("test", "new titles"), scores, strict=True)))


if __name__ == "__main__":
    if sys.argv[1:]:
        run_system(*sys.argv[1:])
    else:
        main()
