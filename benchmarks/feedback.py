"""From logs to a better model: selected rows against random ones, suggested names, label errors, and their scale."""

import argparse
import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.entities import SONGS, read_json_lines
from benchmarks.harness import (
    DATA_DIR,
    ROOT,
    UNLABELED_TEXTS,
    WORK_DIR,
    ResultStore,
    ensure_benchmark_kb,
    read_gzip_lines,
)
from benchmarks.models import SEEDS, compute_accuracy
from kbgate import Classifier, Settings
from kbgate.files.corpus import Example, read_corpus
from kbgate.files.writers import write_table
from kbgate.pipelines.checking import check
from kbgate.pipelines.feedback.selection import select_rows
from kbgate.pipelines.feedback.suggestions import suggest_names
from kbgate.pipelines.importing import import_names
from kbgate.pipelines.opening import open_linker
from kbgate.pipelines.train import train
from kbgate.text.aliases import derive_aliases
from kbgate.text.normalization import normalize_names
from kbgate.training.trainer import fit_model

SMP_TRAIN, SMP_DEV = (DATA_DIR / "smp2017" / f"{split}.jsonl" for split in ("train", "dev"))
SEED_ROWS_PER_LABEL, SELECTED_ROWS, RANDOM_ROWS = 10, 200, 400
REMOVED_SONGS, REQUESTS_PER_SONG, TOP_SUGGESTIONS = 200, 3, 300
FLIPPED_LABELS = 60
SONGS_DIR = WORK_DIR / "feedback-songs"

type Scores = dict[str, Any]


def measure_selection(arguments: argparse.Namespace) -> Scores:
    """Compare the accuracy on SMP's dev after adding selected or random rows to 10 rows a label."""
    runs = [_run_selection(arguments, seed) for seed in SEEDS]
    return {name: [run[name] for run in runs] for name in runs[0]} | {
        f"mean: {name}": round(mean(run[name] for run in runs), 2) for name in runs[0]
    }


def _run_selection(arguments: argparse.Namespace, seed: int) -> dict[str, float]:
    linker, examples = open_linker(None if arguments.no_kb else ensure_benchmark_kb()), read_corpus(SMP_TRAIN)
    labeled, log, counts = [], [], Counter[str | None]()
    for index in np.random.default_rng(seed).permutation(len(examples)):
        counts[label := examples[index].label] += 1
        (labeled if counts[label] <= SEED_ROWS_PER_LABEL else log).append(examples[index])

    def fit_classifier(added: Sequence[Example]) -> Classifier:
        settings = Settings(preset=arguments.preset, seed=seed)
        return Classifier(fit_model([*labeled, *added], [], linker, settings).model, linker)

    initial = fit_classifier([])
    selected = select_rows({"text": [example.text for example in log]}, initial, SELECTED_ROWS).rows
    classifiers = {
        "initial": initial,
        f"{SELECTED_ROWS} selected": fit_classifier([log[row.line - 1] for row in selected]),
        f"{RANDOM_ROWS} random": fit_classifier(log[:RANDOM_ROWS]),
    }
    return {name: compute_accuracy(classifier, SMP_DEV) for name, classifier in classifiers.items()}


def measure_suggestions(arguments: argparse.Namespace) -> Scores:
    """Remove songs from the catalogue, and count those among the top suggestions, with and without span labels."""
    titles = prepare_songs()
    keys, scores = set(normalize_names(titles)), {}
    for name in ("spans", "labels"):
        report = suggest_names(SONGS_DIR / "log.txt", ensure_songs_model(name, arguments.preset), TOP_SUGGESTIONS)
        names, aliases = (
            keys.intersection(normalize_names([getattr(item, field) or "" for item in report.suggestions]))
            for field in ("name", "alias")
        )
        scores[f"{name}: percent as new names"] = 100 * len(names) / len(keys)
        scores[f"{name}: percent as aliases"] = 100 * len(aliases) / len(keys)
    return scores | {"log rows": report.row_count}


