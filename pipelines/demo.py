"""The demo: train on a small corpus, then add names and records to the KB and predict without retraining."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import count
from pathlib import Path
from typing import NamedTuple

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.model.classifier import Classifier
from kbgate.model.results import ParsedPrediction, Prediction
from kbgate.pipelines.changes import open_indexed_change
from kbgate.pipelines.importing import import_names, import_redirects
from kbgate.pipelines.train import TrainingReport, train
from kbgate.training.settings import Settings

NAMES_FILE, REDIRECTS_FILE, CORPUS_FILE = "names.tsv", "redirects.tsv", "utterances.tsv"
KB_FILE, MODEL_DIRECTORY = "kb.sqlite", "model"
_DATA_FILES = (NAMES_FILE, REDIRECTS_FILE, CORPUS_FILE)


class DemoCase(NamedTuple):
    """An utterance, its English gloss, a fact to add to the KB, and the expected label after it is added."""

    text: str
    gloss: str
    fact: Fact
    expected_label: str


NEW_TITLES = (
    DemoCase("播放雾港来信", "play Letter from Fog Harbour", Fact("雾港来信", "song"), "music"),
    DemoCase("播放铜雀迷局", "play The Bronze Sparrow Riddle", Fact("铜雀迷局", "film"), "video"),
    DemoCase("搜索星河摆渡人", "search for Ferryman of the Stars", Fact("星河摆渡人", "novel"), "novel"),
    DemoCase("松果清单", "Pine Cone List", Fact("松果清单", "app"), "app"),
)
COMMON_PHRASES = (
    DemoCase("明天天气怎么样", "how is tomorrow's weather?", Fact("明天天气", "song"), "weather"),
    DemoCase("给妈妈打电话", "give Mum a call", Fact("打电话", "song"), "telephone"),
    DemoCase("播放明天天气这首歌", "play the song Tomorrow's Weather", Fact("明天天气", "song"), "music"),
)


class RecordCase(NamedTuple):
    """An utterance, its English gloss, and the ID of the song among ``NEW_RECORDS`` that it asks for."""

    text: str
    gloss: str
    expected_id: str


NEW_RECORDS = (
    Fact("海盐汽水", "song", id="1024", popularity=900, related=("周屿川",)),
    Fact("海盐汽水", "song", id="2048", popularity=40, related=("林小满",)),
)
RECORD_CASES = (
    RecordCase("我想听海盐汽水", "I want to hear Sea Salt Soda", "1024"),
    RecordCase("播放林小满的海盐汽水", "play Lin Xiaoman's Sea Salt Soda", "2048"),
)


class RecordResult(NamedTuple):
    """The prediction for ``case`` after ``NEW_RECORDS`` were added."""

    case: RecordCase
    prediction: ParsedPrediction

    @property
    def is_correct(self) -> bool:
        """True if the expected ID is the only one among the entities."""
        return [entity.id for entity in self.prediction.entities if entity.id] == [self.case.expected_id]


class DemoResult(NamedTuple):
    """One model's predictions before and after ``case.fact`` was added."""

    case: DemoCase
    before: Prediction
    after: Prediction

    @property
    def is_correct(self) -> bool:
        """True if ``after`` has the expected label."""
        return self.after.label == self.case.expected_label


@dataclass(frozen=True)
class DemoReport:
    """The demo's output directory, KB size, training report and predictions."""

    directory: Path
    name_count: int
    training: TrainingReport
    new_titles: list[DemoResult]
    common_phrases: list[DemoResult]
    records: list[RecordResult]


def run_demo(folder: PathLike = "kbgate-demo", settings: Settings | None = None) -> DemoReport:
    """Run the demo in the directory ``folder``, or in a new ``run-N`` subdirectory if it holds an earlier run."""
    directory = _select_output_directory(Path(folder))
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return _train_and_predict(directory, settings)
    except BaseException:
        _remove_demo_files(directory)
        if is_new and not any(directory.iterdir()):
            directory.rmdir()
        raise


def _select_output_directory(path: Path) -> Path:
    """Return ``path`` or an unused subdirectory. An earlier run is kept, since the user may have edited its files."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return path
    if not all((path / name).exists() for name in _DATA_FILES):
        raise KbgateError(f"{path} exists and is not a demo directory. Pass a new or empty directory: kbgate demo DIR.")
    return next(candidate for run_number in count(2) if not (candidate := path / f"run-{run_number}").exists())


def _remove_demo_files(directory: Path) -> None:
    # The KB pattern also matches its index cache and SQLite journal.
    for pattern in (*_DATA_FILES, f"{KB_FILE}*", MODEL_DIRECTORY):
        for path in directory.glob(pattern):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _train_and_predict(directory: Path, settings: Settings | None) -> DemoReport:
    for name in _DATA_FILES:
        (directory / name).write_bytes(resources.files("kbgate.demo_data").joinpath(name).read_bytes())
    kb = KnowledgeBase.open(directory / KB_FILE, create=True)
    import_redirects(directory / REDIRECTS_FILE, kb)
    name_count = import_names(directory / NAMES_FILE, kb).report.facts_read
    training = train(directory / CORPUS_FILE, directory / MODEL_DIRECTORY, kb=kb.path, settings=settings)
    classifier = Classifier.load(training.model, device=settings.device if settings else None)
    new_titles, phrases = (_run_cases(classifier.refreshed(), kb, cases) for cases in (NEW_TITLES, COMMON_PHRASES))
    _add_facts(kb, NEW_RECORDS)
    parsed = classifier.refreshed().parse_many(case.text for case in RECORD_CASES)
    records = list(map(RecordResult, RECORD_CASES, parsed, strict=True))
    return DemoReport(directory, name_count, training, new_titles, phrases, records)


def _run_cases(classifier: Classifier, kb: KnowledgeBase, cases: Sequence[DemoCase]) -> list[DemoResult]:
    texts = [case.text for case in cases]
    before = classifier.predict_many(texts)
    _add_facts(kb, [case.fact for case in cases])
    return list(map(DemoResult, cases, before, classifier.refreshed().predict_many(texts), strict=True))


def _add_facts(kb: KnowledgeBase, facts: Sequence[Fact]) -> None:
    with open_indexed_change(kb, f"add {', '.join(dict.fromkeys(fact.name for fact in facts))}") as change:
        change.add(facts)
