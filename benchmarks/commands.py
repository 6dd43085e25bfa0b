"""The time of every command and of its Python API, at scales 1x and 10x. Prints a Markdown table.

A command is timed including start-up, and its Python API after imports. The 10x knowledge base is a tenth of
data/kb, so that it can be rebuilt for each measurement.
"""

import gzip
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import WORK_DIR, ResultStore, print_table, read_gzip_lines, run_kbgate
from benchmarks.joint import JOINT_MODEL
from benchmarks.models import ensure_smp_model
from kbgate import Classifier, Fact, JointSettings, KnowledgeBase, Linker, Settings
from kbgate.files.corpus import read_corpus, read_texts
from kbgate.pipelines import building, changes, exporting, importing
from kbgate.pipelines.annotation.job import annotate
from kbgate.pipelines.audit import audit
from kbgate.pipelines.checking import check
from kbgate.pipelines.compare import Side, compare
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.opening import open_linker
from kbgate.pipelines.train import cross_validate, train
from kbgate.pipelines.train_joint import train_joint

N_NAMES, N_ROWS, N_TEXTS = 19_000, 1_000, 10  # at scale 1x
type Job = tuple[str, tuple[object, ...], Callable[[], object]]


def write_inputs(directory: Path, scale: int) -> None:
    """Write a name list, a manifest, corpora and a grid."""
    names = gzip.decompress(harness.KB_NAMES.read_bytes()).decode().split("\n")
    (directory / "names.tsv").write_text("\n".join(names[:: len(names) // (N_NAMES * scale)]), "utf-8")
    (directory / "kb.toml").write_text('[[source]]\nname = "all"\nkind = "table"\npath = "names.tsv"\n', "utf-8")
    for language in ("zh", "en"):
        lines = read_gzip_lines(harness.DATA_DIR / "massive" / language / "train.jsonl.gz")
        rows = lines[:: len(lines) // (N_ROWS * scale)][: N_ROWS * scale]
        (directory / f"{language}.jsonl").write_text("\n".join(rows), "utf-8")
        (directory / f"{language}-tenth.jsonl").write_text("\n".join(rows[::10]), "utf-8")
    cell = '[[cell]]\nlanguage = "{0}"\ntask = "intent"\ntrain = "{0}.jsonl"\n'
    (directory / "grid.toml").write_text(cell.format("zh") + cell.format("en"), "utf-8")


def iter_kb_jobs(directory: Path, kb: Path) -> Iterator[Job]:
    """Yield the jobs that build, modify and query ``kb``, ordered so that none is a no-op."""
    names, redirects, output = directory / "names.tsv", harness.KB_REDIRECTS, kb.with_name("out")

    def open_kb() -> KnowledgeBase:
        return KnowledgeBase.open(kb)

    def build_edit(method: str, *arguments: Any) -> Callable[[], None]:
        def apply_edit() -> None:
            with changes.open_indexed_change(open_kb(), method) as change:
                getattr(change, method)(*arguments)

        return apply_edit

    yield "kb import", (names,), lambda: importing.import_names(names, kb)
    yield "kb redirect", (redirects,), lambda: importing.import_redirects(redirects, kb)
    yield "kb export", (f"{output}.csv",), lambda: exporting.export_names(open_kb(), f"{output}.csv")
    yield "kb snapshot", (output,), lambda: exporting.snapshot(open_kb(), output)
    yield "kb audit", (directory / "zh.jsonl",), lambda: audit(read_texts(directory / "zh.jsonl"), Linker(open_kb()))
    yield "kb build", (directory / "kb.toml",), lambda: building.build(directory / "kb.toml", kb)
    yield "kb refresh", (), lambda: building.refresh(kb)
    yield "kb drop-source", ("all",), build_edit("drop_source", "all")
    yield "kb add", ("雾港来信", "--type", "song"), build_edit("add", [Fact("雾港来信", "song")])
    yield "kb lookup", ("雾港来信",), lambda: open_kb().lookup("雾港来信")
    yield "kb block", ("今天",), build_edit("block", ["今天"])
    yield "kb unblock", ("今天",), build_edit("unblock", ["今天"])
    yield "kb remove", ("雾港来信",), build_edit("remove", ["雾港来信"])
    yield "kb rollback", (), build_edit("roll_back")
    yield "kb diff", (), lambda: list(open_kb().diff())
    yield "kb log", (), lambda: open_kb().log()
    yield "kb sources", (), lambda: open_kb().sources()
    yield "kb stats", (), lambda: open_kb().stats()


def iter_model_jobs(directory: Path, kb: Path, scale: int) -> Iterator[Job]:
    """Yield the jobs on corpora and models. Inference jobs use the knowledge base that the model records."""
    rows, small_corpus = directory / "zh.jsonl", directory / "zh-tenth.jsonl"
    grid, model = directory / "grid.toml", kb.with_name("model")
    texts = [example.text for example in read_corpus(rows)[: N_TEXTS * scale]]
    fast_settings, joint_settings = Settings(preset="fast"), JointSettings(preset="paper", epochs=1, lstm_width=64)
    (joint_file := kb.with_name("joint.toml")).write_text('preset = "paper"\nepochs = 1\nlstm_width = 64\n', "utf-8")

    def predict_texts(model_path: Path) -> object:
        return Classifier.load(model_path).predict_tasks(texts, language="zh")

    yield "link", (*texts, "--kb", kb), lambda: open_linker(kb).link_many(texts)
    yield "check", (rows, "--kb", kb), lambda: check(rows, kb=kb)
    arguments: tuple[object, ...] = rows, "-o", model, "--kb", kb, "--preset", "fast"
    yield "train, fast", arguments, lambda: train(rows, model, kb=kb, settings=fast_settings)
    arguments = rows, "--preset", "fast", "--folds", 2
    yield "cross-validate, fast", arguments, lambda: cross_validate(rows, folds=2, settings=fast_settings)
    arguments = grid, "-o", f"{model}2", "--settings", joint_file
    yield "train-joint, one epoch of paper", arguments, lambda: train_joint(grid, f"{model}2", settings=joint_settings)
    yield "evaluate, fast", (model, rows), lambda: evaluate(model, rows)
    yield "compare, fast", (rows, "--model", model, "--kb", kb), lambda: compare(rows, Side(model, kb))
    for name, model_path in {"fast": model, "accurate": ensure_smp_model("accurate"), "joint": JOINT_MODEL}.items():
        file, output = rows if name == "fast" else small_corpus, kb.with_name(f"{name}.jsonl")
        yield f"predict, {name}", (model_path, *texts, "--language", "zh"), partial(predict_texts, model_path)
        arguments = file, "-o", output, "--model", model_path, "--language", "zh"
        yield f"annotate, {name}", arguments, partial(annotate, file, output, model=model_path, language="zh")


def time_jobs(directory: Path, scale: int, interface: str) -> dict[str, float]:
    """Return the seconds of each job through ``interface`` ("Command" or "Python"), in a new subdirectory."""
    (directory / interface).mkdir()
    kb, seconds = directory / interface / "kb.sqlite", {}
    for name, arguments, function in (*iter_kb_jobs(directory, kb), *iter_model_jobs(directory, kb, scale)):
        start_time = time.perf_counter()
        if interface == "Python":
            function()
        else:
            run_kbgate(*name.partition(",")[0].split(), *arguments, *(("--kb", kb) * name.startswith("kb")))
        seconds[name] = round(time.perf_counter() - start_time, 3)
    shutil.rmtree(directory / interface)
    return seconds


def main() -> None:
    """Time both interfaces at both sizes."""
    logging.disable(logging.WARNING)
    import kbgate.training.adversarial  # noqa: F401  # excludes the torch import from the first call's time

    results = ResultStore("commands")
    for scale in (1, 10):
        with tempfile.TemporaryDirectory(dir=WORK_DIR) as directory:
            write_inputs(Path(directory), scale)
            for interface in ("Command", "Python"):
                results.save(f"{interface}, {scale}x", time_jobs(Path(directory), scale, interface))
    columns = sorted(results.entries, key=lambda column: (column[0], len(column)))
    rows = [[job, *(f"{results.entries[key][job]:.2f}" for key in columns)] for job in results.entries[columns[0]]]
    print_table(["Job", *columns], rows)


if __name__ == "__main__":
    main()