def prepare_songs() -> list[str]:
    """Write the reduced KB and the log, and return the removed titles, which are drawn from all song records.

    The log has CAIS's dev sentences, data/songs' requests, and three of those sentences for each removed title.
    """
    random = np.random.default_rng(0)
    header, *records = csv.reader(read_gzip_lines(SONGS / "catalogue.csv.gz"))
    spoken_titles = [(*derive_aliases(name), name)[0] for _, name, *_ in records]  # without a bracketed suffix
    keys, is_song = normalize_names(spoken_titles), [record[2] == "song" for record in records]
    title_by_key = {key: title for key, title, keep in zip(keys, spoken_titles, is_song, strict=True) if keep}
    removed = random.choice(sorted(key for key in title_by_key if len(key) > 1), REMOVED_SONGS, replace=False).tolist()
    sentences = read_corpus(DATA_DIR / "cais" / "dev.jsonl")
    templates = [
        (row.text[: row.entities[0].start], row.text[row.entities[0].end :])
        for row in sentences
        if row.entities and [span.slot for span in row.entities] == ["song_name"]
    ]
    log = [row.text for row in sentences] + [row["text"] for row in read_json_lines(SONGS / "dev.jsonl")]
    for key in removed:
        log += [title_by_key[key].join(templates[index]) for index in random.choice(len(templates), REQUESTS_PER_SONG)]
    SONGS_DIR.mkdir(parents=True, exist_ok=True)
    (SONGS_DIR / "log.txt").write_text("\n".join(random.permutation(log)), "utf-8")
    if not (SONGS_DIR / "kb.sqlite").exists():
        kept = (row for row, key in zip(records, keys, strict=True) if row[2] != "song" or key not in removed)
        write_table(SONGS_DIR / "catalogue.csv", header, kept)
        import_names(SONGS_DIR / "catalogue.csv", SONGS_DIR / "kb.sqlite")
    return [title_by_key[key] for key in removed]


def ensure_songs_model(name: str, preset: str) -> str:
    """Return a model of CAIS's train and the reduced KB. ``name`` is "spans", or "labels" to ignore the spans."""
    if not (path := SONGS_DIR / f"{name}-{preset}").exists():
        rows = read_corpus(DATA_DIR / "cais" / "train.jsonl")
        rows = rows if name == "spans" else [replace(row, entities=None) for row in rows]
        train(rows, path, kb=SONGS_DIR / "kb.sqlite", settings=Settings(preset=preset))
    return str(path)


def measure_label_errors(arguments: argparse.Namespace) -> Scores:
    """Flip labels of SMP's train at random, and count the findings and the flipped rows among them."""
    scores = {}
    for seed in SEEDS:
        random, examples = np.random.default_rng(seed), read_corpus(SMP_TRAIN)
        labels, flipped_lines = {str(example.label) for example in examples}, set()
        for index in random.choice(len(examples), FLIPPED_LABELS, replace=False):
            label = str(random.choice(sorted(labels - {examples[index].label})))
            examples[index] = replace(examples[index], label=label)
            flipped_lines.add(examples[index].line)
        report = check(examples, label_errors=True)
        lines = [finding.line for finding in report.findings if finding.kind == "label-error"]
        scores[f"seed {seed}"] = {"findings": len(lines), "flipped": len(flipped_lines.intersection(lines))}
    return scores


def measure_scale(arguments: argparse.Namespace) -> Scores:
    """Run each command at its full size and at a tenth. A row is a real text with a number, so none repeats."""
    prepare_songs()
    texts, labeled, scores = read_gzip_lines(UNLABELED_TEXTS), read_corpus(SMP_TRAIN), {}
    directory = WORK_DIR / "feedback-scale"
    directory.mkdir(exist_ok=True)
    log, corpus, model = directory / "log.txt", directory / "train.jsonl", ensure_songs_model("spans", arguments.preset)
    for row_count in (arguments.log_rows // 10, arguments.log_rows):
        with log.open("w", encoding="utf-8") as stream:
            stream.writelines(f"{texts[row % len(texts)]}{row // len(texts)}\n" for row in range(row_count))
        rows = (divmod(row, len(labeled)) for row in range(row_count // 10))
        write_table(corpus, ("text", "label"), ((f"{labeled[i].text}{n}", labeled[i].label) for n, i in rows))
        log_arguments = log, "--format", "lines", "--model", model
        scores[f"select, {row_count:,}"] = _measure_command("select", *log_arguments)
        scores[f"kb suggest, {row_count:,}"] = _measure_command("kb", "suggest", *log_arguments)
        scores[f"check --label-errors, {row_count // 10:,}"] = _measure_command("check", corpus, "--label-errors")
    shutil.rmtree(directory)
    return scores


def _measure_command(*arguments: object) -> Scores:
    """Measure a command from a small launcher, since a child process inherits its parent's peak memory."""
    script = "import json, sys; from benchmarks import harness; "
    script += "print(json.dumps(harness.run_kbgate(*sys.argv[1:]).to_json()))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], cwd=ROOT))


PARTS: dict[str, Callable[[argparse.Namespace], Scores]] = {
    "selection": measure_selection,
    "suggestions": measure_suggestions,
    "label_errors": measure_label_errors,
    "scale": measure_scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="Default: all.")
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--no-kb", action="store_true", help="Run the selection with a text-only model.")
    parser.add_argument("--log-rows", type=int, default=1_000_000, help="The size of the larger log.")
    arguments = parser.parse_args()
    WORK_DIR.mkdir(exist_ok=True)
    results = ResultStore(f"feedback_{arguments.preset}{'_no_kb' * arguments.no_kb}")
    for part in arguments.parts or PARTS:
        results.save(part, PARTS[part](arguments))


if __name__ == "__main__":
    main()
