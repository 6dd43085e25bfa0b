"""Fuzzy matching without a model: accuracy, speed beside asr-hotword, and cost with a large KB and repetitive input.

Usage: python -m benchmarks.fuzzy [SECTION...]. Constants were chosen on even rows, and figures are from odd rows.
"""

import csv
import gzip
import itertools
import random
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.annotate import ensure_distinct_rows
from benchmarks.harness import (
    DATA_DIR,
    WORK_DIR,
    ResultStore,
    ensure_benchmark_kb,
    read_gzip_lines,
    run_kbgate,
    run_timed,
)
from kbgate.kb.facts import Fact
from kbgate.limits import MAX_TEXT_LENGTH
from kbgate.linking.fuzzy.cache import get_fuzzy_index_path
from kbgate.linking.index_cache import get_index_path
from kbgate.linking.linker import Linker
from kbgate.text.aliases import derive_aliases
from kbgate.text.normalization import normalize_names
from kbgate.text.phonetics import misrecognize
from kbgate.text.phonetics.japanese import KANA, TO_HIRAGANA, is_japanese_charset, read_name

REPORTED = slice(1, None, 2)
ASR_ROWS, ASR_NAMES = DATA_DIR / "asr" / "dev.jsonl", DATA_DIR / "asr" / "names.tsv"
LEXICON_SIZE = 2_000


def read_rows(path: Path) -> list[Any]:
    return list(map(orjson.loads, read_gzip_lines(path) if path.suffix == ".gz" else path.read_bytes().splitlines()))


def compute_percentage(values: Iterable[bool]) -> float:
    return round(100 * float(np.mean(list(values))), 1)


def measure_rate(function: Callable[[], object], count: int) -> int:
    """Return ``count`` divided by the CPU seconds of ``function``."""
    start_time = time.process_time()
    function()
    return round(count / (time.process_time() - start_time))


@cache
def measure_peer() -> dict[str, float]:
    """Run asr-hotword at its default threshold. Its start-up is not counted."""
    from hotword import PhonemeCorrector

    corrector, rows, texts = PhonemeCorrector(threshold=0.85), read_rows(ASR_ROWS)[REPORTED], []
    corrector.update_hotwords("\n".join(line.split("\t")[0] for line in ASR_NAMES.read_text("utf-8").splitlines()[1:]))
    rate = measure_rate(lambda: texts.extend(corrector.correct(row["text"]).text for row in rows), len(rows))
    recall = compute_percentage(row["gold_name"] in text for row, text in zip(rows, texts, strict=True))
    return {"recall": recall, "rows_per_second": rate}


def measure_annotate(kb: Path, row_count: int) -> dict[str, float]:
    """Time ``annotate --fuzzy`` on distinct rows in one process, including start-up."""
    rows, output = ensure_distinct_rows(row_count), WORK_DIR / "fuzzy.jsonl"
    usage = run_kbgate("annotate", rows, "-o", output, "--kb", kb, "--fuzzy", "--workers", 1, "--overwrite")
    rate = row_count / usage.cpu_seconds
    return {"rows_per_second": round(rate), "speedup": round(rate / measure_peer()["rows_per_second"], 1)}


def score_asr(rows: Sequence[Any]) -> dict[str, float]:
    """Return the recall and the spurious rows of annotated ``rows``, as data/README.md defines them."""

    def get_name(mention: Any) -> str:
        return str(mention["entities"][0] if mention.get("match") else mention["text"])

    def is_spurious(mention: Any, transcript: str) -> bool:
        is_variant = mention.get("match") == "variant" and mention["text"] in transcript
        return get_name(mention) not in transcript and not is_variant

    return {
        "recall": compute_percentage(row["gold_name"] in map(get_name, row["mentions"]) for row in rows),
        "spurious": compute_percentage(
            any(is_spurious(mention, row["transcript"]) for mention in row["mentions"]) for row in rows
        ),
    }


