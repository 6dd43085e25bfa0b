"""Knowledge base changes that enforce the guard and update the compiled index."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kbgate.kb.sidecars import get_sidecar_path
from kbgate.kb.store import Change, KnowledgeBase
from kbgate.linking.index_cache import update_index
from kbgate.pipelines.guard import GUARD_SETTING_KEY, Guard, GuardChoice, GuardError

logger = logging.getLogger(__name__)


@contextmanager
def guarded_change(
    kb: KnowledgeBase,
    description: str,
    *,
    dry_run: bool = False,
    index: bool = True,
    guard: GuardChoice = "stored",
) -> Iterator[Change]:
    """Yield a change that commits only if it passes ``guard``. ``index=False`` defers index compilation."""
    if guard == "skip":
        description += " (guard skipped)"
    try:
        with open_indexed_change(kb, description, dry_run=dry_run, index=index) as change:
            yield change
            if isinstance(guard, Guard):
                change.set_setting(GUARD_SETTING_KEY, guard.to_json())
            # The check runs inside the transaction, so no reader sees a change before it passes.
            if change.changed and guard != "skip" and (active_guard := Guard.from_kb(change.get_view())):
                active_guard.check_change(change)
    except GuardError as error:
        # Store a new guard even though it rejected this change; otherwise the next refresh would be unguarded.
        if isinstance(guard, Guard) and error.comparison and not dry_run and kb.path.exists():
            with open_indexed_change(kb, "set the guard") as change:
                change.set_setting(GUARD_SETTING_KEY, guard.to_json())
            if change.version is not None:
                logger.info("The new guard was stored as version %d.", change.version)
        raise


@contextmanager
def open_indexed_change(
    kb: KnowledgeBase, description: str, *, dry_run: bool = False, index: bool = True
) -> Iterator[Change]:
    """Yield an unguarded change, such as a rollback. If ``index`` is set, update the index afterwards."""
    with kb.change(description, dry_run=dry_run) as change:
        yield change
    # Also without a change, since an earlier run may have been killed between its commit and this step.
    if index and not dry_run:
        update_index(kb)
        if get_sidecar_path(kb.path.resolve(), ".fuzzy").exists():
            from kbgate.linking.fuzzy.cache import update_fuzzy_index  # slow to import

            update_fuzzy_index(kb)


def migrate(kb: KnowledgeBase, *, dry_run: bool = False, index: bool = True) -> bool:
    """Convert ``kb`` to the current format, with its history. Return False if it already has that format."""
    with open_indexed_change(kb, "migrate", dry_run=dry_run, index=index) as change:
        return change.migrate()


def set_guard(kb: KnowledgeBase, guard: Guard | None, *, dry_run: bool = False) -> Change:
    """Store ``guard`` in ``kb`` after verifying that it can run. None deletes the stored guard."""
    with open_indexed_change(kb, "set the guard" if guard else "clear the guard", dry_run=dry_run) as change:
        change.set_setting(GUARD_SETTING_KEY, guard and guard.to_json())
        if guard:
            guard.check_change(change)
    return change


def roll_back_keeping_guard(change: Change, version: int | None = None) -> int:
    """Restore ``version`` and return its number. The current guard is preserved, so a rollback cannot disable it."""
    guard = change.get_view().get_setting(GUARD_SETTING_KEY)
    restored = change.roll_back(version)
    change.set_setting(GUARD_SETTING_KEY, guard)
    return restored
