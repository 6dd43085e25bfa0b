"""Accuracy of the default settings. Arguments select the parts: smp, fast, packs, corpora, few-shot."""

import random
import shutil
import sys
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

from benchmarks import models
from benchmarks.harness import DATA_DIR, SHARED_DIR, WORK_DIR, ResultStore, run_kbgate
from benchmarks.models import NEW_TITLES, SEEDS, SMP_TEST, SMP_TRAINING, compute_accuracy, to_percent
from benchmarks.robustness_cases import CHAT_LABEL, generate_noise
from kbgate import Classifier, Fact
from kbgate.files.corpus import read_corpus
from kbgate.pipelines.evaluate import evaluate

# The phrases are model-written.
PHRASES_TEXT = """明天天气 打电话 怎么做 帮我打开 请问一下 你好呀 我想知道 现在几点 明天早晨 今天下午 发个短信 给我讲
你会不会 我要去 到北京 去上海 的火车 的航班 怎么去 在什么地方 附近的 有没有 好看的 最近的 的新闻 的股票 用英语
翻译一下 怎么治 是多少 什么节目 哪个台 告诉我 你多大了 我爱你 再见吧 不客气 你真棒 你在哪里 吃饭了吗 陪我聊天
好不好 对不起 没关系 我饿了 睡不着 下雨吗 的电话 查一查 来一个"""
COMMON_PHRASES = PHRASES_TEXT.split()
EXPECTED_LABELS = {
    "明天天气怎么样": "weather",
    "给妈妈打电话": "telephone",
    "播放明天天气这首歌": "music",
    "我要听雾港来信": "music",
    "看小说雾港来信": "novel",
}
NOISE_COUNT = 200  # of each kind
CORPORA = ("massive/en", "clinc150", "massive/ja", "massive/zh")


def evaluate_smp_model(preset: str, seed: int) -> dict[str, Any]:
    """Evaluate the SMP model for ``preset`` on the test set, on unseen entities, and after noisy KB updates."""
    model = models.ensure_smp_model(preset, seed)
    classifier = Classifier.load(model)
    test_metrics = evaluate(model, SMP_TEST)
    titles_path = NEW_TITLES / "utterances.jsonl"
    updated_linker = models.build_new_titles_linker()
    ambiguous_facts = [Fact("雾港来信", "song"), Fact("雾港来信", "novel")]
    phrase_facts = [Fact(phrase, "song") for phrase in COMMON_PHRASES]
    noisy_classifier = classifier.with_linker(classifier.linker.with_names(phrase_facts + ambiguous_facts))
    predictions = zip(EXPECTED_LABELS, noisy_classifier.predict_many(EXPECTED_LABELS), strict=True)
    mistyped_classifier = classifier.with_linker(updated_linker.with_names(_build_wrong_type_facts()))
    asr_classifier = classifier.with_linker(models.build_extended_linker("asr", DATA_DIR / "asr" / "names.tsv"))
    noise = [text for texts in generate_noise(NOISE_COUNT, random.Random(seed)).values() for text in texts]
    noise_rate = mean(
        prediction.abstain or prediction.label == CHAT_LABEL for prediction in classifier.predict_many(noise)
    )
    return {
        "test": to_percent(test_metrics.accuracy),
        "coverage": to_percent(test_metrics.coverage),
        "answered precision": to_percent(test_metrics.answered_precision or 0),
        "calibration error": to_percent(test_metrics.calibration_error),
        "new titles before": compute_accuracy(classifier, titles_path),
        "new titles after": compute_accuracy(classifier.with_linker(updated_linker), titles_path),
        "new titles with a wrong type too": compute_accuracy(mistyped_classifier, titles_path),
        "new titles misrecognized": compute_accuracy(
            classifier.with_linker(updated_linker), NEW_TITLES / "misrecognized.jsonl"
        ),
        "ASR routing": compute_accuracy(asr_classifier, DATA_DIR / "asr" / "dev.jsonl"),
        "test with phrases as songs": compute_accuracy(noisy_classifier, SMP_TEST),
        "cases missed": [text for text, prediction in predictions if prediction.label != EXPECTED_LABELS[text]],
        "noise that abstains or is chat": to_percent(noise_rate),
    }