def measure_asr() -> dict[str, Any]:
    kb, output, results = WORK_DIR / "asr.sqlite", WORK_DIR / "fuzzy.jsonl", {"asr_hotword": measure_peer()}
    run_kbgate("kb", "import", ASR_NAMES, "--kb", kb)
    for name, options in (("exact", ()), ("fuzzy", ("--fuzzy",))):
        run_kbgate("annotate", ASR_ROWS, "-o", output, "--kb", kb, "--overwrite", *options)
        results |= {name: score_asr(read_rows(output)[REPORTED]), f"{name}_all_rows": score_asr(read_rows(output))}
    return results | {f"annotate_{count}": measure_annotate(kb, count) for count in (20_000, 200_000)}


def measure_large_kb() -> dict[str, Any]:
    kb = ensure_benchmark_kb()
    get_fuzzy_index_path(kb).unlink(missing_ok=True)
    results: dict[str, Any] = {"compile": run_kbgate("link", "周杰轮", "--kb", kb, "--fuzzy").to_json()}
    results["index_mb"] = [
        round(get_path(kb).stat().st_size / 1e6) for get_path in (get_index_path, get_fuzzy_index_path)
    ]
    results["link"] = run_kbgate("link", "播放周杰轮的晴天", "--kb", kb).to_json()
    results["link_fuzzy"] = run_kbgate("link", "播放周杰轮的晴天", "--kb", kb, "--fuzzy").to_json()
    results["annotate"] = measure_annotate(kb, 50_000)
    mentions = [row["mentions"] for row in read_rows(WORK_DIR / "fuzzy.jsonl")]
    results["rows_with_fuzzy_mention"] = compute_percentage(
        any(mention.get("match") in ("phonetic", "typo") for mention in row) for row in mentions
    )
    return results


@cache
def read_song_titles() -> dict[str, str]:
    """Map each song's ID to its title without decoration."""
    with gzip.open(DATA_DIR / "songs" / "catalogue.csv.gz", "rt", encoding="utf-8") as file:
        songs = [row for row in csv.DictReader(file) if row["type"] == "song"]
    return {song["id"]: min((song["name"], *derive_aliases(song["name"])), key=len) for song in songs}


def build_linker(names: Iterable[str]) -> Linker:
    linker = Linker(None).with_names(Fact(name, "song") for name in names)
    linker.load_fuzzy_index()
    return linker


def measure_slots() -> dict[str, float]:
    """``find_near_keys`` on the correct spans of misrecognized titles, and on titles removed from the catalogue."""
    titles, spans, gold_titles = read_song_titles(), [], []
    for row in [row for row in read_rows(DATA_DIR / "songs" / "dev.jsonl") if row["kind"] == "misrecognized"][REPORTED]:
        title = titles[row["gold_ids"][0]]
        windows = (row["text"][start : start + len(title)] for start in range(len(row["text"]) - len(title) + 1))
        spans.append(max(windows, key=lambda window: sum(map(str.__eq__, window, title, strict=True))))
        gold_titles.append(title)
    chinese_titles = sorted(
        {title for title in titles.values() if re.fullmatch("[一-鿿]{3,12}", title)} - {*gold_titles}
    )
    absent = random.Random(1).sample(chinese_titles, 1_000)
    linker = build_linker(set(titles.values()) - set(absent))
    best_keys = [
        keys[0].key if keys and keys[0].log_odds > 0 else None for keys in linker.find_near_keys(spans + absent)
    ]
    return {
        "misrecognized": compute_percentage(
            map(str.__eq__, normalize_names(gold_titles), [key or "" for key in best_keys], strict=False)
        ),
        "absent": compute_percentage(key is None for key in best_keys[len(spans) :]),
        "spans_per_second": measure_rate(lambda: linker.find_near_keys(chinese_titles), len(chinese_titles)),
    }


