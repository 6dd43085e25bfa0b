"""Tables 2 to 5 of the knowledge-gate paper, on SMP 2017. Runs are resumable."""

import csv
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.harness import KB_REDIRECTS, WORK_DIR, ResultStore, ensure_benchmark_kb, print_table
from benchmarks.models import NEW_TITLES, SEEDS, SMP_TEST, SMP_TRAINING, compute_accuracy, format_mean_range
from kbgate import Classifier, KnowledgeBase, Linker, Settings
from kbgate.files.corpus import read_corpus
from kbgate.pipelines.exporting import snapshot
from kbgate.pipelines.importing import import_redirects
from kbgate.training.trainer import fit_model

# The paper's complement KB contains poetry, lottery, weather and music. The other types substitute for CN-Probase.
COMPLEMENT_DOMAINS = {"poetry", "lottery", "weather", "music"}
ENCODERS = ("textcnn", "bilstm", "birnn-attention", "han", "multihead", "transformer", "cls")


class Experiments:
    """Trains each combination of settings once per seed, unless its result is stored."""

    def __init__(self) -> None:
        self.results = ResultStore("paper_tables")
        self.backbone_cache: dict[Any, Any] = {}

    def format_accuracy(self, encoder: Any = "textcnn", fusion: Any = "gtmu", depth: int = 3, kb: str = "full") -> str:
        """Return the test accuracy as a mean and a range."""
        return format_mean_range([run["test"] for run in self.get_runs(encoder, fusion, depth, kb)])

    def get_runs(self, encoder: Any, fusion: Any, depth: int = 3, kb: str = "full") -> list[dict[str, float]]:
        """Return the accuracies for each seed, training the models whose results are missing."""
        seeds = SEEDS[:1] if encoder == "cls" else SEEDS
        keys = {seed: f"{encoder} {fusion} depth={depth} kb={kb} seed={seed}" for seed in seeds}
        for seed, key in keys.items():
            if key not in self.results.entries:
                settings = Settings(preset="paper", encoder=encoder, fusion=fusion, gate_depth=depth, seed=seed)
                self.results.save(key, self._train_and_evaluate(settings, kb))
        return [self.results.entries[key] for key in keys.values()]

    def _train_and_evaluate(self, settings: Settings, kb: str) -> dict[str, float]:
        model = fit_model(read_corpus(SMP_TRAINING), [], _get_linker(kb), settings, self.backbone_cache).model
        accuracies = {"test": compute_accuracy(Classifier(model, _get_linker(kb)), SMP_TEST)}
        if (settings.encoder, settings.gate_depth, kb) == ("textcnn", 3, "full"):
            for name, linker in (("before", _get_linker(kb)), ("after", _get_linker("with new titles"))):
                accuracies[name] = compute_accuracy(Classifier(model, linker), NEW_TITLES / "utterances.jsonl")
        return accuracies


@cache
def _get_linker(kb: str) -> Linker:
    if kb == "with new titles":
        return models.build_new_titles_linker()
    return Linker(KnowledgeBase.open(ensure_benchmark_kb() if kb == "full" else _build_general_kb()))


def _build_general_kb() -> Path:
    path, redirects = WORK_DIR / "kb-general.sqlite", WORK_DIR / "general-redirects.tsv"
    with KB_REDIRECTS.open(encoding="utf-8") as source, redirects.open("w", encoding="utf-8") as target:
        general_rows = (row for row in csv.reader(source, "excel-tab") if row[1] not in COMPLEMENT_DOMAINS)
        csv.writer(target, "excel-tab").writerows(general_rows)
    snapshot(KnowledgeBase.open(ensure_benchmark_kb()), path, overwrite=True)
    (owner,) = KnowledgeBase.open(path).count_redirects_by_owner()
    import_redirects(redirects, path, source=owner)
    return path


def main() -> None:
    """Print the tables as Markdown, the fastest first."""
    experiments, rows = Experiments(), []
    for fusion in ("gtmu", "none", "concat", "glu", "gtu", "gtru", "gtmu-context"):
        runs = experiments.get_runs("textcnn", fusion)
        rows.append([f"`{fusion}`", *(format_mean_range([run[name] for run in runs]) for name in runs[0])])
    print_table(["Fusion", "Test", "New titles, before", "After"], rows)
    print_table(["Gate depth", "Test"], [(depth, experiments.format_accuracy(depth=depth)) for depth in range(1, 6)])
    print_table(["KB", "Test"], [(kb, experiments.format_accuracy(kb=kb)) for kb in ("general", "full")])
    fusions = "none", "concat", "gtmu"
    rows = [[f"`{name}`", *(experiments.format_accuracy(name, fusion) for fusion in fusions)] for name in ENCODERS]
    print_table(["Encoder", *(f"`{fusion}`" for fusion in fusions)], rows)


if __name__ == "__main__":
    main()