def _build_wrong_type_facts() -> list[Fact]:
    """Return a fact for each new title that assigns it another domain's type, round robin."""
    rows = [line.split("\t") for line in (NEW_TITLES / "additions.tsv").read_text("utf-8").splitlines()[1:]]
    canonical_types = {"tv_series": "film", "poem_title": "verse"}
    types = sorted({canonical_types.get(raw_type, raw_type) for _, raw_type in rows})
    other_types = {raw_type: [other for other in types if other != raw_type] for raw_type in types}
    choices = [(name, other_types[canonical_types.get(raw_type, raw_type)]) for name, raw_type in rows]
    return [Fact(name, candidates[index % len(candidates)]) for index, (name, candidates) in enumerate(choices)]


def _evaluate_without_full_kb(name: str) -> dict[str, Any]:
    """Train and evaluate on SMP with no knowledge base, or with only the zh pack if ``name`` is "zh pack"."""
    model, options = WORK_DIR / "smp-other", list[object]()
    if name == "zh pack":
        options += "--kb", WORK_DIR / "kb-zh.sqlite"
        run_kbgate("kb", "build", "zh", *options, "--mirror", SHARED_DIR / "sources", "--overwrite")
    run_kbgate("train", *SMP_TRAINING, "-o", model, "--overwrite", *options)
    classifier = Classifier.load(model)
    scores = {
        "test": compute_accuracy(classifier, SMP_TEST),
        "new titles": compute_accuracy(classifier, NEW_TITLES / "utterances.jsonl"),
    }
    shutil.rmtree(model)
    return scores


def _evaluate_corpus(name: str) -> dict[str, Any]:
    """Train on corpus ``name`` with no knowledge base, calibrate on its dev split, and evaluate on its test split."""
    train, dev, test = (DATA_DIR / name / f"{split}.jsonl.gz" for split in ("train", "dev", "test"))
    model = WORK_DIR / name.replace("/", "-")
    options = ("--out-of-scope", "oos") if any(row.label == "oos" for row in read_corpus(dev)) else ()
    usage = run_kbgate("train", train, "--dev", dev, "-o", model, "--overwrite", *options)
    metrics = evaluate(model, test)
    shutil.rmtree(model)
    scores = {"test": to_percent(metrics.accuracy), "coverage": to_percent(metrics.coverage)} | usage.to_json()
    if out_of_scope := metrics.out_of_scope:
        scores |= {"auroc": to_percent(out_of_scope.auroc), "abstained": to_percent(out_of_scope.abstained)}
    return scores


def _evaluate_few_shot(shot_count: int) -> dict[str, Any]:
    """Train on data/hwu64's standard ``shot_count`` rows a label and nothing else, and evaluate on its test split."""
    model, directory = WORK_DIR / "hwu64", DATA_DIR / "hwu64"
    usage = run_kbgate("train", directory / f"train_{shot_count}.jsonl", "-o", model, "--overwrite")
    accuracy = evaluate(model, directory / "test.jsonl").accuracy
    shutil.rmtree(model)
    return {"test": to_percent(accuracy)} | usage.to_json()


PARTS: dict[str, dict[str, Callable[[], dict[str, Any]]]] = {
    "smp": {f"seed {seed}": partial(evaluate_smp_model, "accurate", seed) for seed in SEEDS},
    "fast": {f"seed {seed}": partial(evaluate_smp_model, "fast", seed) for seed in SEEDS},
    "packs": {name: partial(_evaluate_without_full_kb, name) for name in ("no KB", "zh pack")},
    "corpora": {name: partial(_evaluate_corpus, name) for name in CORPORA},
    "few-shot": {f"hwu64 {count}-shot": partial(_evaluate_few_shot, count) for count in (5, 10)},
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        results = ResultStore(f"accuracy_{part}")
        for key, run in PARTS[part].items():
            if key not in results.entries:
                results.save(key, run())
