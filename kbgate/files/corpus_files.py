"""The files of a corpus: a project of another tool, or a directory with a file or subdirectory for each label."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.row_batch import normalize_category
from kbgate.files.streams import format_path, get_suffix

logger = logging.getLogger(__name__)

_DATA_SUFFIXES = {"", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet"}
_IGNORED_FILE = re.compile(
    r"[.~]|(readme|license|licence|desktop\.ini|thumbs\.db|__macosx|__pycache__|__init__)\b", re.IGNORECASE
)
_HELD_OUT_SPLITS = ("dev", "develop", "val", "valid", "validate", "validation", "test")
_SPLIT_PREFIX = re.compile(r"(train|training|dev|develop|valid|validation|test)[_-](?=.)", re.IGNORECASE)
_SPLIT_FILE = re.compile(rf"(train|training|{'|'.join(_HELD_OUT_SPLITS)})(?![a-z])", re.IGNORECASE)
_DEFAULT_SPLIT = "train"


class CorpusFile(NamedTuple):
    """A file of a corpus. ``label`` and ``format`` are set if they follow from its location."""

    path: PathLike
    label: str | None = None
    format: str | None = None


def find_corpus_files(path: PathLike, options: TableOptions) -> list[CorpusFile]:
    """Return the files of the corpus at ``path``, which may itself be a file."""
    files = _find_files(path, options)
    if options.split and not all(Path(file.path).name.lower().startswith(options.split.lower()) for file in files):
        raise KbgateError(
            f"--split selects files in a directory for each intent, which {format_path(path)} is not. "
            "Pass the file of that split, or select an array of a JSON document with --rows."
        )
    return files


def _find_files(path: PathLike, options: TableOptions) -> list[CorpusFile]:
    if not (directory := Path(path)).is_dir():
        return [_describe_file(path, options)]
    from kbgate.files.formats import dialogflow, rasa, sequences

    if (directory / sequences.TOKENS_FILE).is_file():
        return [CorpusFile(directory / sequences.TOKENS_FILE, format="seq")]
    if agent_files := dialogflow.find_phrase_files(directory):
        return [CorpusFile(file) for file in agent_files]
    domains = directory if directory.absolute().name == "domains" else directory / "domains"
    if intent_directories := sorted({file.parent for file in domains.glob("[!.]*/[!.]*/*.txt")}):
        files = [file for intent in intent_directories for file in sorted(intent.glob("*.txt"))]
        return [_describe_mindmeld_file(file) for file in _select_split(files, directory, options)]
    if rasa_files := rasa.find_project_files(directory, options.encoding):
        return [CorpusFile(file) for file in rasa_files]
    entries = _list_entries(directory)
    if entries and all(map(Path.is_dir, entries)):
        return _find_subdirectory_files(directory, entries, options)
    _check_data_files(entries, directory)
    labels = [_make_label(Path(file.name.removesuffix(".gz")).stem) for file in entries]
    _reject_splits(labels, directory)
    # A split prefix shared by all files is removed: train_music.txt gives music, but alarm_set.txt gives alarm_set.
    prefixes = {match and match[0] for match in map(_SPLIT_PREFIX.match, labels)}
    prefix = prefixes.pop() if len(prefixes) == 1 else None
    return [
        _describe_label_file(file, label.removeprefix(prefix or ""))
        for file, label in zip(entries, labels, strict=True)
    ]


def _describe_file(path: PathLike, options: TableOptions) -> CorpusFile:
    file = Path(path).absolute()
    if file.name == "seq.in" and file.with_name("label").is_file():
        return CorpusFile(path, format="seq")
    is_in_domains = file.suffix == ".txt" and file.parent.parent.parent.name == "domains"
    if options.format == "mindmeld" or (is_in_domains and _SPLIT_FILE.match(file.name)):
        return _describe_mindmeld_file(path)
    return CorpusFile(path)


def _describe_mindmeld_file(path: PathLike) -> CorpusFile:
    # Intent names are unique only within a domain.
    intent = Path(path).absolute().parent
    return CorpusFile(path, _make_label(f"{intent.parent.name}.{intent.name}"), "mindmeld")


def _describe_label_file(file: Path, label: str) -> CorpusFile:
    # In a per-label text file, a comma or a first line such as "message" is part of an utterance.
    return CorpusFile(file, label, "lines" if get_suffix(file.name) in ("", ".txt") else None)


def _find_subdirectory_files(directory: Path, subdirectories: list[Path], options: TableOptions) -> list[CorpusFile]:
    _reject_splits([subdirectory.name for subdirectory in subdirectories], directory)
    files = [file for subdirectory in subdirectories for file in _list_entries(subdirectory)]
    _check_data_files(files, directory)
    split_files = [file for file in files if _SPLIT_FILE.match(file.name)]
    # Checking for two splits keeps a lone file such as travel/train.txt from hiding all the others.
    is_training = {file.name.lower().startswith(_DEFAULT_SPLIT) for file in split_files}
    if options.split or is_training == {True, False}:
        files = _select_split(files, directory, options)
    return [_describe_label_file(file, _make_label(file.parent.name)) for file in files]


def _select_split(files: list[Path], directory: Path, options: TableOptions) -> list[Path]:
    prefix = options.split or _DEFAULT_SPLIT
    if not (selected := [file for file in files if file.name.lower().startswith(prefix.lower())]):
        raise KbgateError(f"{directory} has no file whose name starts with {prefix!r}. Select another --split.")
    if options.split is None and len(selected) < len(files):
        message = "%s: reading only the %d file(s) named %s*. To read others, pass --split, such as --split test."
        logger.info(message, directory, len(selected), prefix)
    return selected


def _list_entries(directory: Path) -> list[Path]:
    return [entry for entry in sorted(directory.iterdir()) if not _IGNORED_FILE.match(entry.name)]


def _check_data_files(files: Sequence[Path], directory: Path) -> None:
    for file in files:
        if not file.is_file() or get_suffix(file.name) not in _DATA_SUFFIXES:
            raise KbgateError(
                f"{directory} is not a Rasa, Dialogflow or MindMeld project, and its entry "
                f"{format_path(file.relative_to(directory))} is not a per-label file such as music.txt or "
                "music/examples.txt. Move that entry, or pass the files to read."
            )


def _reject_splits(names: Sequence[str], directory: Path) -> None:
    lower_case_names = set(map(str.lower, names))
    if _DEFAULT_SPLIT in lower_case_names and not lower_case_names.isdisjoint(_HELD_OUT_SPLITS):
        raise KbgateError(f"{directory} contains corpus splits, which must not be mixed. Pass one of its entries.")


def _make_label(name: str) -> str:
    return normalize_category(format_path(name))