def measure_synthetic(
    language: str, pattern: str, template: str, variants: dict[str, Callable[[str], str]], rows: slice = REPORTED
) -> dict[str, float]:
    """Return the recall of ``variants`` of the titles that match ``pattern``, and false matches in requests."""
    titles = sorted({title for title in read_song_titles().values() if re.fullmatch(pattern, title)})
    titles = list(filter(is_japanese_charset, titles))  # the catalogue spells some kanji in simplified Chinese
    titles = random.Random(0).sample(titles, min(LEXICON_SIZE, len(titles)))
    linker, results = build_linker(titles), {}
    for name, vary in variants.items():
        pairs = [(title, template.format(variant)) for title in titles[rows] if (variant := vary(title)) != title]
        mentions = linker.link_many([text for _, text in pairs], fuzzy=True)
        results[name] = compute_percentage(
            any(title in mention.entities[:1] for mention in row)
            for (title, _), row in zip(pairs, mentions, strict=True)
        )
    texts = [row["text"] for row in read_rows(DATA_DIR / "massive" / language / "dev.jsonl.gz")[rows]]
    results["clean_rows_with_fuzzy_mention"] = compute_percentage(
        any(mention.match in ("phonetic", "typo") for mention in row) for row in linker.link_many(texts, fuzzy=True)
    )
    return results | {"rows_per_second": measure_rate(lambda: linker.link_many(texts, fuzzy=True), len(texts))}


def measure_english(rows: slice = REPORTED) -> dict[str, float]:
    rng = np.random.default_rng(0)
    variants: dict[str, Callable[[str], str]] = {
        "misspelled": lambda title: misrecognize(title, rng),
        "joined": lambda title: title.replace(" ", "", 1),
        "split": lambda title: re.sub(r"\b(\w{3,4})(\w{4})", r"\1 \2", title, count=1),
    }
    return measure_synthetic("en", "[A-Za-z' ]{5,40}", "please play {} for me", variants, rows)


def measure_japanese(rows: slice = REPORTED) -> dict[str, float]:
    rng = np.random.default_rng(0)

    def replace_kana(title: str) -> str:
        reading = read_name(title).translate(TO_HIRAGANA)
        index = rng.integers(len(reading))
        return reading[:index] + str(rng.choice(list("かきくさしすたてとなのまみらりる"))) + reading[index + 1 :]

    variants = {"other_script": lambda title: misrecognize(title, rng), "one_wrong_kana": replace_kana}
    return measure_synthetic("ja", f"(?=.*{KANA.pattern})[ぁ-ヺー一-鿿]{{3,20}}", "{}を再生して", variants, rows)


def link_same_sounding_text(length: int) -> None:
    """Link two texts of ``length`` characters that sound everywhere like each of 100,000 names."""
    linker = build_linker(map("".join, itertools.product("京经精惊晶睛鲸茎荆菁", repeat=5)))
    for text in ("兢京" * (length // 2), "".join(random.Random(0).choices("京经精惊晶睛鲸茎兢旌", k=length))):
        assert linker.link(text, fuzzy=True)


def measure_bounds() -> dict[str, Any]:
    command = "from benchmarks.fuzzy import link_same_sounding_text; link_same_sounding_text({})"
    lengths = (MAX_TEXT_LENGTH // 100, MAX_TEXT_LENGTH // 10, MAX_TEXT_LENGTH)
    return {str(length): run_timed(sys.executable, "-c", command.format(length)).to_json() for length in lengths}


# Child processes inherit the parent's peak memory, so the sections that report it are first.
SECTIONS: dict[str, Callable[[], Any]] = {
    "bounds": measure_bounds,
    "large_kb": measure_large_kb,
    "asr": measure_asr,
    "slots": measure_slots,
    "english_synthetic": measure_english,
    "japanese_synthetic": measure_japanese,
}


def main() -> None:
    WORK_DIR.mkdir(exist_ok=True)
    results = ResultStore("fuzzy")
    for name in sys.argv[1:] or SECTIONS:
        results.save(name, SECTIONS[name]())


if __name__ == "__main__":
    main()
