"""kbgate as a Rasa project's NLU: cross-validated entity F1, and with ``--rasa-python`` a real Rasa's conversation."""

import argparse
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from sklearn.model_selection import StratifiedKFold

from benchmarks.harness import KBGATE, ROOT, SHARED_DIR, ResultStore, run_kbgate
from benchmarks.serving_client import start_server
from kbgate import Classifier, Fact, KnowledgeBase, Linker, Settings
from kbgate.evaluation.entity_metrics import get_gold_slots, get_predicted_slots
from kbgate.files.corpus import read_corpus
from kbgate.pipelines.rasa_project import read_entity_rules
from kbgate.training.trainer import Trainer, create_single_cell

CORPUS = SHARED_DIR / "formats" / "rasa-en.yml"
BOT = ROOT / "tests" / "serving" / "rasa_bot"
N_FOLDS = 5
API_KEY = "benchmark"
CONVERSATION = {
    "hello": "Which seat do you prefer?",
    '/choose_seat{"seat": "window"}': "Seat: window.",
    "how can I get a refund": "Refunds take a week.",
    "can I bring two bags": "One bag is included.",
    "book a flight to Madrid": "From where?",
    "from nyc": "What is your member number?",
    "MX-424242": "Booked New York to Madrid for MX-424242.",
    "/restart": None,
    "book a flight": "From where?",
}


def cross_validate_entities(preset: str) -> dict[str, float]:
    """Return the intent accuracy and the micro-averaged scores of exact spans with their slots, without a KB.

    The project's synonyms list entity values of every fold, so importing them would leak.
    """
    examples, counts = read_corpus(CORPUS), Counter[str]()
    folds = StratifiedKFold(N_FOLDS, shuffle=True, random_state=0)
    for train_rows, test_rows in folds.split(np.zeros(len(examples)), [example.label for example in examples]):
        train, test = ([examples[row] for row in rows] for rows in (train_rows, test_rows))
        model = Trainer([create_single_cell(train)], Linker(None), Settings(preset=preset)).fit().model
        classifier = Classifier(replace(model, entity_rules=read_entity_rules([CORPUS], train)), Linker(None))
        for example, prediction in zip(test, classifier.parse_many(example.text for example in test), strict=True):
            counts["correct_intents"] += prediction.label == example.label
            if example.entities is not None:
                expected, predicted = get_gold_slots(example), get_predicted_slots(prediction)
                counts.update(expected=len(expected), predicted=len(predicted), correct=len(expected & predicted))
    ratios = {
        "intent_accuracy": counts["correct_intents"] / len(examples),
        "entity_precision": counts["correct"] / max(counts["predicted"], 1),
        "entity_recall": counts["correct"] / counts["expected"],
        "entity_f1": 2 * counts["correct"] / (counts["predicted"] + counts["expected"]),
    }
    return {"rows": len(examples), "spans": counts["expected"]} | {key: round(100 * x, 1) for key, x in ratios.items()}


def run_conversation(rasa_python: Path) -> dict[str, Any]:
    """Train kbgate on the test bot, and let the Rasa of ``rasa_python`` converse through it and read its export."""
    with tempfile.TemporaryDirectory() as name:
        bot, kb, model = (Path(name, part) for part in ("bot", "kb.sqlite", "model"))
        shutil.copytree(BOT, bot)
        run_kbgate("kb", "import", bot, "--kb", kb)
        run_kbgate("train", bot, "-o", model, "--kb", kb, "--preset", "fast")
        with KnowledgeBase.open(kb).change("add") as change:
            change.add([Fact("000858", "stock", ["五粮液"]), Fact("1e3", "stock", ["thousand"])])
        run_kbgate("kb", "export", bot / "export.yml", "--kb", kb)
        variables = {"KBGATE_API_KEY": API_KEY, "RASA_TELEMETRY_ENABLED": "false", "TF_CPP_MIN_LOG_LEVEL": "3"}
        with start_server(*KBGATE, "serve", model, "--port", env=os.environ | variables) as (port, _):
            (bot / "endpoints.yml").write_text(f"nlu:\n  url: http://127.0.0.1:{port}\n  token: {API_KEY}\n")
            command = [rasa_python.absolute(), "-I", Path(__file__).with_name("rasa_conversation.py"), *CONVERSATION]
            subprocess.run(
                command, cwd=bot, env=os.environ | variables | {"HOME": name}, check=True, stdout=subprocess.DEVNULL
            )
        report = orjson.loads((bot / "report.json").read_bytes())
    if report["replies"] != [[reply] if reply else [] for reply in CONVERSATION.values()]:
        raise RuntimeError(f"The bot's replies differ from the expected ones: {report['replies']}")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--rasa-python", type=Path, help="A Python 3.10 with Rasa 3.6. Run only the conversation.")
    arguments, results = parser.parse_args(), ResultStore("rasa")
    if arguments.rasa_python:
        results.save("conversation", run_conversation(arguments.rasa_python))
    else:
        results.save(f"cross_validation_{arguments.preset}", cross_validate_entities(arguments.preset))


if __name__ == "__main__":
    main()
