"""Import of name lists and redirect files."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.name_lists import NameList, read_names, read_redirects
from kbgate.files.streams import STDIN, format_path
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.kb import schema
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.queries import VersionView
from kbgate.kb.records import SourceRecord, SourceReport
from kbgate.kb.store import KnowledgeBase
from kbgate.pipelines.changes import guarded_change
from kbgate.pipelines.guard import GuardChoice

_WORD_LIST_KINDS = {".scel": "scel", ".dict.yaml": "rime"}
_JIEBA_ENTRY = re.compile(r"\S+ \d+ [a-z]{1,4}")  # word, frequency and part-of-speech tag
_DETECTION_SAMPLE_SIZE = 100


@dataclass(frozen=True, slots=True)
class ImportResult:
    """``report`` counts the file's rows. ``version`` is None after a dry run, or if nothing changed.

    ``columns`` maps each optional column that was stored to its role.
    """

    report: SourceReport
    version: int | None
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RedirectResult:
    """``rules`` is the rule count. ``unredirected`` holds the name count of each type that maps to no domain."""

    owner: str
    rules: int
    unredirected: dict[str, int]
    changed: bool
    version: int | None

    def to_json(self) -> dict[str, Any]:
        return {
            "owner": self.owner,
            "rules": self.rules,
            "unredirected": self.unredirected,
            "changed": self.changed,
            "version": self.version,
        }


def import_names(
    file: PathLike,
    kb: KnowledgeBase | PathLike,
    *,
    source: str | None = None,
    type: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    allow_shrink: bool = False,
    max_turnover: float | None = None,
    dry_run: bool = False,
    index: bool = True,
    guard: GuardChoice = "stored",
) -> ImportResult:
    """Replace the names of ``source`` (default: the file name) with those in ``file``. Create ``kb`` if missing."""
    names = read_names(file, type=type, options=options)
    origin = _resolve_origin(file)
    if source is None and origin == STDIN:
        raise KbgateError("Standard input has no file name to use as the source name. Pass --source NAME.")
    name = format_path(Path(file).absolute().name) if source is None else source
    state = {"type": names.type, "sheet": options.sheet}
    kb = KnowledgeBase.open(kb, create=True)
    with guarded_change(kb, f"import {name}", dry_run=dry_run, index=index, guard=guard) as change:
        if source is None:
            _check_default_name(name, origin, state, change.get_view().get_sources())
        names.options = resolve_table_options(options, change.get_view().get_source(name))
        facts = names if options.format else _reject_word_list(names)
        report = change.replace_source(
            name, facts, origin=origin, state=state, allow_shrink=allow_shrink, max_turnover=max_turnover
        )
    skipped = dict(names.skipped + Counter(report.skipped))
    return ImportResult(
        replace(report, facts_read=names.row_count, skipped=skipped), change.version, names.used_columns
    )


def resolve_table_options(options: TableOptions, source: SourceRecord | None) -> TableOptions:
    """Turn off column detection for a ``source`` that format 1 stored, so that an upgrade publishes nothing new."""
    if source and source.from_format_1 and options.detect_columns is None:
        return replace(options, detect_columns=False)
    return options


def import_redirects(
    file: PathLike,
    kb: KnowledgeBase | PathLike,
    *,
    source: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    allow_shrink: bool = False,
    dry_run: bool = False,
    guard: GuardChoice = "stored",
) -> RedirectResult:
    """Replace the rules owned by ``source`` (default: the path of ``file``) with those in ``file``."""
    rules = read_redirects(file, options)
    owner = source or _resolve_origin(file)
    if not rules:
        raise KbgateError(f"{file} has no rules. To delete its stored rules, run `kbgate kb drop-source {owner}`.")
    kb = KnowledgeBase.open(kb, create=True)
    with guarded_change(kb, f"redirect {Path(owner).name}", dry_run=dry_run, guard=guard) as change:
        if source is None:
            _check_default_owner(owner, rules, change.get_view())
        unredirected = change.replace_redirects(owner, rules, allow_shrink=allow_shrink)
    return RedirectResult(owner, len(rules), unredirected, change.changed, change.version)


def _reject_word_list(names: NameList) -> Iterator[Fact]:
    """Iterate over ``names``, or raise for a dictionary format: jieba's would import as names like ``云计算 5 n``."""
    facts = iter(names)
    kind = next((kind for suffix, kind in _WORD_LIST_KINDS.items() if str(names.path).lower().endswith(suffix)), None)
    if kind is None:
        sample = list(islice(facts, _DETECTION_SAMPLE_SIZE))
        if len(sample) < 2 or not all(_JIEBA_ENTRY.fullmatch(fact.name) for fact in sample):
            return chain(sample, facts)
        kind = "jieba"
    raise KbgateError(
        f'{names.path} looks like a {kind} dictionary. List it in a manifest with kind = "{kind}", and run '
        "`kbgate kb build`. If each line is one name, pass --format lines."
    )


def _resolve_origin(file: PathLike) -> str:
    # The last component is not resolved, so a symlink that is retargeted to each day's file remains one source.
    path = Path(file)
    return STDIN if str(file) == STDIN else format_path(path.absolute().parent.resolve() / path.name)


def _check_default_name(name: str, origin: str, state: dict[str, str | None], sources: Sequence[SourceRecord]) -> None:
    """Raise if it is ambiguous whether the default ``name`` denotes a new source or an update of one of ``sources``."""
    existing, new_name = next((source for source in sources if source.name == name), None), "NEW_NAME"
    if existing is None:
        existing = next((source for source in sources if _mask_digits(source.name) == _mask_digits(name)), None)
        if existing is None:
            return
        cause, new_name = f"{name} differs from source {existing.name!r} only in its digits", _quote_argument(name)
    elif existing.origin != origin:
        cause = f"Source {name!r} was imported from {existing.origin}, not from {origin}"
    elif changed_options := [option for option, value in state.items() if existing.state.get(option) != value]:
        cause = f"Source {name!r} was imported with a different --{changed_options[0]}"
    else:
        return
    raise KbgateError(
        f"{cause}. To replace that source, pass --source {_quote_argument(existing.name)}. "
        f"To add a separate source, pass --source {new_name}."
    )


def _check_default_owner(owner: str, rules: Sequence[Redirect], view: VersionView) -> None:
    """Raise if ``owner`` may be a moved redirect file, whose rules from the previous path would remain active."""
    if owner in view.count_redirects_by_owner():
        return
    types = {rule.type for rule in rules}
    for row in view.select_rows(schema.redirects):
        if row.type in types and not row.from_pack and Path(row.owner).name == Path(owner).name:
            raise KbgateError(
                f"The rules for {row.type!r} were imported from {row.owner}, not from {owner}. To replace them, "
                f"pass --source {_quote_argument(row.owner)}. To add a separate rule set, pass --source NEW_NAME."
            )


def _quote_argument(name: str) -> str:
    # shlex.quote alone would also quote every non-ASCII name.
    return name if re.fullmatch(r"[\w./-]+", name) else shlex.quote(name)


def _mask_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name)
