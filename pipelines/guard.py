"""The guard: a regression test, stored in a KB, that each change must pass. The CLI imports this at start-up."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions

if TYPE_CHECKING:
    from kbgate.evaluation.comparison import Comparison
    from kbgate.kb.queries import VersionView
    from kbgate.kb.store import Change, KnowledgeBase

logger = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 0.5  # percentage points of each metric
GUARD_SETTING_KEY = "guard"
# The stored keys of "options", which are also the public parameters of TableOptions.
_TABLE_OPTION_KEYS = (
    *("encoding", "sheet", "separator", "format", "header", "rows", "text_column", "label_column"),
    *("name_column", "type_column", "aliases_column", "domain_column", "display_column", "entities_column", "split"),
)
_MAX_LISTED_NAMES = 10
_MAX_LISTED_ROWS = 5


def check_max_drop(max_drop: float) -> None:
    """Reject a ``max_drop`` outside [0, 100], including NaN, with which every change would pass."""
    if not 0 <= max_drop <= 100:
        raise KbgateError(f"--max-drop must be from 0 to 100 percentage points, got {max_drop}.")


class GuardError(KbgateError):
    """The guard rejected a change. ``comparison`` is None if the check could not run."""

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison


@dataclass(frozen=True)
class Guard:
    """A labeled ``file`` and a ``model``. Both are reloaded for each check, so either may be updated in place."""

    file: PathLike
    model: PathLike
    max_drop: float = DEFAULT_MAX_DROP
    language: str | None = None
    task: str | None = None
    cnprobase: str | None = None
    options: TableOptions | None = None

    def __post_init__(self) -> None:
        check_max_drop(self.max_drop)
        if str(self.file) == "-":
            raise KbgateError("The guard file is reread for each change, so it cannot be standard input. Pass a path.")

    @classmethod
    def from_kb(cls, kb: KnowledgeBase | VersionView) -> Self | None:
        """Return the guard stored in ``kb``, or None."""
        if not (stored := kb.get_setting(GUARD_SETTING_KEY)):
            return None
        language, task, cnprobase = stored["language"], stored["task"], stored["cnprobase"]
        options = TableOptions(**{key: stored["options"].get(key) for key in _TABLE_OPTION_KEYS})
        return cls(stored["file"], stored["model"], stored["max_drop"], language, task, cnprobase, options)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Paths are made absolute, since cron has another working directory."""
        options = {key: getattr(self.options or TableOptions(), key) for key in _TABLE_OPTION_KEYS}
        return {
            "file": str(Path(self.file).absolute()),
            "model": str(Path(self.model).absolute()),
            "max_drop": self.max_drop,
            "language": self.language,
            "task": self.task,
            "cnprobase": self.cnprobase,
            "options": {key: value for key, value in options.items() if value is not None},
        }

    def check_change(self, change: Change) -> Comparison:
        """Compare the uncommitted ``change`` with the committed version, and raise ``GuardError`` unless it passes."""
        try:
            comparison = self._compare_change(change)
        except (KbgateError, OSError) as error:
            raise GuardError(
                f"The guard cannot check this change, so it was not committed: {error}\n"
                "If a path has moved, set the guard again with `kbgate kb guard FILE --model MODEL`. "
                "--skip-guard skips the check for one change, and `kbgate kb guard --clear` removes the guard."
            ) from error
        if not comparison.passed:
            raise GuardError(_format_rejection(comparison, self.file), comparison)
        logger.info("The guard passed. %s", comparison.summary)
        return comparison

    def _compare_change(self, change: Change) -> Comparison:
        # These imports are slow, and a KB without a guard does not need them.
        from kbgate.evaluation.comparison import compare_routers
        from kbgate.evaluation.metrics import infer_task
        from kbgate.evaluation.route_changes import Router
        from kbgate.files.corpus import read_corpus
        from kbgate.linking.linker import Linker
        from kbgate.pipelines.opening import InferenceConfig, load_classifier

        examples = read_corpus(self.file, self.options or TableOptions())
        committed = load_classifier(self.model, InferenceConfig(change.kb, self.cnprobase))
        if committed.model.knowledge is None:
            raise KbgateError(f"{self.model} is a text-only model, so any change would pass.")
        router = Router(committed, infer_task(committed, examples, self.task), self.language)
        router.check_labels(examples)
        pending = committed.with_linker(Linker.pending(change, providers=committed.linker.providers))
        return compare_routers(router, Router(pending, router.task, self.language), examples, self.max_drop)


# The guard that a change must pass: a new one, which is then stored; the stored one; or none, for this change only.
GuardChoice = Guard | Literal["stored", "skip"]


def _format_rejection(comparison: Comparison, file: PathLike) -> str:
    from kbgate.evaluation.entity_metrics import format_entities

    names = [effect for effect in comparison.names if effect.broken]
    lines = ["The guard rejected this change, and it was not committed.", comparison.summary, *comparison.failures]
    lines.append("Names responsible:")
    for name, kind, types, sources, broken_count, *_ in names[:_MAX_LISTED_NAMES]:
        lines.append(f"  {name!r} ({kind}; {', '.join(types)} from {', '.join(sources)}) broke {broken_count:,}")
    if len(names) > _MAX_LISTED_NAMES:
        lines.append(f"  and {len(names) - _MAX_LISTED_NAMES:,} more, which --json lists")
    lines.append(f"The first broken rows of {file}:")
    for example, _, old, new, _ in comparison.changes[: min(_MAX_LISTED_ROWS, comparison.broken)]:
        lines.append(f"  line {example.line}: {example.text[:80]!r} changes from {old.label!r} to {new.label!r}")
    if entities := comparison.entities:
        for example, _, old, new, _ in entities.changes[: min(_MAX_LISTED_ROWS, entities.broken)]:
            before, after = format_entities(old.entities)[:200], format_entities(new.entities)[:200]
            lines.append(f"  line {example.line}: {example.text[:80]!r} changes from {before!r} to {after!r}")
    hint = "Correct the source, or block added names with `kbgate kb block NAME...`, and rerun the command."
    if any(effect.change == "reranked" for effect in names):
        hint += " A reranked name resolves to another record: check its IDs, popularity and related names."
    return "\n".join([*lines, f"{hint} To commit the change anyway, pass --skip-guard."])
