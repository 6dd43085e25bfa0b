"""Misroutes that a KB can cause, for a 10-shot and the full SMP model. Every case is generated from --seed."""

import argparse
import json
import random
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks import models
from benchmarks import robustness_cases as cases
from benchmarks.harness import DATA_DIR, WORK_DIR, ResultStore, ensure_benchmark_kb
from benchmarks.models import NEW_TITLES, SMP_TEST, SMP_TRAINING, to_percent
from kbgate import Classifier, Fact, Settings
from kbgate.files.corpus import Example, read_corpus
from kbgate.pipelines.importing import import_names, import_redirects
from kbgate.pipelines.train import train

SHOT_COUNT = 10
CASE_COUNT = 200  # of each kind
GROWTH_FACTORS = 10, 100
DEMO = Path(str(resources.files("kbgate.demo_data")))


def measure_model(classifier: Classifier, seed: int) -> dict[str, Any]:
    """Return the percentages of each case for an SMP model with data/kb."""
    rng, test, titles = random.Random(seed), read_corpus(SMP_TEST), cases.read_titles("test")
    title_requests = read_corpus(NEW_TITLES / "utterances.jsonl")
    mistyped_requests, mistyped_titles = cases.generate_mistyped_titles(titles, rng)
    extra_types = cases.generate_extra_types(titles, rng)
    messages = _label_texts(cases.generate_long_messages(test, CASE_COUNT, rng), cases.CHAT_LABEL)
    results = {
        "test accuracy": _compute_accuracy(classifier, test),
        "long chat messages, confident misroutes": _compute_misroute_rate(classifier, messages),
        "new titles, accuracy": _compute_accuracy(_add_names(classifier, titles), title_requests),
        "titles with an extra type, accuracy": _compute_accuracy(
            _add_names(classifier, titles + extra_types), title_requests
        ),
        "titles with only a wrong type, confident misroutes": _compute_misroute_rate(
            _add_names(classifier, mistyped_titles), mistyped_requests
        ),
    }
    with_songs = classifier.with_linker(
        models.build_extended_linker("with-songs", DATA_DIR / "songs" / "catalogue.csv.gz")
    )
    for kind, texts in cases.generate_singer_requests(CASE_COUNT, rng).items():
        accuracy = _compute_accuracy(with_songs, _label_texts(texts, "music"))
        results[f"singer and song {kind}, misroutes"] = round(100 - accuracy, 2)
    for kind, texts in cases.generate_noise(CASE_COUNT, rng).items():
        misroute_rate = _compute_misroute_rate(classifier, _label_texts(texts, cases.CHAT_LABEL))
        results[f"noise ({kind}), abstentions or chat"] = round(100 - misroute_rate, 2)
    return results | _measure_request_titles(classifier, test) | _measure_growth(classifier, test, None, rng)


def measure_small_kb(settings: Settings, seed: int) -> dict[str, Any]:
    """Train on 10 demo rows a label with the demo KB, and score the other rows as real song titles are added."""
    rng, kb, examples = random.Random(seed), WORK_DIR / "kb-demo.sqlite", read_corpus(DEMO / "utterances.tsv")
    if not kb.exists():
        import_redirects(DEMO / "redirects.tsv", kb)
        import_names(DEMO / "names.tsv", kb)
    rows = cases.sample_few_shot(examples, SHOT_COUNT, rng)
    classifier, others = _train_classifier(rows, kb, settings), [row for row in examples if row not in rows]
    name_count = len((DEMO / "names.tsv").read_text("utf-8").splitlines()) - 1
    return {"accuracy": _compute_accuracy(classifier, others)} | _measure_growth(classifier, others, name_count, rng)


def _measure_growth(
    classifier: Classifier, examples: Sequence[Example], name_count: int | None, rng: random.Random
) -> dict[str, float]:
    """Add real song titles: ``GROWTH_FACTORS`` times the KB's ``name_count``, if given, and then all of them."""
    songs = cases.read_song_names()
    counts = {f"{factor}x": factor * name_count for factor in GROWTH_FACTORS if name_count} | {"all": len(songs)}
    return {
        f"accuracy after adding songs ({name})": _compute_accuracy(
            _add_names(classifier, (Fact(song, "song") for song in rng.sample(songs, count))), examples
        )
        for name, count in counts.items()
    }


def _measure_request_titles(classifier: Classifier, examples: Sequence[Example]) -> dict[str, Any]:
    """Add the short requests of ``examples`` as songs, and list those that become confidently wrong."""
    requests = cases.select_short_requests(examples)
    texts = [row.text for row in requests]
    updated = _add_names(classifier, (Fact(text, "song") for text in texts))
    triples = zip(requests, classifier.predict_many(texts), updated.predict_many(texts), strict=True)
    misrouted = [row for row, old, new in triples if old.label == row.label != new.label and not new.abstain]
    rows = map(json.loads, SMP_TEST.read_text("utf-8").splitlines())
    untitled = {row["text"] for row in rows if row["label"] == cases.CHAT_LABEL or row.get("gold_spans") == []}
    return {
        "requests added as songs": len(requests),
        "of those, confident misroutes": len(misrouted),
        "of those, chat or without a slot": sum(row.text in untitled for row in misrouted),
    }


def _train_classifier(rows: Sequence[Example], kb: Path, settings: Settings) -> Classifier:
    pairs = [(row.text, row.label) for row in rows]
    return Classifier.load(train(pairs, WORK_DIR / "few-shot", kb=kb, settings=settings, overwrite=True).model)


def _add_names(classifier: Classifier, facts: Iterable[Fact]) -> Classifier:
    return classifier.with_linker(classifier.linker.with_names(facts))


def _label_texts(texts: Iterable[str], label: str) -> list[Example]:
    return [Example(text, label) for text in texts]


def _compute_accuracy(classifier: Classifier, examples: Sequence[Example]) -> float:
    pairs = zip(examples, classifier.predict_many([row.text for row in examples]), strict=True)
    return to_percent(mean(prediction.label == row.label for row, prediction in pairs))


def _compute_misroute_rate(classifier: Classifier, examples: Sequence[Example]) -> float:
    pairs = zip(examples, classifier.predict_many([row.text for row in examples]), strict=True)
    return to_percent(mean(prediction.label != row.label and not prediction.abstain for row, prediction in pairs))


def run_benchmark(preset: Any, seed: int) -> None:
    """Measure each model whose results for ``preset`` and ``seed`` are missing."""
    settings, results = Settings(preset=preset, seed=seed), ResultStore(f"robustness_{preset}")
    rows = cases.sample_few_shot(read_corpus(SMP_TRAINING), SHOT_COUNT, random.Random(seed))
    runs = {
        "SMP": lambda: measure_model(Classifier.load(models.ensure_smp_model(preset, seed)), seed),
        "SMP 10-shot": lambda: measure_model(_train_classifier(rows, ensure_benchmark_kb(), settings), seed),
        "demo 10-shot": lambda: measure_small_kb(settings, seed),
    }
    for name, run in runs.items():
        if (key := f"{name}, seed {seed}") not in results.entries:
            results.save(key, run())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", choices=("accurate", "fast", "paper"), default="accurate")
    parser.add_argument("--seed", type=int, default=0)
    run_benchmark(**vars(parser.parse_args()))
