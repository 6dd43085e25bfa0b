"""The joint model on data/joint: the default preset, and Table 3 of Masumura et al. Runs are resumable."""

import statistics
import sys
from collections.abc import Callable
from itertools import groupby
from typing import Any

from benchmarks.harness import DATA_DIR, WORK_DIR, ResultStore, print_table, run_kbgate
from benchmarks.models import SEEDS, format_mean_range, to_percent
from kbgate import Classifier, JointSettings, Linker
from kbgate.evaluation.metrics import compute_metrics, predict_examples
from kbgate.files.columns import TableOptions
from kbgate.files.joint_corpus import Cell, read_grid
from kbgate.training.trainer import Trainer

GRID = DATA_DIR / "joint"
JOINT_MODEL = WORK_DIR / "joint-default"
LSTM_WIDTH = 64  # the paper's 400 would take hours on two cores

# Each row of Table 3: the key that groups cells into models, and the adversarial weights that are set to 0.
TABLE_3: dict[int, tuple[Callable[[Cell], str], tuple[str, ...]]] = {
    1: (str, ("alpha", "beta")),
    2: (lambda cell: cell.language, ("alpha", "beta")),
    3: (lambda cell: cell.language, ("beta",)),
    4: (lambda cell: cell.task, ("alpha", "beta")),
    5: (lambda cell: cell.task, ("alpha",)),
    6: (lambda cell: "", ("alpha", "beta")),
    7: (lambda cell: "", ("beta",)),
    8: (lambda cell: "", ("alpha",)),
    9: (lambda cell: "", ()),
}


def evaluate_cells(classifier: Classifier, cells: list[Cell]) -> dict[str, float]:
    """Return the test accuracy of each of ``cells``."""
    predictions = {
        str(cell): predict_examples(classifier, cell.test, language=cell.language, task=cell.task) for cell in cells
    }
    return {name: to_percent(compute_metrics(rows).accuracy) for name, rows in predictions.items()}


def run_default_preset(cells: list[Cell], results: ResultStore) -> None:
    """Train the default preset through the CLI, with and without the adversarial losses."""
    for name, directory, options in (
        ("default", JOINT_MODEL, ()),
        ("adversaries off", WORK_DIR / "joint-off", ("--alpha", 0, "--beta", 0)),
    ):
        if name not in results.entries:
            usage = run_kbgate("train-joint", GRID, "-o", directory, "--overwrite", *options)
            accuracies = evaluate_cells(Classifier.load(directory), cells)
            results.save(name, accuracies | {"mean": round(statistics.mean(accuracies.values()), 2)} | usage.to_json())


def run_table_3(cells: list[Cell], results: ResultStore) -> None:
    """Train the paper's network on each row's subsets of the cells, and print the table."""
    table = []
    for row, (group_key, zero_weights) in TABLE_3.items():
        runs = []
        for seed in SEEDS if row in (1, 6, 9) else SEEDS[:1]:
            if (key := f"row {row} seed {seed}") not in results.entries:
                weights: dict[str, Any] = dict.fromkeys(zero_weights, 0)
                settings = JointSettings(preset="paper", lstm_width=LSTM_WIDTH, seed=seed, **weights)
                accuracies: dict[str, float] = {}
                for _, members in groupby(sorted(cells, key=group_key), group_key):
                    model = Trainer(group := list(members), Linker(None), settings).fit().model
                    accuracies |= evaluate_cells(Classifier(model, Linker(None)), group)
                results.save(key, accuracies)
            runs.append(results.entries[key])
        means = [f"{statistics.mean(run[str(cell)] for run in runs):.1f}" for cell in cells]
        table.append([row, *means, format_mean_range([statistics.mean(run.values()) for run in runs])])
    print_table(["Row", *cells, "Mean"], table)


if __name__ == "__main__":
    parts = {"default": run_default_preset, "table3": run_table_3}
    for part in sys.argv[1:] or parts:
        parts[part](read_grid(GRID, TableOptions()), ResultStore(f"joint_{part}"))
