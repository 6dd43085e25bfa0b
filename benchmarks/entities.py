"""Slots and catalogue IDs with default settings. Results and models are saved, so a run resumes where it stopped."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import orjson

from benchmarks import models
from benchmarks.harness import (
    DATA_DIR,
    UNLABELED_TEXTS,
    WORK_DIR,
    ResultStore,
    ensure_benchmark_kb,
    print_table,
    read_gzip_lines,
    run_kbgate,
)
from benchmarks.models import NEW_TITLES, SEEDS, SMP_TEST, SMP_TRAINING, format_mean_range, to_percent
from kbgate import Classifier
from kbgate.evaluation.entity_metrics import ParsedExample, check_ids, compute_entity_metrics
from kbgate.files.corpus import read_corpus

SONGS = DATA_DIR / "songs"
SONG_KINDS = ("unique", "suffixed", "by_singer", "most_popular", "absent", "misrecognized")
TIMING_REPEATS = 3
# The slot tagger reads neither key, so it is the default one. It only receives less accurate labels.
SMALL_INTENT_NETWORK = "layers = 1\nepochs = 1\n"

type Scores = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """The preset and the seed of the models to evaluate."""

    preset: str
    seed: int
    small_intent_network: bool = False

    def load_classifier(self, name: str, *arguments: object) -> Classifier:
        """Load the model ``name``. If it is missing, train it with the ``arguments`` of ``kbgate train``."""
        if self.small_intent_network and not name.startswith("smp"):
            (settings := WORK_DIR / "small-intent-network.toml").write_text(SMALL_INTENT_NETWORK, "utf-8")
            name, arguments = f"{name}-small", (*arguments, "--settings", settings)
        path = WORK_DIR / f"{name}-{self.preset}-{self.seed}"
        if not path.exists():
            run_kbgate("train", *arguments, "-o", path, "--preset", self.preset, "--seed", self.seed, "--overwrite")
        return Classifier.load(path)

    def load_smp_classifier(self) -> Classifier:
        """Load the SMP model that is trained with span labels."""
        return self.load_classifier("smp-slots", *map(convert_smp_spans, SMP_TRAINING), "--kb", ensure_benchmark_kb())


def read_json_lines(path: Path) -> list[Any]:
    return list(map(orjson.loads, path.read_bytes().splitlines()))


def convert_smp_spans(source: Path) -> Path:
    """Return a copy of ``source`` with ``gold_spans`` as ``entities``. A chat row has none; other rows are unknown."""
    lines = []
    for row in read_json_lines(source):
        spans = row.pop("gold_spans", [] if row["label"] == "chat" else None)
        lines.append(orjson.dumps(row if spans is None else row | {"entities": spans}))
    WORK_DIR.mkdir(exist_ok=True)
    path = WORK_DIR / f"smp-spans-{source.name}"
    path.write_bytes(b"\n".join(lines) + b"\n")
    return path


def parse_file(classifier: Classifier, file: Path) -> list[ParsedExample]:
    examples = read_corpus(file)
    return list(zip(examples, classifier.parse_many(example.text for example in examples), strict=True))


def score_slots(classifier: Classifier, file: Path) -> Scores:
    results = parse_file(classifier, file)
    metrics = compute_entity_metrics(results)
    return {
        "intent": to_percent(mean(example.label == prediction.label for example, prediction in results)),
        "slot F1": to_percent(metrics.slot_f1 or 0),
        "span F1": to_percent(metrics.span_f1 or 0),
        "frame": to_percent(metrics.frame_accuracy or 0),
    }


def evaluate_smp(run: Run) -> Scores:
    return score_slots(run.load_smp_classifier(), convert_smp_spans(SMP_TEST))


def evaluate_without_spans(run: Run) -> Scores:
    """Remove the tagger, which gives the model that training without span labels would, and saves that training."""
    classifier = run.load_smp_classifier()
    tasks = {name: replace(task, slots=None) for name, task in classifier.model.tasks.items()}
    classifier = Classifier(replace(classifier.model, tasks=tasks), classifier.linker)
    scores = score_slots(classifier, convert_smp_spans(SMP_TEST))
    return {key: scores[key] for key in ("intent", "span F1")}


def evaluate_new_titles(run: Run) -> Scores:
    """Score the intent and the title's span after the import, on clean and on misrecognized text."""
    classifier, scores = run.load_smp_classifier().with_linker(models.build_new_titles_linker()), {}
    clean, misrecognized = (read_json_lines(NEW_TITLES / f"{name}.jsonl") for name in ("utterances", "misrecognized"))
    # The files have the same rows in the same order, and a substitution keeps the offsets.
    titles = [row["gold_name"] for row in misrecognized]
    spans = [(start := row["text"].index(title), start + len(title)) for row, title in zip(clean, titles, strict=True)]
    for prefix, rows in (("", clean), ("misrecognized: ", misrecognized)):
        predictions = classifier.parse_many(row["text"] for row in rows)
        outcomes = [
            (prediction.label == row["label"], span in {(entity.start, entity.end) for entity in prediction.entities})
            for row, span, prediction in zip(rows, spans, predictions, strict=True)
        ]
        scores[f"{prefix}intent"] = to_percent(mean(has_label for has_label, _ in outcomes))
        scores[f"{prefix}intent and span"] = to_percent(mean(map(all, outcomes)))
    return scores


def evaluate_cais(run: Run) -> Scores:
    train, dev, test = (DATA_DIR / "cais" / f"{split}.jsonl" for split in ("train", "dev", "test"))
    return score_slots(run.load_classifier("cais", train, "--dev", dev, "--kb", ensure_benchmark_kb()), test)


def evaluate_massive(language: str, run: Run) -> Scores:
    train, dev, test = (DATA_DIR / "massive" / language / f"{split}.jsonl.gz" for split in ("train", "dev", "test"))
    return score_slots(run.load_classifier(f"massive-{language}", train, "--dev", dev), test)


def ensure_songs_kb() -> Path:
    if not (path := WORK_DIR / "kb-songs.sqlite").exists():
        run_kbgate("kb", "import", SONGS / "catalogue.csv.gz", "--kb", path)
    return path


def load_songs_classifier(run: Run) -> Classifier:
    return run.load_classifier("songs", DATA_DIR / "cais" / "train.jsonl", "--kb", ensure_songs_kb())


def evaluate_songs(run: Run) -> Scores:
    """Score ID accuracy by kind on the odd rows. The resolver's constants were chosen on the even rows."""
    results = parse_file(load_songs_classifier(run), SONGS / "dev.jsonl")
    kinds = [row["kind"] for row in read_json_lines(SONGS / "dev.jsonl")]
    outcomes = [(kind, bool(check_ids(*result, {"song"}))) for kind, result in zip(kinds, results, strict=True)]
    return {
        f"{prefix}{kind}": to_percent(mean(is_correct for row_kind, is_correct in rows if row_kind == kind))
        for prefix, rows in (("", outcomes[1::2]), ("tuning rows: ", outcomes[::2]))
        for kind in SONG_KINDS
    }


def measure_speed(run: Run) -> Scores:
    """Compare the rows per CPU second of ``parse_many`` and ``predict_many``. This always uses the fast preset."""
    texts, scores = read_gzip_lines(UNLABELED_TEXTS), {}
    classifiers = {
        "tagger": Run("fast", run.seed).load_smp_classifier(),
        "no spans": Classifier.load(models.ensure_smp_model("fast", run.seed)),
    }
    for name, classifier in classifiers.items():
        predict_rate, parse_rate = (
            _measure_rate(call, texts) for call in (classifier.predict_many, classifier.parse_many)
        )
        scores[f"{name}: predict_many"], scores[f"{name}: parse_many"] = round(predict_rate), round(parse_rate)
        scores[f"{name}: percent"] = to_percent(parse_rate / predict_rate)
    return scores


def _measure_rate(call: Callable[[Sequence[str]], object], texts: Sequence[str]) -> float:
    durations = []
    for _ in range(TIMING_REPEATS):
        start_time = time.process_time()
        call(texts)
        durations.append(time.process_time() - start_time)
    return len(texts) / min(durations)


PARTS: dict[str, Callable[[Run], Scores]] = {
    "smp": evaluate_smp,
    "new_titles": evaluate_new_titles,
    "no_spans": evaluate_without_spans,
    "songs": evaluate_songs,
    "cais": evaluate_cais,
    **{f"massive_{language}": partial(evaluate_massive, language) for language in ("zh", "en", "ja")},
    "speed": measure_speed,
}
MULTI_SEED_PARTS = ("smp", "new_titles", "no_spans")  # SMP is small, so its results vary with the seed
TARGETS = {
    "smp": {"slot F1": 90, "frame": 86},
    "new_titles": {"intent and span": 94},
    "no_spans": {"span F1": 62},
    "songs": dict(zip(SONG_KINDS, (98, 98, 98, 98, 95, 88), strict=True)),
    "cais": {"slot F1": 90.5},
    "massive_zh": {"slot F1": 75},
    "massive_en": {"slot F1": 80},
    "massive_ja": {"slot F1": 70},
    "speed": {"tagger: percent": 10, "no spans: percent": 10},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="Default: all.")
    parser.add_argument("--preset", default="accurate")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="The number of seeds for the SMP models.")
    parser.add_argument("--rescore", action="store_true", help="Evaluate the saved models again.")
    parser.add_argument("--small-intent-network", action="store_true", help="Train 4x as fast, except on SMP.")
    arguments = parser.parse_args()
    results = ResultStore(f"entities_{arguments.preset}" + "_small" * arguments.small_intent_network)
    parts = arguments.parts or list(PARTS)
    runs: dict[str, list[Scores]] = {part: [] for part in parts}
    for seed in range(arguments.seeds):
        for part in (part for part in parts if seed == 0 or part in MULTI_SEED_PARTS):
            if (key := f"{part}, seed {seed}") not in results.entries or arguments.rescore:
                results.save(key, PARTS[part](Run(arguments.preset, seed, arguments.small_intent_network)))
            runs[part].append(results.entries[key])
    rows = [
        (part, measure, format_mean_range([scores[measure] for scores in seeds]), TARGETS[part].get(measure, ""))
        for part, seeds in runs.items()
        for measure in seeds[0]
    ]
    print_table(("Part", "Measure", "Result", "Target"), rows)


if __name__ == "__main__":
    main()
